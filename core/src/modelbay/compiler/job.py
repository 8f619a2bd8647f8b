"""One compilation. It reads the file `job` in a folder and leaves its results there.

`stage` in that folder says what it is doing, so that the parent can explain a crash.
"""

import faulthandler
import json
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

import attrs

from modelbay import child, errors
from modelbay.imports import unusable_tvm
from modelbay.registry.discovery import find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import guarded


def run(job: dict[str, Any], out: Path) -> None:
    def enter(stage: str) -> None:
        (out / "stage").write_text(stage)

    enter("import")
    try:
        from modelbay.compiler import dump, library, taps, trace
        from modelbay.layers import LanguageModel
    except ImportError as error:
        raise unusable_tvm(error) from error

    enter("build_model")
    faulthandler.dump_traceback_later(child.plugin_timeout(), exit=True)
    family = Family(find_plugin(job["model_type"], job["plugin"]), job["model_type"])
    config = pickle.loads(job["config"])
    model = family.build_model(config, LanguageModel)
    with guarded(family.plugin, "build_model"):
        if "taps" in job["extras"]:
            traced = taps.trace_with_taps(model, config, out / "taps.json")
        else:
            traced = trace.trace_model(model, config, job["shard"])
    faulthandler.cancel_dump_traceback_later()
    if "target" not in job:
        parameters = [attrs.asdict(parameter) for parameter in traced.parameters]
        (out / "parameters.json").write_text(json.dumps(parameters))
        return

    enter("lower")
    if stages := (dump.Dump(out) if "ir" in job["extras"] else None):
        stages.traced(traced)
    module, manifest = library.lower_model(traced, str(family.plugin), job["layout"], job["target"])
    enter("generate")
    library.write_objects(module, job["target"], out, stages)
    (out / "manifest.json").write_text(json.dumps(attrs.asdict(manifest)))


def main(out: Path) -> None:
    os.environ["TVM_BACKTRACE"] = "1"
    sys.setrecursionlimit(20000)  # Lowering recurses from a graph's result to its inputs.
    try:
        run(pickle.loads((out / "job").read_bytes()), out)
    except Exception as error:
        expected = isinstance(error, errors.ModelbayError)
        report = {
            "kind": type(error).__name__ if expected else None,
            "message": str(error) if expected else errors.describe(error),
            "traceback": traceback.format_exc(),
        }
        (out / "error.json").write_text(json.dumps(report))
        os._exit(1)
    (out / "done").touch()  # Last, since a full disk may have cut off any other file.
    os._exit(0)
