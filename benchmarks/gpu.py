"""An 8B shape on an NVIDIA card, beside the card's memory bandwidth and beside PyTorch.

    python benchmarks/gpu.py [-q q4 q8 q0f16] [--device cuda:0] [--profile]

The weights are random. PyTorch needs a build with CUDA and 17 GB; without them it is left out.
"""

import argparse
import ctypes
import json
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import modelbay
from modelbay.bench.profile import profile
from modelbay.bench.report import work_done
from modelbay.bench.speed import Workload, measure, run_once
from modelbay.runtime.device import open_device
from modelbay.target import cards

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
WORK = {
    "decode": Workload(1, 16, 128),
    "decode at 4096": Workload(1, 4096, 128),
    "decode, 16 at once": Workload(16, 16, 64),
    "prefill 2048": Workload(1, 2048, 0),
}
MEMORY_CLOCK_KHZ, BUS_BITS = 36, 37  # CUdevice_attribute


def bandwidth(number):
    """In GB/s, from the memory's clock and the width of its bus."""
    driver, clock, bits = cards.load_driver(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(clock), MEMORY_CLOCK_KHZ, number)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), BUS_BITS, number)
    return 2 * clock.value * 1e3 * bits.value / 8 / 1e9


def pytorch_speeds(device, rounds):
    """Tokens a second of transformers' own loop, in float16."""
    import torch
    import transformers

    with torch.device(device):
        config = transformers.AutoConfig.for_model(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)

    def step(ids, cache):
        out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids = out.logits.argmax(-1)
        ids.tolist()  # Waits for the card, as a reply must.
        return ids, out.past_key_values

    def once(work):
        ids, start = (
            torch.randint(256, (work.sequences, work.prompt)).to(device),
            time.perf_counter(),
        )
        ids, cache = step(ids, None)
        start = time.perf_counter() if work.steps else start
        for _ in range(work.steps):
            ids, cache = step(ids, cache)
        return work.sequences * (work.steps or work.prompt) / (time.perf_counter() - start)

    with torch.inference_mode():
        runs = {name: [once(work) for _ in range(rounds + 1)] for name, work in WORK.items()}
    return {name: statistics.median(speeds[1:]) for name, speeds in runs.items()}


def peer_speeds(device, rounds):
    """In a process of its own, which gives the card's memory back when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(pytorch_speeds, device, rounds).result()
        except (ImportError, AssertionError, RuntimeError) as error:
            print(f"PyTorch is left out: {str(error).splitlines()[0]}")
            return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-q", "--quantizations", nargs="+", default=["q4", "q8", "q0f16"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="add each kernel's time")
    arguments = parser.parse_args()
    device = open_device(arguments.device)
    limit = bandwidth(device.number)
    print(f"{cards.find_card(device.number).name}, {limit:.0f} GB/s")
    peer = peer_speeds(device.name, arguments.rounds)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        options = {"device": device.name, "random_weights": True, "max_total_seq_length": 8192}
        for quantization in arguments.quantizations:
            with modelbay.Engine(folder, quantization=quantization, **options) as engine:
                for name, work in WORK.items():
                    run_once(engine, work, 0)
                    speed = measure(engine, work, 0, arguments.rounds)["tokens_per_s"]
                    line = f"{quantization}, {name}: {speed:.1f} tokens/s"
                    if work.steps:
                        read = work_done(engine._model, work, speed)["gb_per_s"]
                        line += f", {read:.0f} GB/s ({read / limit:.0%})"
                    print(
                        line + (f", x{speed / peer[name]:.2f} PyTorch" if peer else ""), flush=True
                    )
                    if arguments.profile:
                        print(json.dumps(profile(engine, work, 0), indent=2))


if __name__ == "__main__":
    main()
