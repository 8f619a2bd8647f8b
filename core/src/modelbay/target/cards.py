"""Lists this machine's NVIDIA cards through the driver, and explains why one cannot be used."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import attrs

from modelbay.errors import ModelbayError
from modelbay.imports import has_compiler
from modelbay.system import native
from modelbay.target import toolkit
from modelbay.target.gpu import ARCHITECTURES, Gpu, cuda

_MAJOR, _MINOR = 75, 76  # CUdevice_attribute: the compute capability.
_NO_DEVICE = 100
_CUDA_13 = 13000
_PCI = Path("/sys/bus/pci/devices")
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}


@attrs.frozen(kw_only=True)
class Card:
    index: int
    name: str
    architecture: int
    memory: int
    driver: int
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor."""

    @property
    def target(self) -> Gpu:
        return cuda(self.architecture)

    def obstacle(self, *, compiling: bool = True) -> str | None:
        """Why models cannot run on the card, and the remedy; `None` if they can. Without
        `compiling`, no CUDA compiler is required."""
        if self.architecture < ARCHITECTURES[0]:
            return f"it is sm_{self.architecture}, and CUDA 13 needs sm_{ARCHITECTURES[0]} or newer"
        if self.driver < _CUDA_13:
            version = f"{self.driver // 1000}.{self.driver % 1000 // 10}"
            return f"its driver runs CUDA {version}, not 13. Install driver 580 or newer"
        needs_nvcc = compiling and has_compiler()
        return toolkit.missing_runtime() or (toolkit.missing_compiler() if needs_nvcc else None)


@attrs.frozen
class CardList:
    cards: tuple[Card, ...] = ()
    absence: str | None = None
    """If there are no cards, the reason."""


def load_driver() -> ctypes.CDLL:
    return ctypes.CDLL(native.CUDA_DRIVER)


@functools.cache
def survey() -> CardList:
    """Ask the driver for its cards, once per process."""
    try:
        driver = load_driver()
    except OSError:
        return CardList(
            absence=f"NVIDIA's driver ({native.CUDA_DRIVER}) is missing. Install it, or start the "
            "container with --gpus all"
        )
    try:
        status = driver.cuInit(0)
        if status != _NO_DEVICE:
            _check(driver, status)
            if count := _ask(driver, "cuDeviceGetCount"):
                return CardList(tuple(_read_card(driver, index) for index in range(count)))
    except ModelbayError as error:
        return CardList(absence=str(error))
    return CardList(absence="NVIDIA's driver sees no card. Check CUDA_VISIBLE_DEVICES")


def driver_release() -> str:
    """The kernel module's version, since many driver releases run the same version of CUDA."""
    with contextlib.suppress(OSError):
        return Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    return ""


def find_card(index: int) -> Card:
    found = survey()
    if not found.cards:
        raise ModelbayError(f"There is no CUDA device: {found.absence}, or use --device cpu.")
    if index >= len(found.cards):
        present = ", ".join(f"cuda:{card.index} ({card.name})" for card in found.cards)
        raise ModelbayError(f"There is no cuda:{index}. This machine has {present}.")
    return found.cards[index]


def first_usable_card() -> Card | None:
    return next((card for card in survey().cards if card.obstacle() is None), None)


def unusable_without_driver() -> str | None:
    """If an NVIDIA card is on the PCI bus but the driver offers none, the explanation."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # Hidden on purpose.
    if survey().cards or hidden or "NVIDIA" not in _gpu_vendors():
        return None
    return f"An NVIDIA card is present, but {survey().absence}."


def gpu_report() -> list[dict[str, str | int | None]]:
    """Each GPU that is present, with the `obstacle` to its use if there is one."""
    found, vendors = survey(), _gpu_vendors()
    rows: list[dict[str, str | int | None]] = [
        {
            "name": card.name,
            "device": f"cuda:{card.index}",
            "architecture": f"sm_{card.architecture}",
            "memory_bytes": card.memory,
            "obstacle": card.obstacle(),
        }
        for card in found.cards
    ]
    obstacles = {
        "NVIDIA": None if found.cards else found.absence,
        "AMD": "it needs ROCm or Vulkan, which TVM's wheel lacks. With a TVM that has them, use "
        "--device rocm or vulkan",
        "Intel": "it needs Vulkan or OpenCL, which TVM's wheel lacks. With a TVM that has them, "
        "use --device vulkan or opencl",
    }
    unused = (vendor for vendor in dict.fromkeys(vendors) if obstacles[vendor])
    return rows + [{"name": f"{vendor} GPU", "obstacle": obstacles[vendor]} for vendor in unused]


def _gpu_vendors() -> list[str]:
    """The vendor of each display adapter on the PCI bus, whether or not it has a driver."""
    vendors = []
    for device in sorted(_PCI.glob("*")):
        with contextlib.suppress(OSError, KeyError):
            if (device / "class").read_text().startswith("0x03"):
                vendors.append(_VENDORS[(device / "vendor").read_text().strip()])
    return vendors


def _read_card(driver: ctypes.CDLL, index: int) -> Card:
    handle = _ask(driver, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    _check(driver, driver.cuDeviceGetName(name, len(name), handle))
    major, minor = (_ask(driver, "cuDeviceGetAttribute", key, handle) for key in (_MAJOR, _MINOR))
    return Card(
        index=index,
        name=name.value.decode(errors="replace"),
        architecture=10 * major + minor,
        memory=_ask(driver, "cuDeviceTotalMem_v2", handle, kind=ctypes.c_size_t),
        driver=_ask(driver, "cuDriverGetVersion"),
    )


def _ask(
    driver: ctypes.CDLL,
    function: str,
    *arguments: int,
    kind: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int,
) -> int:
    answer = kind()
    _check(driver, getattr(driver, function)(ctypes.pointer(answer), *arguments))
    return answer.value


def error_name(driver: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.pointer(name))
    return name.value.decode() if name.value else f"error {status}"


def _check(driver: ctypes.CDLL, status: int) -> None:
    if status:
        cause = error_name(driver, status)
        raise ModelbayError(f"NVIDIA's driver answers {cause}. See what nvidia-smi says")
