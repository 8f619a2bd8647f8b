"""What is generated for each target, and what the compilers that are at hand make of it."""

import ctypes
import functools
import json
import re
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import emulated
import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main
from modelbay.engine.decoding.sampling import log_softmax
from modelbay.imports import TVM
from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.quantization.schemes import SCHEMES
from modelbay.target import ISAS, compile_target, machine

pytestmark = pytest.mark.targets
ROOT = Path(__file__).parents[3]
ENTRIES = {
    "cuda:sm_80": "__global__ void",
    "metal": "kernel void",
    "opencl": "__kernel void",
    "webgpu": "@compute",
}


def compiled(model, folder, device, *flags):
    arguments = ["compile", model, "--device", device, *flags, "-o", folder / "model.tar"]
    done = CliRunner().invoke(main, list(map(str, arguments)))
    assert done.exit_code == 0, done.output
    with tarfile.open(folder / "model.tar") as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def cubins(files):
    """The architecture of each ELF file for NVIDIA's machine, inside the host's objects."""
    data = b"".join(content for name, content in files.items() if name.endswith(".o"))
    headers = (data[m.start() : m.start() + 64] for m in re.finditer(b"\x7fELF", data))
    return sorted(head[49] for head in headers if struct.unpack_from("<H", head, 18) == (190,))


def test_nvcc_makes_a_cubin_for_each_architecture(tiny_llama, tmp_path):
    files = compiled(tiny_llama, tmp_path, "cuda:sm_90,sm_120", "-q", "q4")
    assert cubins(files) == [90, 120] and b"griddepcontrol" in files["kernels.cu"]
    files = compiled(tiny_llama, tmp_path, "cuda:sm_80,sm_90", "-q", "q4")
    assert cubins(files) == [80, 90] and b"griddepcontrol" not in files["kernels.cu"]
    assert b"m16n8k16.row.col.f32.bf16.bf16" in files["kernels.cu"]


def test_a_card_without_bfloat16_gets_plain_kernels(tiny_llama, tmp_path):
    files = compiled(tiny_llama, tmp_path, "cuda:sm_75", "-q", "q4")
    assert cubins(files) == [75] and b"mma.sync" not in files["kernels.cu"]


def test_an_fp8_folder_compiles_for_sm_89_but_not_sm_86(tiny_llama, tmp_path):
    folder = tmp_path / "fp8"
    CliRunner().invoke(main, ["convert", str(tiny_llama), "-q", "e4m3_e4m3_f16", "-o", str(folder)])
    refused = tiny.cli("compile", folder, "--device", "cuda:sm_86", "-o", tmp_path / "model.tar")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 2)
    assert all(word in refused.stderr for word in ("sm_86", "sm_89", "q8"))
    files = compiled(folder, tmp_path, "cuda:sm_89")
    assert cubins(files) == [89]
    assert b"m16n8k32.row.col.f32.e4m3.e4m3" in files["kernels.cu"]


@pytest.mark.parametrize(
    ("device", "source", "start"),
    [
        ("metal", "kernels.metal", rb"\xcf\xfa\xed\xfe\x0c\0\0\x01"),  # Mach-O for arm64.
        ("iphone", "kernels.metal", rb"\xcf\xfa\xed\xfe\x0c\0\0\x01"),
        ("android", "kernels.cl", rb"\x7fELF.{14}\xb7\0"),
        ("webgpu", "kernels.wgsl", rb"\0asm"),
    ],
    ids=["metal", "iphone", "android", "webgpu"],
)
def test_an_archive_has_host_objects_source_and_manifest(
    tiny_llama, tmp_path, device, source, start
):
    files = compiled(tiny_llama, tmp_path, device, "-q", "q4")
    assert set(files) == {"model-0.o", "model-1.o", source, "manifest.json", "library.json"}
    assert all(re.match(start, files[f"model-{n}.o"], re.S) for n in (0, 1))
    assert json.loads(files["manifest.json"])["target"] == device
    assert b"attention_kernel" in files[source]
    linked_in = b"TVMFFIEnvModRegisterSystemLibSymbol" in files["model-1.o"]
    assert linked_in == (device != "metal")


def test_an_application_can_follow_the_manual(tiny_llama, tmp_path, monkeypatch):
    """Android's archive, linked for this machine, with the weights that the CPU has packed."""
    flags = ["-q", "q4", "--host", f"{machine()}-linux-gnu", "--system-lib-prefix", "tiny_"]
    files = compiled(tiny_llama, tmp_path, "android", *flags)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    link = ["g++", "-shared", "model-0.o", "model-1.o", "-o", "app.so"]
    subprocess.run(link, cwd=tmp_path, check=True)
    weights = prepare(Source.open(tiny_llama), "q4", "cpu", 1).weights
    manual = (ROOT / "docs" / "targets.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```py\n(.*?)```", manual, re.S)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").symlink_to(weights)
    with emulated.gpu("opencl", monkeypatch):
        ctypes.CDLL(str(tmp_path / "app.so"))
        exec(program, names := {})
        with modelbay.Engine(tiny_llama, quantization="q4", device="opencl") as engine:
            fields = {"temperature": 0, "max_tokens": 1, "logprobs": 0}
            reply = engine.completions.create(prompt=names["ids"], **fields).choices[0]
    expected = reply.logprobs.token_logprobs[0]
    assert log_softmax(names["logits"][0]).max() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("device", ["rocm", "vulkan"])
def test_what_the_wheel_lacks_is_one_line(tiny_llama, tmp_path, device):
    flags = ["-q", "q4", "--device", device, "-o", str(tmp_path / "model.tar")]
    done = CliRunner().invoke(main, ["compile", str(tiny_llama), *flags])
    assert done.exit_code == 1
    assert done.stderr.lower().splitlines()[-1].startswith(f"error: this tvm has no {device}")


def chromiums_remarks(shaders, folder):
    """Which shaders its compiler finds fault with. It is stricter about barriers than wgpu's."""
    from playwright.sync_api import sync_playwright

    program = """async shaders => {
        const device = await (await navigator.gpu.requestAdapter()).requestDevice();
        const modules = shaders.map(code => device.createShaderModule({code}));
        const reports = await Promise.all(modules.map(each => each.getCompilationInfo()));
        return reports.flatMap((report, number) => report.messages.length ? [number] : []);
    }"""
    (folder / "blank.html").touch()
    flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        (page := browser.new_page()).goto((folder / "blank.html").as_uri())
        return page.evaluate(program, shaders)


@pytest.fixture(scope="module")
def every_family():
    """The last of each plugin's examples, traced."""
    from modelbay.compiler.graph import build_graph
    from modelbay.compiler.trace import trace_model
    from modelbay.layers import LanguageModel

    sys.setrecursionlimit(20000)  # As the compiler's own process does.
    plugins = sorted(ROOT.glob("plugins/*/src/*/examples"))
    sources = [Source.open(max(each.glob("*/config.json")).parent) for each in plugins]
    models = [trace_model(s.family.build_model(s.config, LanguageModel), s.config) for s in sources]
    return [
        model.map(functools.partial(build_graph, parameters=model.parameters)) for model in models
    ]


def test_a_cpu_and_a_gpu_read_the_same_weights_in_the_same_order(every_family):
    from modelbay.compiler.library import lower_model

    for model in every_family:
        on_cpu, on_gpu = (
            lower_model(model, "any", SCHEMES["q4"].layout, target)[1]
            for target in (ISAS["avx2"], compile_target("opencl"))
        )
        assert on_cpu.weights == on_gpu.weights
        assert [call.weights for call in on_cpu.calls] == [call.weights for call in on_gpu.calls]


@pytest.mark.parametrize("device", ENTRIES)
def test_every_familys_kernels_are_generated(every_family, tmp_path, device):
    """In one module, so that a kernel which families share is generated once."""
    import tvm
    import tvm_ffi

    from modelbay.compiler import library
    from modelbay.compiler.kernels.choice import kernels_for
    from modelbay.compiler.lower import KernelBackend, lower

    target = compile_target(device)
    backend, functions = KernelBackend(kernels_for(target), SCHEMES["q4"].layout), {}
    for model in every_family:
        head = model.entry_points.get("logits") or next(iter(model.entry_points.values()))
        for graph in filter(None, (model.embed, *model.blocks, head, model.picture)):
            function = lower(graph, backend).function
            functions[f"f{abs(tvm_ffi.structural_hash(function))}"] = function
    module = backend.builder.get()
    for name, function in functions.items():
        module[name] = tvm.relax.utils.copy_with_new_vars(function).with_attr("global_symbol", name)
    source = library.device_source(library.build(module, target))
    assert source.count(ENTRIES[device]) > len(backend.added) > len(every_family)
    assert all(f"{name}_kernel" in source for name in ("experts", "scan", "attention"))
    if device == "webgpu":
        shaders = [f"//{shader}" for shader in source.split("// Function: ")[2::2]]
        assert len(shaders) == source.count("@compute")
        assert chromiums_remarks([*shaders, "planted fault"], tmp_path) == [len(shaders)]


# All that the objects may ask of libSystem. They are in POSIX or in C.
_OF_MACOS = """dyld_stub_binder _bzero _logf _memcpy _memset _sched_yield _pthread_key_create
_pthread_getspecific _pthread_setspecific _pthread_mutex_init _pthread_mutex_lock
_pthread_mutex_unlock _pthread_cond_init _pthread_cond_wait _pthread_cond_broadcast"""


def test_the_objects_link_for_macos_with_no_symbol_missing(tiny_llama, tmp_path):
    """Against the libraries in TVM's own wheels for it."""
    wheels = [f"{name}=={version}" for name, version in TVM.items() if "orcjit" not in name]
    flags = ["--no-deps", "--platform=macosx_14_0_arm64", "--python-version=3.12", "-d", tmp_path]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *flags, *wheels], check=True)
    libraries = [tmp_path / "libSystem.tbd"]
    libraries[0].write_text(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos]\n"
        "install-name: /usr/lib/libSystem.B.dylib\n"
        f"exports: [{{targets: [arm64-macos], symbols: [{', '.join(_OF_MACOS.split())}]}}]\n...\n"
    )
    for wheel in map(zipfile.ZipFile, tmp_path.glob("*.whl")):
        wanted = filter(re.compile(r".*/libtvm_(ffi|runtime)\.dylib").fullmatch, wheel.namelist())
        libraries += [wheel.extract(name, tmp_path) for name in wanted]
    link = ["lld", "-flavor", "darwin", "-dylib", "-arch", "arm64", "-o", tmp_path / "model.dylib"]
    link += ["-platform_version", "macos", "14.0", "14.0"]
    for device in ("cpu", "metal"):
        files = compiled(tiny_llama, tmp_path, device, "-q", "q4", "--host", "arm64-apple-darwin")
        objects = [tmp_path / name for name in files if name.endswith(".o")]
        for file in objects:
            file.write_bytes(files[file.name])
        done = subprocess.run([*link, *objects, *libraries], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert subprocess.run([*link, *objects], capture_output=True).returncode == 1
