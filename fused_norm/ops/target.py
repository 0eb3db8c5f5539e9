"""Which chip's kernels a device runs."""

import functools
import re
from dataclasses import dataclass

import torch

from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS, Chip


@dataclass(frozen=True)
class Target:
    chip: Chip
    device: torch.device

    @property
    def emulated(self) -> bool:
        return self.device.type == "cpu"

    @property
    def gpu(self) -> str:
        name = f"emulated {self.chip.name}" if self.emulated else torch.cuda.get_device_name(self.device)
        return f"{name}, {self.multiprocessors} SMs"

    @property
    def chip_to_run(self) -> str | None:
        """As launchers take it."""
        return None if self.emulated else self.chip.name

    @property
    def multiprocessors(self) -> int:
        return self.chip.multiprocessors if self.emulated else multiprocessors(self.device.index)


def find_target(device: torch.device, emulate: str | None) -> Target | str:
    """The target, or why `device` has none."""
    if device.type == "cpu" and emulate is not None:
        name = emulate
    elif device.type != "cuda":
        hint = ', or set fused_norm.config.emulate = "sm_90" to try the rules' if device.type == "cpu" else ""
        return f"the tensors are on {device.type.upper()}: move them to an NVIDIA GPU{hint}"
    elif torch.version.hip:
        return "the GPU runs ROCm, and the kernels need an NVIDIA GPU"
    else:
        name = chip_name(device)
    if name not in CHIPS:
        return f"there are no kernels for {name}, only for {', '.join(CHIPS)}"
    if device.type == "cuda" and (problem := dsl_problem()):
        return problem
    return Target(CHIPS[name], device)


@functools.cache
def multiprocessors(device_index: int) -> int:
    return torch.cuda.get_device_properties(device_index).multi_processor_count


def chip_name(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def check_chip_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"sm_\d+", name)):
        raise ValueError(f'fused_norm.config.emulate must be None or a chip such as "sm_90", not {name!r}')


@functools.cache
def dsl_problem() -> str | None:
    try:
        cache.toolchain()
    except Exception as error:  # a broken install can raise anything
        return f"the CuTe DSL does not import ({summarize(error)}): reinstall nvidia-cutlass-dsl and apache-tvm-ffi"
    return None


def summarize(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:120]}"
