"""Writes the IR of each stage of a compilation, for `verify --debug-dump`."""

from pathlib import Path

import tvm
from tvm import relax

from modelbay.compiler.trace import ModelFunctions, TracedFunction


class IrDump:
    """Writes numbered files named `ir-*` into a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def write(self, name: str, text: str) -> None:
        (self._folder / f"ir-{self._count:02}-{name}").write_text(text, encoding="utf-8")
        self._count += 1

    def traced(self, model: ModelFunctions[TracedFunction]) -> None:
        """Write the plugin's graphs as traced, with their abstract operations."""
        graphs = {"embed": model.embed} | {f"block_{n}": b for n, b in enumerate(model.blocks)}
        graphs |= model.entry_points
        if model.picture:
            graphs["embed_picture"] = model.picture
        texts = []
        for name, graph in graphs.items():
            block = relax.DataflowBlock([relax.VarBinding(*b) for b in graph.bindings.items()])
            results = relax.Tuple(list(graph.results.values()))
            body = relax.SeqExpr([block], results)
            function = relax.Function(relax.analysis.free_vars(body), body, results.ty)
            texts.append(function.with_attr("global_symbol", name).script())
        self.write("traced.py", "\n\n".join(texts))

    def around(self, passes: list[tvm.transform.Pass]) -> list[tvm.transform.Pass]:
        """Add passes that write the module at the start, and after each pass that changes it."""
        last = tvm.IRModule()

        def keep(name: str) -> tvm.transform.Pass:
            @tvm.transform.module_pass(opt_level=0)
            def write(module: tvm.IRModule, context: object) -> tvm.IRModule:
                nonlocal last
                if not module.same_as(last):
                    self.write(f"{name}.py", module.script())
                last = module
                return module

            return write

        return [keep("lowered"), *(p for each in passes for p in (each, keep(each.info.name)))]

    def generated(self, executable: relax.VMExecutable) -> None:
        self.write("vm.txt", executable.as_text())
        self.write("kernels.ll", executable.mod.imports[0].inspect_source("ll"))
