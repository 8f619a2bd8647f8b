"""libmodelbay, through its C and Rust examples. They run with an empty environment."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import bundles
import pytest
import tiny
from assistant import write_assistant
from bundles import ask

pytestmark = pytest.mark.hosts
HOSTS = Path(__file__).parents[2] / "hosts"
BAD_REQUEST, BAD_BUNDLE = 1, 2


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(folder, *flags, packages=None):
    """The folder that it is installed in. CMake finds QuickJS through CMAKE_PREFIX_PATH."""
    packages = f"-DTVM_PACKAGES={packages or sysconfig.get_path('platlib')}"
    run("cmake", "-S", HOSTS / "native", "-B", folder / "build", packages, *flags)
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder)
    return folder


class Program:
    def __init__(self, *command):
        self._command = command

    def __call__(self, bundle, *requests, status=0):
        """The JSON that it prints, or on a failure its messages."""
        texts = [each if isinstance(each, str | bytes) else json.dumps(each) for each in requests]
        done = subprocess.run([*self._command, bundle, *texts], capture_output=True, env={})
        assert done.returncode == status and b"Sanitizer" not in done.stderr, done.stderr.decode()
        replies = [json.loads(line) for line in done.stdout.splitlines()]
        return (done.stderr.decode().splitlines(), replies) if status else replies

    def essentials(self, bundle, requests):
        return [bundles.essentials(reply) for reply in self(bundle, *requests)]


@pytest.fixture(scope="module")
def prefix():
    run("make", "native", cwd=HOSTS.parent)
    return HOSTS.parent / "build/native"


@pytest.fixture(scope="module")
def chat(prefix, tmp_path_factory):
    """Under the address sanitizer, which also reports leaks."""
    flags = "-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all"
    return Program(build(tmp_path_factory.mktemp("checked"), flags) / "bin/modelbay-chat")


@pytest.fixture(scope="module")
def bundle(tiny_llama, command, tmp_path_factory):
    return bundles.package(command, tiny_llama, tmp_path_factory.mktemp("llama") / "bundle")


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_greedy_tokens_are_the_python_engines(chat, command, tmp_path, kind):
    model = bundles.write_model(kind, tmp_path / "model")
    requests = [
        *bundles.conversation(),
        ask(bundles.STORY * (4 if kind == "llama" else 3)),  # For the Llama, two chunks.
        ask("Hi", repetition_penalty=1.5, max_tokens=40),
        ask("Hi", frequency_penalty=0.5, presence_penalty=-1, logit_bias={"7": 3}, max_tokens=40),
        ask("Hi", temperature=1, top_k=1),
    ]
    replies = chat(bundles.package(command, model, tmp_path / "bundle"), *requests)
    expected = bundles.from_python(model, requests)
    assert bundles.tokens_of(map(bundles.essentials, replies)) == bundles.tokens_of(expected)
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[0] == 0 and min(cached[1:3]) > 100


def test_a_seed_repeats_a_sampled_reply(chat, bundle):
    first, again, other = chat.essentials(
        bundle, [ask("Hi", temperature=1, seed=n) for n in (1, 1, 2)]
    )
    assert first == again != other


def test_thinking_and_stop_strings_are_read_as_by_the_engine(chat, command, tmp_path):
    model, usual = write_assistant(tmp_path / "model"), {"ignore_eos": False}
    requests = [
        ask("Hi", **usual),
        ask("(think)", **usual),
        ask("(think)", max_tokens=2),
        ask("Hi", stop=["e, fr", "nd."], **usual),
        ask("Hi <think> <|im_start|>", chat_template_kwargs={"enable_thinking": False}, **usual),
    ]
    bundle = bundles.package(command, model, tmp_path / "bundle")
    expected = bundles.from_python(model, requests)
    assert chat.essentials(bundle, requests) == expected
    chunks = chat(bundle, requests[1] | {"stream": True})
    assert bundles.streamed_text(chunks, "reasoning_content") == "Let me see."
    assert bundles.streamed_text(chunks) == "Four."


def test_a_bad_request_is_explained_and_the_engine_goes_on(chat, bundle):
    bad = {
        "not JSON": "{",
        "must be an object": "[]",
        "messages must be a list": {},
        "content must be a string": {"messages": [{"role": "user", "content": 3}]},
        "half a character": ask("\ud800"),
        "top_p must be": ask("Hi", top_p=2),
        "ids from 0 to 299": ask("Hi", logit_bias={"300": 1}),
        "does not support n": ask("Hi", n=2),
        "does not support tools": ask("Hi", tools=[{"type": "function"}]),
        "context holds 1024": ask("long " * 300),
        "The request is not JSON": "[" * 100_000,
        "UTF-8": b'{"messages": [{"role": "user", "content": "\xff"}]}',
    }
    messages, replies = chat(bundle, ask("Hi"), *bad.values(), ask("Hi"), status=BAD_REQUEST)
    for expected, message in zip(bad, messages, strict=True):
        assert expected in message
    assert bundles.essentials(replies[0]) == bundles.essentials(replies[1])


def test_a_damaged_bundle_is_refused(chat, bundle, tmp_path):
    def refusal(folder):
        return chat(folder, ask("Hi"), status=BAD_BUNDLE)[0][0]

    for number, name in enumerate(sorted(os.listdir(bundle))):
        copy = shutil.copytree(bundle, tmp_path / name)
        damages = bundles.flip_a_bit, Path.unlink, lambda file: os.truncate(file, 10)
        damages[2 if name == "bundle.json" else number % 3](copy / name)
        assert name in refusal(copy)
    tiny.write_json(copy / "bundle.json", {"version": 2})
    assert "has version 2" in refusal(copy)


def test_a_real_model_in_c_and_in_rust(prefix, bundle, command, tmp_path):
    settings = {"MODELBAY_PREFIX": str(prefix), "MODELBAY_BUNDLE": str(bundle)}
    cargo = {"cwd": HOSTS / "rust", "env": os.environ | settings}
    run("cargo", "test", "--target-dir", tmp_path, **cargo)
    real = bundles.package(command, tiny.SMOLLM, tmp_path / "real", quantization="q8")
    request = ask("Name the capital of France, and describe it.", max_tokens=48, ignore_eos=False)
    (expected,) = bundles.from_python(tiny.SMOLLM, [request], "q8")
    assert "Paris" in expected["content"]
    for program in (prefix / "bin/modelbay-chat", tmp_path / "debug/examples/chat"):
        chunks = Program(program)(real, request | {"stream": True})
        assert len(chunks) > 20 and bundles.streamed_text(chunks) == expected["content"]


@pytest.mark.slow
def test_cross_compiled_for_arm64(prefix, tiny_llama, command, tmp_path):
    root, source = (os.environ.get(name) for name in ("MODELBAY_ARM_ROOT", "QUICKJS_SOURCE"))
    if not (root and source):
        pytest.skip("needs MODELBAY_ARM_ROOT and QUICKJS_SOURCE: see docs/contributing.md")
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc",
        "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",
        "QUICKJS_SOURCE": source,
        "ZLIB_LIBRARY": f"{root}/lib/aarch64-linux-gnu/libz.so.1",
    }
    build(tmp_path, *(f"-D{name}={x}" for name, x in settings.items()), packages=f"{root}/site")
    chat = Program(shutil.which("qemu-aarch64"), "-L", root, tmp_path / "bin/modelbay-chat")
    flags = "--device", "cpu:dotprod", "--host", "aarch64-linux-gnu"
    bundle = bundles.package(command, tiny_llama, tmp_path / "bundle", *flags)
    requests = bundles.conversation()
    expected = bundles.from_python(tiny_llama, requests)
    assert bundles.tokens_of(chat.essentials(bundle, requests)) == bundles.tokens_of(expected)
    here = Program(prefix / "bin/modelbay-chat")
    assert "but this is x86_64" in here(bundle, ask("Hi"), status=BAD_BUNDLE)[0][0]
