"""Which GEMM runs at which row count. A static graph has one route, and a dynamic graph picks one at each launch."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TypeVar

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import CONFIGS, GemmConfig, GemmSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.gemm_launcher import gemm_kernel

Made = TypeVar("Made")
_NUMBERS = 5  # for each route, as an op's argument


@dataclass(frozen=True)
class Route:
    first_row_count: int  # it holds until the next route's
    config: GemmConfig | None  # `None` is cuBLAS
    partials: int = 0  # sums of squares a row, which the GEMM before leaves on this route

    def spec(self, base: GemmSpec) -> GemmSpec:
        return replace(base, partials=self.partials)


Routes = tuple[Route, ...]


def only(config: GemmConfig) -> Routes:
    return (Route(0, config),)


ANY_ROUTES = only(CONFIGS[0])  # for questions that do not depend on them


def to_numbers(routes: Routes) -> tuple[int, ...]:
    rows = ((each.first_row_count, each.partials, *astuple(each.config or GemmConfig(0, 0, 0))) for each in routes)
    return tuple(number for row in rows for number in row)


def from_numbers(numbers: Sequence[int]) -> Routes:
    rows = (numbers[start : start + _NUMBERS] for start in range(0, len(numbers), _NUMBERS))
    return tuple(Route(first, GemmConfig(*tiling) if any(tiling) else None, count) for first, count, *tiling in rows)


def may_fall_back(routes: Routes) -> bool:
    return any(route.config is None for route in routes)


def gemm_kernels(spec: GemmSpec, routes: Routes, chip: Chip) -> Iterator[Kernel]:
    return (gemm_kernel(route.spec(spec), route.config, chip) for route in routes if route.config)


def router(
    spec: GemmSpec, routes: Routes, make: Callable[[GemmSpec, GemmConfig], Made]
) -> Callable[[int], Made | None]:
    """For a row count, what `make` gave for its route, or `None` where that is cuBLAS."""
    starts = [route.first_row_count for route in routes[1:]]
    made = [make(route.spec(spec), route.config) if route.config else None for route in routes]
    return lambda rows: made[bisect.bisect(starts, rows)]
