"""On a worker's import path, this lets a test slow the engine down, jam it or break it."""

import os
import sys
import time
from pathlib import Path

if "modelbay.server.worker" in sys.orig_argv:
    from modelbay.engine.batching.scheduler import Scheduler
    from modelbay.engine.model import LoadedModel
    from modelbay.text.tokenizer import Tokenizer

    switches = Path(os.environ["FAULTS"])
    load, step, encode = LoadedModel.__init__, Scheduler.step, Tokenizer.encode

    def faulty_load(self, *arguments):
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
        return encode(self, text, *arguments, **options)

    LoadedModel.__init__, Scheduler.step, Tokenizer.encode = faulty_load, faulty_step, faulty_encode
