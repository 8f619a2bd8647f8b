"""What libraries are compiled for, and what this machine has. Nothing here imports TVM."""

from modelbay.system.resources import usable_cores
from modelbay.target.capabilities import cannot_run, check_capabilities, check_compiler, describe
from modelbay.target.cards import gpu_report
from modelbay.target.choice import Target, compile_target
from modelbay.target.cpu import ISAS, Isa, available_isas, choose_isa
from modelbay.target.gpu import GPUS, Gpu
from modelbay.target.host import machine
from modelbay.target.sizes import FLOAT16_MAX, LARGEST_TENSOR, PAGE, ROW_BLOCK, SLICES, STRETCH

__all__ = [
    "FLOAT16_MAX",
    "GPUS",
    "ISAS",
    "LARGEST_TENSOR",
    "PAGE",
    "ROW_BLOCK",
    "SLICES",
    "STRETCH",
    "Gpu",
    "Isa",
    "Target",
    "available_isas",
    "cannot_run",
    "check_capabilities",
    "check_compiler",
    "choose_isa",
    "compile_target",
    "describe",
    "gpu_report",
    "machine",
    "usable_cores",
]
