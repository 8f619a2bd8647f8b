"""Runs one compilation. It reads the file `job` in a folder and leaves its results there.

It tells its parent each stage that it begins, so that the parent can explain a crash.
"""

import json
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import attrs

from modelbay.imports import unusable_tvm
from modelbay.registry.discovery import find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import guarded, plugin_timeout
from modelbay.system import parent

if TYPE_CHECKING:
    from modelbay.quantization.layout import Layout
    from modelbay.target import Target


class CompileJob(TypedDict, total=False):
    """The contents of the file `job`, which `pipeline.library.compile` writes."""

    model_type: str
    plugin: str
    config: bytes
    """Pickled separately, since unpickling it imports the plugin."""
    extras: list[str]
    layout: "Layout"
    target: "Target"
    shard: tuple[int, int] | None
    kept: Path | None
    """The folder of the kernel cache."""


def run(job: CompileJob, out: Path) -> None:
    """Compile a library. If the job has no target, only list the parameters and the state's
    size."""
    parent.begin("import")
    try:
        from modelbay.compiler import dump, graph, library, taps, trace
        from modelbay.compiler.state_size import state_size
        from modelbay.layers import LanguageModel
        from modelbay.layers.tuning import tracing_for
    except ImportError as error:
        raise unusable_tvm(error) from error

    parent.begin("build_model", plugin_timeout())
    family = Family(find_plugin(job["model_type"], job["plugin"]), job["model_type"])
    config = pickle.loads(job["config"])
    model = family.build_model(config, LanguageModel)
    with guarded(family.plugin, "build_model"), tracing_for(job.get("target")):
        if "taps" in job["extras"]:
            traced = taps.trace_with_taps(model, config, out / "taps.json")
        else:
            features = job["layout"].feature_blocks if "layout" in job else ()
            traced = trace.trace_model(model, config, features)
        graphs = traced.map(lambda each: graph.build_graph(each, traced.parameters))
    if "target" not in job:
        parameters = [attrs.asdict(parameter) for parameter in traced.parameters.values()]
        (out / "parameters.json").write_text(json.dumps(parameters))
        state = state_size([graphs.embed, *graphs.blocks])
        (out / "state.json").write_text(json.dumps(attrs.asdict(state)))
        return

    parent.begin("lower")
    if stages := (dump.IrDump(out) if "ir" in job["extras"] else None):
        stages.traced(traced)
    module, manifest = library.lower_model(
        graphs, str(family.plugin), job["layout"], job["target"], job["shard"]
    )
    parent.begin("generate")
    library.write_objects(module, job["target"], out, manifest, stages, job["kept"])
    (out / "manifest.json").write_text(manifest.to_json())


def main(out: Path) -> None:
    sys.setrecursionlimit(20000)  # Lowering recurses from a graph's result to its inputs.
    run(pickle.loads((out / "job").read_bytes()), out)
