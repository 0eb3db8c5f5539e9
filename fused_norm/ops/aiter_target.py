"""On ROCm, AMD's library AITER stands in for the row kernel. `find_target` declines there, and so does all else."""

import functools
import importlib
import importlib.metadata
import logging
from dataclasses import dataclass
from typing import Any

import torch

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.ops.target import Target, chip_name, summarize

log = logging.getLogger(__name__)

# Nothing is built for it, so it has no limits to state.
AITER = Chip("aiter", "", shared_memory=0, max_cluster=1, multiprocessors=0, bytes_in_flight=0)


@dataclass(frozen=True)
class AiterTarget(Target):
    @property
    def emulated(self) -> bool:
        return False

    @property
    def gpu(self) -> str:
        """It names the table, so another release of AITER is checked anew."""
        return f"{torch.cuda.get_device_name(self.device)}, AITER {installed_release() or 'unversioned'}"


def find(device: torch.device) -> AiterTarget | None:
    return AiterTarget(AITER, device) if is_rocm(device) and library() else None


def is_rocm(device: torch.device) -> bool:
    return bool(torch.version.hip) and device.type == "cuda"


def chip_to_launch_on(device: torch.device) -> str | None:
    """As launchers take it."""
    return AITER.name if is_rocm(device) else chip_name(device) if device.type == "cuda" else None


def cache_key() -> tuple[str | None] | None:
    """For a graph on a GPU."""
    return (installed_release(),) if torch.version.hip and library() else None


def installed_release() -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name="amd-aiter")), None)


@functools.cache
def library() -> Any:
    """`None` without it. Its import is slow and may build code, so only a call on a ROCm device asks."""
    try:
        with compat.outside_of_compilation():
            module = importlib.import_module("aiter")
    except Exception as error:  # a broken install can raise anything
        if not (isinstance(error, ModuleNotFoundError) and error.name == "aiter"):
            log.warning("AITER is not used, because it does not import (%s)", summarize(error))
        return None
    # Its Triton-only mode lacks them, and so does an unrelated package of that name.
    return module if hasattr(module, "rms_norm") and hasattr(module, "rmsnorm2d_fwd_with_add") else None
