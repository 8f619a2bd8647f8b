"""A 1B shape on ever more of the CPU's cores, beside what those cores can read and multiply.

python benchmarks/cores.py [-q q4] [--threads 1 4 16]
"""

import argparse
import json

from sizes import LLAMA_1B, compile_ahead, folder_of

import modelbay
from modelbay.bench.machine import limit_kernels, measure_limits
from modelbay.bench.profile import profile
from modelbay.bench.report import work_done
from modelbay.bench.speed import Workload, measure, run_once
from modelbay.target import ISAS, choose_isa, usable_cores

WORK = {
    "decode": Workload(1, 16, 32),
    "decode, 16 at once": Workload(16, 4, 8),
    "prefill 512": Workload(1, 512, 0),
}


def main():
    cores = usable_cores()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-q", "--quantization", default="q4")
    counts = sorted({max(1, cores // share) for share in (8, 4, 2, 1)})
    parser.add_argument("--threads", type=int, nargs="+", default=counts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="add each kernel's time")
    parser.add_argument("--compile", action="store_true", help="only compile, for any x86-64")
    given = parser.parse_args()
    if given.compile:
        isas = [isa for isa in ISAS.values() if isa.machine == "x86_64"]
        compile_ahead(LLAMA_1B, [given.quantization], isas)
        return [limit_kernels(isa) for isa in isas]
    options = {"quantization": given.quantization, "device": "cpu", "random_weights": True}
    for threads in given.threads:
        with (
            folder_of(LLAMA_1B) as folder,
            modelbay.Engine(folder, threads=threads, **options) as engine,
        ):
            run_once(engine, Workload(1, 4, 2), 0)
            limits = measure_limits(isa := choose_isa(), threads)
            reading, multiplying = limits["memory_gb_per_s"], limits["int8_gops"]
            print(f"{threads} threads, {isa.name}: {reading:.0f} GB/s, {multiplying:.0f} GOP/s")
            for name, work in WORK.items():
                speed = measure(engine, work, 0, given.rounds)["tokens_per_s"]
                rates = work_done(engine._model, work, speed)
                share = max(rates.get("gb_per_s", 0) / reading, rates["gops"] / multiplying)
                print(f"  {name}: {speed:.1f} tokens/s, {share:.0%} of the limit", flush=True)
                if given.profile:
                    print(json.dumps(profile(engine, work, 0)))
    return None


if __name__ == "__main__":
    main()
