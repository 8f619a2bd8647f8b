"""One compilation. It reads the file `job` in a folder and leaves its results there.

It tells its parent each stage that it begins, so that the parent can explain a crash.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

import attrs

from modelbay.imports import unusable_tvm
from modelbay.registry.discovery import find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import guarded, plugin_timeout
from modelbay.system import parent


def run(job: dict[str, Any], out: Path) -> None:
    parent.begin("import")
    try:
        from modelbay.compiler import dump, library, taps, trace
        from modelbay.layers import LanguageModel
    except ImportError as error:
        raise unusable_tvm(error) from error

    parent.begin("build_model", plugin_timeout())
    family = Family(find_plugin(job["model_type"], job["plugin"]), job["model_type"])
    config = pickle.loads(job["config"])
    model = family.build_model(config, LanguageModel)
    with guarded(family.plugin, "build_model"):
        if "taps" in job["extras"]:
            traced = taps.trace_with_taps(model, config, out / "taps.json")
        else:
            traced = trace.trace_model(model, config, job["shard"])
    if "target" not in job:
        parameters = [attrs.asdict(parameter) for parameter in traced.parameters]
        (out / "parameters.json").write_text(json.dumps(parameters))
        return

    parent.begin("lower")
    if stages := (dump.Dump(out) if "ir" in job["extras"] else None):
        stages.traced(traced)
    module, manifest = library.lower_model(traced, str(family.plugin), job["layout"], job["target"])
    parent.begin("generate")
    library.write_objects(module, job["target"], out, stages)
    (out / "manifest.json").write_text(json.dumps(attrs.asdict(manifest)))


def main(out: Path) -> None:
    sys.setrecursionlimit(20000)  # Lowering recurses from a graph's result to its inputs.
    run(pickle.loads((out / "job").read_bytes()), out)
