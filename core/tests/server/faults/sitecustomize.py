"""On a worker's import path, this lets a test slow the engine down, jam it or break it."""

import os
import sys
import time
from pathlib import Path

if "modelbay.server.worker" in sys.orig_argv:
    from modelbay import progress
    from modelbay.engine.batching.scheduler import Scheduler
    from modelbay.engine.model import RunningModel
    from modelbay.text.tokenizer import Tokenizer

    switches = Path(os.environ["FAULTS"])
    load, step, encode = RunningModel.__init__, Scheduler.step, Tokenizer._encode_within

    def faulty_load(self, *arguments):
        if (switches / "loading").exists():
            with progress.bar("Compiling on purpose", 4) as bar:
                bar.update(1)
                while (switches / "loading").exists():
                    time.sleep(0.01)
        load(self, *arguments)

    def faulty_step(self):
        while (switches / "stuck").exists():
            time.sleep(0.01)
        if (switches / "slow").exists():
            time.sleep(0.05)
        if (switches / "broken").exists():
            raise ZeroDivisionError("on purpose")
        step(self)

    def faulty_encode(self, text, *arguments, **options):
        while text == "never ends":
            time.sleep(1)
        if text.startswith("panic"):  # As a native library does: it prints its input, and raises.
            print(text, file=sys.stderr, flush=True)
            raise ValueError(f"cannot encode {text} with {switches}/tokenizer.json")
        return encode(self, text, *arguments, **options)

    RunningModel.__init__, Scheduler.step = faulty_load, faulty_step
    Tokenizer._encode_within = faulty_encode

if "serve" in sys.orig_argv:
    from modelbay.server import model_memory

    free_on_cpu = model_memory.free_on_cpu

    def faulty_free(uses):
        if (Path(os.environ["FAULTS"]) / "room for one").exists():
            return 0 if any(uses) else 1 << 40
        return free_on_cpu(uses)

    model_memory.free_on_cpu = faulty_free
