"""An engine in a forked process says at once why it cannot work, and the parent's goes on."""

import subprocess
import sys

PROGRAM = """
import os, sys, threading
import modelbay

def start():
    return modelbay.Engine(sys.argv[1], quantization="q8", device="cpu", threads=2)

def reply(engine):
    fields = {"messages": [{"role": "user", "content": "Hi"}], "regex": "[a-z]{9}"}
    return engine.chat.completions.create(**fields).choices[0].message.content

engine = start()
expected = reply(engine)
fields = {"prompt": "a", "max_tokens": 50, "ignore_eos": True, "stream": True}
unread = engine.completions.create(**fields)
begun = engine.completions.create(regex="[a-z]{50}", **fields)

# The fork comes in the middle of a reply, and while the engine's lock is held.
loop = engine._model.loop
scheduler, gate = loop.scheduler, threading.Semaphore(3)
step = scheduler.step
scheduler.step = lambda: (begun._jobs[0].generated and gate.acquire(), step())
next(begun)
with loop._wake:
    pid = os.fork()
    if not pid:
        uses = [engine.metrics, lambda: engine.abort("a"), lambda: reply(engine)]
        for use in [*uses, lambda: list(unread), lambda: list(begun)]:
            try:
                use()
            except modelbay.ModelbayError as error:
                assert "Create the engine after the fork" in str(error), error
            else:
                raise AssertionError(use)
        with start() as own:
            assert reply(own) == expected
        sys.exit(0)  # With the exit handlers, which close the inherited engine.
assert os.waitpid(pid, 0)[1] == 0
gate.release(100000)
assert list(begun)[-1].choices[0].finish_reason
assert reply(engine) == expected
"""


def test_an_inherited_engine_refuses_and_a_new_one_works(tiny_llama):
    command = [sys.executable, "-c", PROGRAM, tiny_llama]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
