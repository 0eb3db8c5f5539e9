"""`fused-norm tune`."""

import argparse
import contextlib
from collections.abc import Callable, Iterator

import torch

import fused_norm
from fused_norm.cli import hardware, terminal
from fused_norm.cli.errors import CommandError, cache_problem, failing_as
from fused_norm.cli.workload import Workload
from fused_norm.ops.target import find_target
from fused_norm.progress import progress
from fused_norm.report import Report
from fused_norm.tuning import table, tuned_costs


def run(arguments: argparse.Namespace) -> None:
    gpu, workload = hardware.require_gpu(), Workload.from_arguments(arguments)
    workload.announce(gpu)
    print(tune(workload, "cuda").render(terminal.width()), end="\n\n")
    terminal.show(f"The timings are in {table.folder()}")


def tune(workload: Workload, device: str) -> Report:
    if problem := cache_problem() or _table_problem(device):
        raise CommandError(problem)
    with failing_as(f"cannot tune {workload.name}"):
        model, inputs = workload.build(device)
        with _a_bar_for_each_site() as show, tuned_costs.measuring(show), fused_norm.record() as report:
            workload.step(model, torch.compile(model, dynamic=False, options={"fused_norm": True}), inputs)
    return report


def _table_problem(device: str) -> str | None:
    target = find_target(torch.empty(0, device=device).device, fused_norm.config.emulate)
    if isinstance(target, str):
        return target
    timings = table.Table(target.gpu)
    return None if timings.is_readable else f"new timings cannot be added to {timings.path}: remove it"


@contextlib.contextmanager
def _a_bar_for_each_site() -> Iterator[Callable[[str, int, int], None]]:
    bars: list[Callable[[str], None]] = []

    def show(site: str, done: int, total: int) -> None:
        if done == 0:
            stack.close()
            bars.append(stack.enter_context(progress(total)))
        else:
            bars[-1](f"site {len(bars)}: {site[:50]}")

    with contextlib.ExitStack() as stack:
        yield show
