"""The parts of a browser's bundle that other tools make: the WebAssembly, and the scripts."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelbay import cache, progress
from modelbay.errors import ModelbayError
from modelbay.imports import tvm_versions

_TOOLS = {
    "emcc": "Emscripten, for example with `conda install -c conda-forge emscripten`",
    "npm": "Node.js",
}
_UNITS = ("wasm_runtime", "tvmjs_support", "webgpu_runtime")
_MISSING_HEADERS = (
    *(f"include/tvm/support/{name}.h" for name in ("io", "serializer", "cuda/nvtx")),
    *(f"src/support/{name}.h" for name in ("base64", "bytes_io", "utils")),
)
"""Headers that TVM's wheel lacks. `wasm/support.h` stands in for all of them."""
_UNUSED = (
    "extra/contrib/sort/sort",
    *(f"rpc/rpc_{name}" for name in ("channel", "endpoint", "event_impl")),
    *(f"vm/{name}" for name in ("attn_backend", "kv_state", "paged_kv_cache", "rnn_state")),
)
"""Parts of the runtime that no library of ours calls, and that need more of the missing headers."""
_NO_RPC = """#include "rpc_session.h"
tvm::ffi::Module tvm::runtime::CreateRPCSessionModule(std::shared_ptr<RPCSession>) {
  TVM_FFI_THROW(RuntimeError) << "this runtime has no RPC";
}"""
_LINKING = (
    "--no-entry",
    "-sSTANDALONE_WASM",
    "-sALLOW_MEMORY_GROWTH",
    "-sSTACK_SIZE=1MB",
    "-sERROR_ON_UNDEFINED_SYMBOLS=0",  # TVM's JavaScript supplies two.
    # With these flags Emscripten uses its prebuilt system libraries, and builds none.
    "-O0",
    "-sASSERTIONS",
    "-sSTACK_OVERFLOW_CHECK=0",
    "-Wl,--strip-all",
)


def check_tools() -> None:
    for name, source in _TOOLS.items():
        if shutil.which(name) is None:
            raise ModelbayError(f"A bundle for the browser needs {name} on PATH. Install {source}.")


def link_wasm(objects: Sequence[Path]) -> bytes:
    """Link a library's objects with TVM's web runtime into one WebAssembly module."""
    runtime = sorted(_runtime().glob("*.o"))
    with tempfile.TemporaryDirectory() as scratch, progress.bar("Linking", 1):
        _run(["emcc", *_LINKING, *runtime, *objects, "-o", "model.wasm"], Path(scratch))
        return Path(scratch, "model.wasm").read_bytes()


def page_files() -> dict[str, bytes]:
    """The page, the package's script and its worker. npm fetches their dependencies, once."""
    sources = [_host() / name for name in ("package.json", "package-lock.json", "build.js", "src")]

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch, progress.bar("Building the page", 1):
            for each in sources:
                (shutil.copytree if each.is_dir() else shutil.copy)(each, Path(scratch, each.name))
            _run(["npm", "ci", "--omit=dev", "--ignore-scripts", "--no-audit"], Path(scratch))
            _run(["npm", "run", "build"], Path(scratch))
            for file in Path(scratch, "dist/browser").iterdir():
                shutil.copyfile(file, out / file.name)

    key = cache.key_of("page", cache.code_digest(*sources))
    folder = cache.entry("libraries", key, make, {"form": "the browser's scripts"})
    own = (file for file in sorted(folder.iterdir()) if file.suffix in (".html", ".js"))
    return {file.name: file.read_bytes() for file in own}


def _host() -> Path:
    """`hosts/js`: a wheel has a copy, and an editable install runs inside the repository."""
    copy = Path(__file__).with_name("js")
    return copy if copy.is_dir() else Path(__file__).parents[4] / "hosts/js"


def _runtime() -> Path:
    """The cached folder with the object files of TVM's web runtime."""
    support = _host() / "wasm/support.h"

    def make(out: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            _copy_sources(tree := Path(scratch), support)
            flags = ["-Os", "-std=c++17", "-w", "-I.", "-Iinclude", "-I3rdparty/tvm-ffi/include"]
            flags.append(f"-ffile-prefix-map={tree}/=")

            def compile_unit(name: str) -> None:
                _run(["emcc", *flags, "-c", f"web/emcc/{name}.cc", "-o", out / f"{name}.o"], tree)

            with (
                ThreadPoolExecutor() as pool,
                progress.bar("Compiling TVM's web runtime", 3) as bar,
            ):
                for _ in pool.map(compile_unit, _UNITS):
                    bar.update()

    emscripten = _run(["emcc", "-dumpversion"], Path.cwd())
    key = cache.key_of(tvm_versions(), emscripten, cache.code_digest(support, Path(__file__)))
    return cache.entry("libraries", key, make, {"form": "TVM's web runtime"})


def _copy_sources(tree: Path, support: Path) -> None:
    """Copy TVM's sources from its wheels, laid out as in its repository, and add the stubs."""
    for package, place, folders in (
        ("tvm", tree, ("include", "src", "web/emcc")),
        ("tvm_ffi", tree / "3rdparty/tvm-ffi", ("include", "src")),
    ):
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        for folder in folders:
            shutil.copytree(Path(spec.origin).parent / folder, place / folder)
    shutil.copyfile(support, tree / "support.h")
    stand_ins = dict.fromkeys(_MISSING_HEADERS, '#include "support.h"\n')
    stand_ins |= {f"src/runtime/{name}.cc": "" for name in _UNUSED}
    stand_ins["src/runtime/rpc/rpc_module.cc"] = _NO_RPC
    stand_ins["3rdparty/tvm-ffi/src/ffi/testing/testing.cc"] = ""
    for name, text in stand_ins.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(text)


def _run(command: Sequence[str | Path], folder: Path) -> str:
    program = shutil.which(command[0]) or command[0]
    done = subprocess.run(
        [program, *command[1:]], cwd=folder, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        raise ModelbayError(
            f"{command[0]} failed while making the browser's bundle ({cause:.300}). It needs "
            "Emscripten 4, Node.js 20, and once npm's registry. --debug shows its whole report."
        ) from RuntimeError(done.stderr[-8000:])
    return done.stdout
