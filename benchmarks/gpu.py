"""An 8B shape on an NVIDIA card, beside the card's memory bandwidth and beside PyTorch.

    python benchmarks/gpu.py [-q q4 q8 q0f16] [--device cuda:0] [--profile]

The weights are random. PyTorch needs a build with CUDA and 17 GB; without them it is left out.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from sizes import LLAMA_8B, compile_ahead, folder_of

import modelbay
from modelbay.bench.profile import profile
from modelbay.bench.report import work_done
from modelbay.bench.speed import Workload, measure, run_once
from modelbay.runtime.device import open_device
from modelbay.target import ISAS, cards, compile_target

WORK = {
    "decode": Workload(1, 16, 100),
    "decode, top-p": Workload(1, 16, 100, top_p=0.9),
    "decode at 4096": Workload(1, 4096, 100),
    "decode, 16 at once": Workload(16, 16, 100),
    "decode, 64 at once": Workload(64, 16, 40),
    "prefill 2048": Workload(1, 2048, 0),
}
PEER_STEPS = 20
MEMORY_CLOCK_KHZ, BUS_BITS = 36, 37  # CUdevice_attribute


def bandwidth(number):
    """In GB/s, from the memory's clock and the width of its bus."""
    driver, clock, bits = cards.load_driver(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGetAttribute(ctypes.byref(clock), MEMORY_CLOCK_KHZ, number)
    driver.cuDeviceGetAttribute(ctypes.byref(bits), BUS_BITS, number)
    return 2 * clock.value * 1e3 * bits.value / 8 / 1e9


def pytorch_speeds(device, rounds):
    """Tokens a second of transformers' model in float16, stepped greedily from Python."""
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
        ids, steps = (
            torch.randint(256, (work.sequences, work.prompt)).to(device),
            work.steps and PEER_STEPS,
        )
        start = time.perf_counter()
        ids, cache = step(ids, None)
        start = time.perf_counter() if steps else start
        for _ in range(steps):
            ids, cache = step(ids, cache)
        return work.sequences * (steps or work.prompt) / (time.perf_counter() - start)

    with torch.inference_mode():
        runs = {name: [once(work) for _ in range(rounds + 1)] for name, work in WORK.items()}
    return {name: statistics.median(speeds[1:]) for name, speeds in runs.items()}


def peer_speeds(device, rounds):
    """In a process of its own, which gives the card's memory back when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(pytorch_speeds, device, rounds).result()
        except (ImportError, AssertionError, RuntimeError) as error:
            print(f"PyTorch is left out: {str(error).strip().splitlines()[0]}")
            return {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "-q", "--quantizations", nargs="+", default=["q4_mixed", "q4", "q8", "q0bf16"]
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="add each kernel's time")
    parser.add_argument("--compile", metavar="TARGET", help="only compile, for such a card")
    arguments = parser.parse_args()
    os.environ["MODELBAY_ISA"] = "avx2"  # For the trial. Any machine with a card has it.
    if arguments.compile:
        targets = [compile_target(arguments.compile), ISAS["avx2"]]
        return compile_ahead(LLAMA_8B, arguments.quantizations, targets)
    device = open_device(arguments.device)
    limit = bandwidth(device.number)
    print(f"{cards.find_card(device.number).name}, {limit:.0f} GB/s")
    peer = peer_speeds(device.name, arguments.rounds)
    for name, speed in peer.items():
        print(f"PyTorch, {name}: {speed:.1f} tokens/s")
    options = {"device": device.name, "random_weights": True, "max_num_sequence": 64}
    options |= {"max_total_seq_length": 16384}
    for quantization in arguments.quantizations:
        with (
            folder_of(LLAMA_8B) as folder,
            modelbay.Engine(folder, quantization=quantization, **options) as engine,
        ):
            for name, work in WORK.items():
                temperature = float(work.top_p < 1)
                run_once(engine, work, temperature)
                speed = measure(engine, work, temperature, arguments.rounds)["tokens_per_s"]
                rates = work_done(engine._model, work, speed)
                line = f"{quantization}, {name}: {speed:.1f} tokens/s, "
                if read := rates.get("gb_per_s"):
                    line += f"{read:.0f} GB/s ({read / limit:.0%})"
                else:
                    line += f"{rates['gops'] / 1e3:.0f} TFLOP/s"
                print(line + (f", x{speed / peer[name]:.2f} PyTorch" if peer else ""), flush=True)
                if arguments.profile:
                    print(json.dumps(profile(engine, work, temperature), indent=2))
    return None


if __name__ == "__main__":
    main()
