"""The chip that a command works for."""

import argparse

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
        raise CommandError("this command needs an NVIDIA GPU, and PyTorch finds none: run `fused-norm doctor`")
    if isinstance(problem := find_target(torch.device("cuda", torch.cuda.current_device()), None), str):
        raise CommandError(problem)
    return torch.cuda.get_device_name()
