"""What several commands share: their flags, and the chip that they work for."""

import argparse

import torch

from fused_norm.cli.errors import CommandError
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.target import chip_name, find_target

USUAL_TOKENS = 2048


def add_workload(parser: argparse.ArgumentParser) -> None:
    """What `Workload.from_arguments` reads."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with a config.json; no weights are read")
    add("--batch", type=positive, default=4, metavar="N", help="sequences in a batch (default: 4)")
    add("--tokens", type=positive, metavar="N", help=f"in each (default: {USUAL_TOKENS}, if the model takes as many)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="(default: bfloat16)")
    add("--training", action="store_true", help="a forward and a backward pass, in place of inference")
    add("--unquantized", action="store_true", help="the same architecture, without the config's quantization")


def add_chip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chip", choices=list(CHIPS), help="(default: this machine's if it is listed, else sm_90)")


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


def positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to 2**31 - 1, not {text!r}")
    return int(text)
