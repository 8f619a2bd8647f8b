"""Naming, choosing and refusing devices, with a driver that is only a Python object."""

import json
import types

import pytest
from click.testing import CliRunner

import modelbay
from modelbay.cli import main
from modelbay.manifest.states import CacheGroup, PagedState
from modelbay.pipeline.prepare import prepare
from modelbay.pipeline.source import Source
from modelbay.runtime import ffi
from modelbay.runtime.device import Device, open_device
from modelbay.runtime.memory import GpuMemory
from modelbay.target import cannot_run, cards, compile_target, describe, toolkit


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Its `cards` are architectures; with `None` it has no driver."""
    state = types.SimpleNamespace(cards=None, driver=13000, status=0, bus=tmp_path / "bus")

    def answer(value):
        def function(pointer, *arguments):
            pointer.contents.value = value(*arguments)

        return function

    def load_driver():
        if state.cards is None:
            raise OSError
        return types.SimpleNamespace(
            cuInit=lambda _: state.status,
            cuGetErrorName=lambda _, name: answer(lambda: b"CUDA_ERROR_UNKNOWN")(name),
            cuDeviceGetCount=answer(lambda: len(state.cards)),
            cuDeviceGet=answer(lambda index: index),
            cuDeviceGetName=lambda name, _, card: setattr(name, "value", b"Card %d" % card),
            cuDeviceGetAttribute=answer(lambda key, card: divmod(state.cards[card], 10)[key - 75]),
            cuDeviceTotalMem_v2=answer(lambda _: 24 * 10**9),
            cuDriverGetVersion=answer(lambda: state.driver),
        )

    monkeypatch.setattr(cards, "load_driver", load_driver)
    monkeypatch.setattr(cards, "survey", cards.survey.__wrapped__)
    monkeypatch.setattr(cards, "_PCI", state.bus)
    monkeypatch.setattr(toolkit, "missing_runtime", lambda: None)
    monkeypatch.setattr(toolkit, "missing_compiler", lambda: None)
    monkeypatch.setattr(ffi, "load_backend", lambda kind: None)
    return state


def doctor(*flags):
    return CliRunner().invoke(main, ["doctor", "llama", "--quick", *flags]).stdout


def test_auto_takes_the_first_usable_card_and_says_so(machine, capsys):
    assert open_device("auto").name == "cpu"
    assert capsys.readouterr().err.startswith("Using the CPU (")
    machine.cards = [61, 86, 90]
    chosen = open_device("auto")
    assert (chosen.name, chosen.number, chosen.target.name) == ("cuda:1", 1, "cuda:sm_86")
    assert capsys.readouterr().err == "Using cuda:1 (Card 1).\n"
    assert open_device("cuda:2").target == compile_target("cuda:2") == compile_target("cuda:sm_90")
    assert (open_device("cpu").name, capsys.readouterr().err) == ("cpu", "")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cards": [61]}, "it is sm_61, and CUDA 13 needs sm_75"),
        ({"cards": [86], "driver": 12040}, "its driver runs CUDA 12.4, not 13"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(machine, capsys, change, cause):
    vars(machine).update(change)
    assert open_device("auto").name == "cpu"
    assert cause in capsys.readouterr().err
    with pytest.raises(modelbay.ModelbayError) as caught:
        open_device("cuda")
    assert cause in str(caught.value)
    assert cause in cards.gpu_report()[0]["obstacle"]


MISSING_COMPILER = toolkit.missing_compiler


def test_without_nvcc_auto_says_so_and_takes_the_cpu(machine, monkeypatch, capsys, tiny_llama):
    machine.cards = [103]
    monkeypatch.setattr(toolkit, "missing_compiler", MISSING_COMPILER)
    monkeypatch.setattr(toolkit, "find_nvcc", lambda: None)
    advice = "pip install 'modelbay[cuda]'"
    prepared = prepare(Source.open(tiny_llama), "q8", "auto", 1, check_memory=False)
    assert prepared.device.name == "cpu" and advice in capsys.readouterr().err
    assert advice in cards.gpu_report()[0]["obstacle"]
    assert open_device("cuda").name == "cuda:0"  # For a library that was compiled beforehand.


def test_auto_names_a_card_that_has_no_driver(machine, monkeypatch, capsys):
    (folder := machine.bus / "0").mkdir(parents=True)
    (folder / "class").write_text("0x030000\n")
    (folder / "vendor").write_text("0x10de\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "card is present, but NVIDIA's driver" in open_device("auto").fallback
    assert "libcuda.so.1" in capsys.readouterr().err


def test_on_a_mac_auto_takes_metal_for_a_trial(machine, monkeypatch, capsys):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(ffi, "has_function", lambda name: name == "device_api.metal")
    monkeypatch.setattr(Device, "_ask", lambda _, which: {0: True, 5: "Apple M2"}.get(which))
    chosen = open_device("auto")
    assert (chosen.name, chosen.automatic, chosen.target.triple) == ("metal:0", True, None)
    assert capsys.readouterr().err == "Using metal:0 (Apple M2).\n"


def test_doctor_explains_gpus_without_a_working_driver(machine):
    for slot, (kind, vendor) in enumerate([(3, "0x10de"), (3, "0x1002"), (2, "0x8086")]):
        (folder := machine.bus / str(slot)).mkdir(parents=True)
        (folder / "class").write_text(f"0x0{kind}0000\n")
        (folder / "vendor").write_text(f"{vendor}\n")
    nvidia, amd = json.loads(doctor("--json"))["gpus"]
    assert ("libcuda.so.1" in nvidia["obstacle"], "ROCm" in amd["obstacle"]) == (True, True)
    machine.cards, machine.status = [86], 999
    assert "NVIDIA GPU; it cannot be used: NVIDIA's driver answers CUDA_ERROR_UNKNOWN" in doctor()
    machine.status = 0
    assert cards.gpu_report()[0] | {"name": ""} == {
        "name": "",
        "device": "cuda:0",
        "architecture": "sm_86",
        "memory_bytes": 24 * 10**9,
        "obstacle": None,
    }


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cuda:1", r"There is no cuda:1\. This machine has cuda:0 \(Card 0\)"),
        ("cuda:sm_86", "a target for `modelbay compile`"),
        ("iphone", "a target for `modelbay compile`"),
        ("vulkan", r"^This TVM has no Vulkan[^\n]*$"),
        ("rocm:0", r"^This TVM has no ROCm[^\n]*$"),
        ("cuda:-1", "not supported"),
        ("tpu", "not supported"),
    ],
)
def test_devices_that_are_not_here(machine, name, cause):
    machine.cards = [86]
    with pytest.raises(modelbay.ModelbayError, match=cause):
        open_device(name)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cuda"], "Name one, as in --device cuda:sm_86"),
        (["cuda:sm_61"], "'sm_61' is not an architecture"),
        (["cuda:sm_80,"], "'' is not an architecture"),
        (["metal", "wasm32-unknown-unknown-wasm"], "Use --device webgpu"),
        (["opencl", "sparc-sun"], "host 'sparc-sun' is not supported"),
        (["android", "auto", "1st"], "cannot begin a symbol"),
    ],
)
def test_targets_that_make_no_sense(machine, arguments, cause):
    with pytest.raises(modelbay.ModelbayError, match=cause):
        compile_target(*arguments)


def test_a_cubin_runs_on_the_later_cards_of_its_generation():
    built = describe(compile_target("cuda:sm_90,sm_86"))
    fits = {n: cannot_run(built, compile_target(f"cuda:sm_{n}")) is None for n in (80, 89, 90, 120)}
    assert fits == {80: False, 89: True, 90: True, 120: False}
    assert "the device is the CPU" in cannot_run(built, compile_target("cpu"))


@pytest.mark.parametrize("device", ["cuda:sm_86", "cuda:sm_86,sm_90", "metal"])
def test_fp8_is_refused_before_anything_is_compiled(tiny_llama, tmp_path, monkeypatch, device):
    monkeypatch.setattr("modelbay.pipeline.library.compile._run_job", None)
    flags = ["-q", "e4m3_e4m3_f16", "--device", device, "-o", str(tmp_path / "model.tar")]
    done = CliRunner().invoke(main, ["compile", str(tiny_llama), *flags])
    assert (done.exit_code, done.stderr.count("\n")) == (1, 2)
    assert all(word in done.stderr for word in (device[5:10] or device, "sm_89", "q8"))
    assert not list(tmp_path.iterdir())


def test_the_pool_is_emptied_for_ever_new_sizes_but_not_for_a_steady_load(monkeypatch):
    emptied = []
    monkeypatch.setattr(ffi, "function", lambda name: lambda: emptied.append(name))
    memory = GpuMemory(Device("cuda:0", compile_target("cuda:sm_86")))
    for rows in [512, 1, 2, 40] * 20:
        memory.expect("step", rows)
    assert emptied == []
    for rows in (511, 510):
        memory.expect("step", rows)
    assert emptied == ["vm.builtin.memory_manager.clear"]


def test_a_layers_cache_stays_within_32_bit_indices():
    device = Device("cuda:0", compile_target("cuda:sm_86"))
    state, groups = PagedState((8, 2, 4096), "uint32", None), [CacheGroup(None, 10)]
    manifest = types.SimpleNamespace(states=[state], cache_groups=groups)
    assert device.largest_cache(manifest) == 32767 * 10
    with pytest.raises(modelbay.ModelbayError, match="smaller max_total_seq_length"):
        GpuMemory(device).state([32768, *state.shape], "uint32")
