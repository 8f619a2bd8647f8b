"""Opens the device that a model runs on: the CPU or a GPU."""

import functools
import math
import platform
import re
import sys
from collections.abc import Callable
from typing import Any

import attrs

from modelbay.errors import ModelbayError, RequestError
from modelbay.manifest import Manifest
from modelbay.manifest.states import PagedState
from modelbay.progress import notice
from modelbay.runtime import ffi
from modelbay.system import resources
from modelbay.target import GPUS, LARGEST_TENSOR, Gpu, Target, cards, choose_isa
from modelbay.target.choice import card_number
from modelbay.target.gpu import not_in_tvm
from modelbay.target.host import machine, system

_EXISTS, _NAME, _DRIVER, _TOTAL_MEMORY, _FREE_MEMORY = 0, 5, 12, 14, 15  # TVM's DeviceAttrKind.
_OTHER_GPUS = ("metal", "opencl", "rocm", "vulkan")
_WORKING_MEMORY = 1 << 30


@attrs.frozen
class Device:
    name: str
    target: Target
    number: int = 0
    make: str = ""
    """A GPU's product name."""
    driver: str = ""
    """A GPU's driver version, in enough detail to tell releases apart."""
    automatic: bool = False
    """Whether `auto` chose the device, so that the CPU may replace it."""
    fallback: str = ""
    """If this is the CPU in place of an unusable GPU, the notice for the user."""

    @property
    def is_gpu(self) -> bool:
        return isinstance(self.target, Gpu)

    @property
    def has_graphs(self) -> bool:
        """Whether steps can be replayed as CUDA graphs."""
        return isinstance(self.target, Gpu) and self.target.kind == "cuda"

    @property
    def handle(self) -> ffi.DLDevice:
        return ffi.handle(self.target.kind if isinstance(self.target, Gpu) else "cpu", self.number)

    def select(self) -> None:
        """Make this the calling thread's current device."""
        ffi.function("__tvm_set_device")(self.handle.dlpack_device_type(), self.number)

    def free_memory(self) -> int:
        """The bytes for weights and KV pages. A GPU cannot swap, so some are kept for the steps."""
        if not self.is_gpu:
            return resources.free_memory()
        try:
            self.select()
            ffi.function("vm.builtin.memory_manager.clear")()
            free = self._ask(_FREE_MEMORY)
            free = self._ask(_TOTAL_MEMORY) if free is None else free
        except RuntimeError as error:
            raise ModelbayError(
                f"{self.name} does not answer ({ffi.cause_of(error)}). Close other programs that "
                "use it, or use --device cpu."
            ) from error
        # It shares the CPU's memory, but reports only its own limit.
        if self.name.startswith("metal"):
            free = min(free, resources.free_memory())
        return free - min(_WORKING_MEMORY, free // 8)

    def memory_limit_hint(self) -> str:
        """A note on the process's memory limit, if that is why `free_memory` is low."""
        return "" if self.is_gpu else resources.memory_limit_hint()

    def largest_cache(self, manifest: Manifest) -> int:
        """The most bytes of state that 32-bit indices can address, however it is split up."""
        if not self.is_gpu:
            return sys.maxsize
        units = {group.window: group.page_bytes for group in manifest.cache_groups}
        return min(
            (
                LARGEST_TENSOR
                // math.prod(state.shape)
                * (units[state.window] if isinstance(state, PagedState) else manifest.slot_bytes)
                for state in manifest.states
            ),
            default=sys.maxsize,
        )

    def _ask(self, attribute: int) -> Any:
        kind = self.handle.dlpack_device_type()
        return ffi.function("runtime.GetDeviceAttr")(kind, self.number, attribute)


def open_device(name: str) -> Device:
    """The device that `--device` names."""
    if name == "auto":
        return _choose()
    if name == "cpu":
        return Device("cpu", choose_isa())
    if (number := card_number(name)) is not None:
        return _open_card(cards.find_card(number))
    if named := re.fullmatch(rf"({'|'.join(_OTHER_GPUS)})(?::([0-9]{{1,4}}))?", name):
        return _open_other(named[1], int(named[2] or 0))
    if name in GPUS or name.startswith("cuda:sm_"):
        raise RequestError(
            f"{name} is a target for `modelbay compile`, and no device of this machine. "
            "Use auto, cpu or cuda."
        )
    raise RequestError(f"The device {name!r} is not supported. Use auto, cpu, cuda or cuda:N.")


def _choose() -> Device:
    obstacles = []
    for open_gpu in _gpus():
        try:
            device = open_gpu()
        except ModelbayError as error:
            obstacles.append(f" {error}")
        else:
            notice(f"Using {device.name} ({device.make}).")
            return attrs.evolve(device, automatic=True)
    device = Device("cpu", choose_isa())
    absence = cards.unusable_without_driver()
    reason = obstacles[0] if obstacles else f" {absence}" if absence else ""
    notice(said := f"Using the CPU ({device.target.name}).{reason}")
    return attrs.evolve(device, fallback=said if reason else "")


def _gpus() -> list[Callable[[], Device]]:
    """A function to open each GPU that `auto` tries. A Mac's GPU, like an NVIDIA card, is later
    checked against the CPU."""
    if (system(), machine()) == ("darwin", "aarch64"):
        return [functools.partial(_open_other, "metal", 0)]
    return [functools.partial(_open_card, card) for card in cards.survey().cards]


def _open_card(card: cards.Card) -> Device:
    name = f"cuda:{card.index}"
    if obstacle := card.obstacle(compiling=False):
        raise ModelbayError(f"{name} ({card.name}) cannot be used: {obstacle}")
    ffi.load_backend("cuda")
    driver = f"CUDA {card.driver}, {cards.driver_release()}"
    return Device(name, card.target, card.index, card.name, driver)


def _open_other(kind: str, number: int) -> Device:
    ffi.load_backend(kind)
    if not ffi.has_function(f"device_api.{kind}"):
        raise ModelbayError(not_in_tvm(kind))
    here = attrs.evolve(GPUS[kind], triple=None, system_lib_prefix=None)
    device = Device(f"{kind}:{number}", here, number)
    if not device._ask(_EXISTS):
        raise ModelbayError(f"There is no {device.name}. Check its driver, or use --device cpu.")
    return attrs.evolve(
        device,
        make=device._ask(_NAME) or kind,
        driver=f"{device._ask(_DRIVER)}, {platform.release()}",
    )
