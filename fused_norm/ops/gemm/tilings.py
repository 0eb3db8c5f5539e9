"""Which GEMM runs at which row count. A static graph has one choice, and a dynamic graph makes it at each launch."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from fused_norm.kernels.gemm.candidates import CONFIGS
from fused_norm.kernels.gemm.config import GemmConfig

_NUMBERS = 6  # for each tiling, as an op's argument


@dataclass(frozen=True)
class Tiling:
    first_row_count: int  # it holds until the next one's
    config: GemmConfig | None  # `None` is cuBLAS
    partials: int = 0  # sums of squares a row, which the GEMM before leaves at these row counts


Tilings = tuple[Tiling, ...]


def only(config: GemmConfig) -> Tilings:
    return (Tiling(0, config),)


ANY_TILINGS = only(CONFIGS[0])  # for questions that do not depend on them


def to_numbers(tilings: Tilings) -> tuple[int, ...]:
    rows = ((each.first_row_count, each.partials, *astuple(each.config or GemmConfig(0, 0, 0))) for each in tilings)
    return tuple(int(number) for row in rows for number in row)


def from_numbers(numbers: Sequence[int]) -> Tilings:
    rows = (numbers[start : start + _NUMBERS] for start in range(0, len(numbers), _NUMBERS))
    return tuple(
        Tiling(first, GemmConfig(tile_n, cluster, tile_m, bool(is_stacked)) if tile_n else None, count)
        for first, count, tile_n, cluster, tile_m, is_stacked in rows
    )
