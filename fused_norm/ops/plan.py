"""A plan is data: routes by row count, each a list of launches with bound arguments. Here it becomes a launcher."""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher, rendered

_ROUTE = """
def launch(inputs, outputs, rows, period, scalars):
    [{inputs}], [{outputs}], [{scalars}] = inputs, outputs, scalars
    {lines}
"""


class Work(Protocol):
    """What one launch does."""

    def kernels(self, chip: Chip) -> Iterable[Kernel]: ...

    def launcher(self, chip: Chip | None) -> Launcher:
        """With `None`, the reference."""


@dataclass(frozen=True)
class Read:
    """One of the plan's inputs, which comes with its strides, or a buffer that an earlier launch wrote."""

    buffer: str
    stride: int | None = None  # of such a buffer's rows
    start: int = 0  # the first column


@dataclass(frozen=True)
class Launch:
    work: Work
    inputs: tuple[Read, ...]
    outputs: tuple[str, ...]
    scalars: tuple[str | float, ...] = ()


@dataclass(frozen=True)
class Route:
    launches: tuple[Launch, ...]
    scratch: tuple[tuple[str, int, torch.dtype], ...] = ()  # further buffers, with their widths


@dataclass(frozen=True)
class Plan:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scalars: tuple[str, ...]
    routes: tuple[Route, ...]
    schedule: tuple[tuple[int, int], ...]  # a row count, and the route that holds from there until the next

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        return (kernel for route in self.routes for launch in route.launches for kernel in launch.work.kernels(chip))

    def route_at(self, rows: int) -> Route:
        return self.routes[max(entry for entry in self.schedule if entry[0] <= rows)[1]]


def plan_launcher(plan: Plan, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, plan.kernels)
    routes = [_route_launcher(plan, route, chip) for route in plan.routes]
    starts, taken = [rows for rows, _ in plan.schedule[1:]], [routes[number] for _, number in plan.schedule]

    def launch(inputs: object, outputs: object, rows: int, period: int, scalars: object) -> None:
        if rows:
            taken[bisect.bisect(starts, rows)](inputs, outputs, rows, period, scalars)

    return launch


def _route_launcher(plan: Plan, route: Route, chip: Chip | None) -> Launcher:
    def read(each: Read) -> str:
        if each.buffer in plan.inputs:
            return f"({each.buffer}[0][..., {each.start}:], *{each.buffer}[1:])" if each.start else each.buffer
        return f"({each.buffer}{f'[..., {each.start}:]' * bool(each.start)}, {each.stride or ''})"

    lines = [f"{name} = inputs[0][0].new_empty((rows, {width}), dtype={dtype})" for name, width, dtype in route.scratch]
    for number, launch in enumerate(route.launches):
        inputs, outputs, scalars = map(_listed, (map(read, launch.inputs), launch.outputs, launch.scalars))
        lines.append(f"launch{number}([{inputs}], [{outputs}], rows, period, [{scalars}])")
    names = {field: _listed(getattr(plan, field)) for field in ("inputs", "outputs", "scalars")}
    launchers = {f"launch{number}": launch.work.launcher(chip) for number, launch in enumerate(route.launches)}
    return rendered(_ROUTE.format(lines="\n    ".join(lines), **names), torch=torch, **launchers)


def _listed(things: Iterable[object]) -> str:
    return ", ".join(map(str, things))
