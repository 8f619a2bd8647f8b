"""Checks a plugin's source for forbidden imports, and for importing TVM before `build_model`."""

import ast
from collections.abc import Iterator
from pathlib import Path

import modelbay
from modelbay.testing.oracle import OWN
from modelbay.testing.subject import PluginUnderTest

_PUBLIC = ("modelbay.plugin", "modelbay.layers")
_BRINGS_TVM = ("tvm", "tvm_ffi", "modelbay.layers")


def import_problems(subject: PluginUnderTest) -> list[str]:
    modules = dict(_modules(subject))
    problems = []
    for module in modules.values():
        for line, name in module.imports(ast.walk(module.tree)):
            is_oracle = module.label.endswith(f"/examples/{OWN}")
            if problem := (_shared_with_oracle if is_oracle else _forbidden)(name, subject):
                problems.append(f"{module.label}, line {line}: {problem}")
        problems += (
            f"{module.label}, line {node.lineno}: batch.{node.attr} is private to the core. Pass "
            "the batch on to a layer, or use its public members."
            for node in ast.walk(module.tree)
            if isinstance(node, ast.Attribute) and ast.unparse(node).startswith("batch._")
        )
    return list(dict.fromkeys(problems + _early_tvm(subject, modules)))


class _Module:
    def __init__(self, file: Path, root: Path) -> None:
        relative = file.relative_to(root)
        self.label, self._package = relative.as_posix(), relative.parts[:-1]
        self.name = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
        self.tree = ast.parse(file.read_bytes(), self.label)

    def imports(self, nodes: Iterator[ast.AST]) -> Iterator[tuple[int, str]]:
        """The line and the full dotted name of everything that the nodes import."""
        for node in nodes:
            match node:
                case ast.Import():
                    yield from ((node.lineno, alias.name) for alias in node.names)
                case ast.ImportFrom():
                    above = self._package[: len(self._package) + 1 - node.level]
                    home = [*(above if node.level else ()), *filter(None, [node.module])]
                    yield from ((node.lineno, ".".join([*home, a.name])) for a in node.names)
                case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                    if ast.unparse(node.func).endswith(("import_module", "__import__")):
                        yield node.lineno, name


def _modules(subject: PluginUnderTest) -> Iterator[tuple[str, _Module]]:
    for place in subject.packages.values():
        for file in sorted(place.rglob("*.py")) if place.is_dir() else [place]:
            if "tests" not in file.relative_to(place).parts:
                module = _Module(file, place.parent)
                yield module.name, module


def _shared_with_oracle(name: str, subject: PluginUnderTest) -> str | None:
    if name.split(".")[0] not in ("modelbay", *subject.packages):
        return None
    return f"it imports {name}. A reference that shares code with the model shares its faults."


def _forbidden(name: str, subject: PluginUnderTest) -> str | None:
    top = name.split(".")[0]
    if top.startswith("modelbay_") and top not in subject.packages:
        return f"it imports {name} from another plugin. Copy what you need into this one."
    home, _, member = name.rpartition(".")
    if top != "modelbay" or name in _PUBLIC or (home in _PUBLIC and member in _exports(home)):
        return None
    for public in _PUBLIC:
        if member in _exports(public):
            return f"{name} is a private path. Write: from {public} import {member}"
    return (
        f"{name} is private to the core, and may change in any release. Import only from "
        f"{' and '.join(_PUBLIC)}; docs/reference.md lists what they hold."
    )


def _exports(package: str) -> list[str]:
    """A package's `__all__`, read without importing it."""
    file = Path(modelbay.__file__).parent / package.removeprefix("modelbay.") / "__init__.py"
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return [*ast.literal_eval(node.value), "*"]
    return []


def _early_tvm(subject: PluginUnderTest, modules: dict[str, _Module]) -> list[str]:
    """Follow the imports from the entry points, and report any of TVM outside `build_model`."""
    problems, seen = [], set()
    pending: list[tuple[str, list[str]]] = [(name, []) for name in subject.info.claims.values()]
    while pending:
        name, chain = pending.pop()
        if name in seen or not name:
            continue
        seen.add(name)
        pending.append((name.rpartition(".")[0], chain))
        if (module := modules.get(name)) is None:
            continue
        for line, imported in module.imports(_run_early(module.tree)):
            steps = [*chain, f"{module.label}, line {line}"]
            if any(f"{imported}.".startswith(f"{heavy}.") for heavy in _BRINGS_TVM):
                problems.append(
                    f"{', then '.join(steps)}: this imports TVM, which costs every command "
                    "seconds. Move the import into build_model, or under `if TYPE_CHECKING:`."
                )
            pending.append((imported, steps))
    return problems


def _run_early(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run when a module is imported, or in a hook other than `build_model`."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = list(node.orelse)
    elif isinstance(node, ast.FunctionDef):
        is_hook = any("hookimpl" in ast.unparse(mark) for mark in node.decorator_list)
        if not is_hook or node.name == "build_model":
            return
    yield node
    for child in children:
        yield from _run_early(child)
