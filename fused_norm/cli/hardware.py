"""The chip that a command works for, and why there may be no GPU."""

import argparse
import ctypes

import torch

from fused_norm.cli.errors import CommandError
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.target import chip_name, find_target


def chosen_chip(arguments: argparse.Namespace) -> str:
    if arguments.chip:
        return arguments.chip
    own = chip_name(torch.device("cuda")) if torch.cuda.is_available() and not torch.version.hip else ""
    return own if own in CHIPS else "sm_90"


def require_gpu() -> str:
    """The name of the current GPU, if our kernels run on it."""
    if not torch.cuda.is_available():
        raise CommandError(f"this command needs an NVIDIA GPU, but {missing_gpu(driver_cuda())}")
    if isinstance(problem := find_target(torch.device("cuda", torch.cuda.current_device()), None), str):
        raise CommandError(problem)
    return torch.cuda.get_device_name()


def missing_gpu(driver: str | None) -> str | None:
    built_for = torch.version.cuda
    if torch.version.hip:
        return "this PyTorch is built for ROCm: the kernels need an NVIDIA GPU"
    if torch.cuda.is_available():
        return None
    if driver is None:
        return "there is no NVIDIA driver: install one, or start the container with its GPUs"
    if built_for is None:
        return "this PyTorch is built without CUDA: install a CUDA build"
    if int(built_for.split(".")[0]) > int(driver.split(".")[0]):  # within a major version, any driver will do
        versions = f"PyTorch needs CUDA {built_for}, and the driver is for {driver}"
        return f"the NVIDIA driver is too old ({versions}): update it, or install a PyTorch for an older CUDA"
    return "PyTorch sees none: check CUDA_VISIBLE_DEVICES and nvidia-smi"


def driver_cuda() -> str | None:
    """The newest version of CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None
