"""The commands and their flags.

The script runs this file alone for `--help` and `--version`, so it imports nothing of the package, which loads PyTorch.
"""

import argparse
import contextlib
import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

CHIP_NAMES = "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"
USUAL_TOKENS = 2048


class UsageError(Exception):
    """A wrong argument."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a new flag would break an abbreviation
        self.add_argument("--version", action="version", version=f"fused-norm {_version()}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _Parser(prog="fused-norm", description="A torch.compile backend that fuses norms into CuTe DSL kernels.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    explain = command("explain", "show which norms would fuse and why the others would not; needs no GPU")
    bench = command("bench", "compare time and peak memory with stock Inductor on this machine's GPU")
    tune = command(
        "tune", "time our kernels' configs beside stock Inductor on this machine's GPU, and keep the winners"
    )
    precompile = command("precompile", "build a model's kernels into the cache, in parallel; needs no GPU")
    command("doctor", "check what the kernels need, and say how to mend what is missing")

    for each in explain, bench, tune, precompile:
        _add_workload(each)
    for each in explain, precompile:
        each.add_argument("--chip", choices=CHIP_NAMES, help="(default: this machine's if it is listed, else sm_90)")
    explain.add_argument("--json", type=_path, metavar="FILE", help="also write the report as JSON")
    explain.add_argument("--html", type=_path, metavar="FILE", help="also write a page that draws each kind of site")
    precompile.add_argument(
        "--dynamic", action="store_true", help="also the kernels for a batch or length that changes"
    )
    precompile.add_argument("--jobs", type=_positive, metavar="N", help="processes (default: one a core; at most 9)")
    arguments = parser.parse_args(argv)
    if "model" in arguments and (conflict := _conflict(arguments)):
        commands.choices[arguments.command].error(conflict)
    return arguments


def _add_workload(parser: argparse.ArgumentParser) -> None:
    """What `Workload.from_arguments` reads."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with a config.json; no weights are read")
    add("--batch", type=_positive, default=4, metavar="N", help="sequences, images or clips (default: 4)")
    add("--tokens", type=_positive, metavar="N", help=f"in each (default: {USUAL_TOKENS}, if the model takes as many)")
    add("--size", type=_positive, metavar="N", help="the side of an image or a latent (default: the config's)")
    add("--cache", type=_positive, metavar="N", help="a decode step, with N tokens in the KV cache")
    add("--layers", type=_positive, metavar="N", help="only the first N layers of each stack")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="(default: bfloat16)")
    add("--training", action="store_true", help="a forward and a backward pass, in place of inference")
    add("--autocast", action="store_true", help="weights in float32, and autocast to --dtype")
    add("--lora", type=_positive, metavar="RANK", help="freeze the model, and put an adapter on each linear layer")
    add("--unquantized", action="store_true", help="the same architecture, without the config's quantization")


def _conflict(arguments: argparse.Namespace) -> str | None:
    if arguments.cache and (arguments.training or arguments.autocast):
        return "--cache goes with neither --training nor --autocast"
    if arguments.autocast and arguments.dtype == "float32":
        return "--autocast needs a --dtype of bfloat16 or float16"
    return None


def _version() -> str:
    return next((each.version for each in importlib.metadata.distributions(name="fused-norm")), "(not installed)")


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to 2**31 - 1, not {text!r}")
    return int(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the tilde in `--json=~/report.json`


if __name__ == "__main__":
    with contextlib.suppress(UsageError):  # `main` meets it again, and can print it safely
        parse()
