"""`fused-norm bench`."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import fused_norm
from fused_norm.cli import hardware, terminal, timing
from fused_norm.cli.errors import CommandError, failing_as
from fused_norm.cli.workload import Workload
from fused_norm.report import Report

_STOCK, _OURS = "stock Inductor", "fused-norm"
_ROUNDS = 21


@dataclass(frozen=True)
class Comparison:
    report: Report
    microseconds: dict[str, float]
    peak_bytes: dict[str, int]
    difference: float  # between the outputs, relative to stock's

    def __str__(self) -> str:
        rows = [
            f"{name:<14}  {self.microseconds[name] / 1000:>10.3f} ms  {self.peak_bytes[name] >> 20:>8,} MiB"
            for name in (_STOCK, _OURS)
        ]
        speed_up = self.microseconds[_STOCK] / self.microseconds[_OURS]
        verdict = f"speed-up {speed_up:.3f}x; the outputs differ by {self.difference:.1e} of their norm"
        heading = f"{'time a step':>29}  {'peak memory':>12}"
        return "\n".join([self.report.render(terminal.width()), "", heading, *rows, verdict])


def run(arguments: argparse.Namespace) -> None:
    gpu, workload = hardware.require_gpu(), Workload.from_arguments(arguments)
    workload.announce(gpu)
    print(compare(workload, "cuda"))


def compare(workload: Workload, device: str) -> Comparison:
    try:
        with failing_as(f"cannot benchmark {workload.name}"):
            return _compare(workload, device)
    except CommandError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise CommandError(
                "the GPU is out of memory: lower --batch or --tokens, or take a smaller model"
            ) from error
        raise


def _compare(workload: Workload, device: str) -> Comparison:
    model, inputs = workload.build(device)
    steps: timing.Contenders = {
        name: partial(workload.step, model, _compiled(model, is_ours=name == _OURS), inputs) for name in (_STOCK, _OURS)
    }
    with fused_norm.record() as report:
        difference = _difference(*(_first_output(name, step) for name, step in steps.items()))
    peaks = {name: timing.peak_bytes(step) for name, step in steps.items()}
    # Short steps are repeated within a graph, or its launch would count.
    tokens = workload.inputs.tokens
    calls = 20 if tokens and workload.sizes.batch * tokens <= 64 and not workload.training else 1
    return Comparison(report, timing.microseconds(steps, [()], calls, _ROUNDS), peaks, difference)


def _compiled(model: torch.nn.Module, is_ours: bool) -> Callable[..., Any]:
    return torch.compile(model, dynamic=False, options={"fused_norm": is_ours})


def _first_output(name: str, step: Callable[[], list[Any]]) -> torch.Tensor:
    if sys.stderr.isatty():
        print(f"compiling with {name}", file=sys.stderr)
    torch.manual_seed(0)  # for dropout
    return step()[0]


def _difference(stock: torch.Tensor, ours: torch.Tensor) -> float:
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    return (norm(ours - stock) / norm(stock)).item()
