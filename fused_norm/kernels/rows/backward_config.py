"""What a norm's backward kernel computes (`BackwardSpec`) and how it is launched (`BackwardConfig`)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowConfig
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div, round_up

MOST_SUMMANDS = 3  # of dy: q, k and v
MOST_COPIES = 2  # of dx, each in another dtype

_THREADS = 512  # one such block on each SM beats several smaller ones
_BLOCK_ELEMENTS = 8192
_MOST_ELEMENTS = 32  # of a row that a thread holds; each takes four or five registers
_MOST_STAGES = 6


@dataclass(frozen=True)
class BackwardSpec:
    """An operand whose dtype is `None` is absent."""

    width: int
    x: torch.dtype
    dys: tuple[torch.dtype, ...]
    dxs: tuple[torch.dtype, ...]
    dresidual: torch.dtype | None = None
    weight: torch.dtype | None = None
    dweight: torch.dtype | None = None
    dbias: torch.dtype | None = None
    centered: bool = False

    @property
    def staged(self) -> tuple[torch.dtype, ...]:
        """The dtypes of the rows that are read."""
        return self.x, *self.dys, *([self.dresidual] if self.dresidual else [])

    @property
    def column_sums(self) -> tuple[torch.dtype, ...]:
        return tuple(dtype for dtype in (self.dweight, self.dbias) if dtype)


@dataclass(frozen=True)
class BackwardConfig:
    row: RowConfig
    stages: int  # rows of each thread that are in shared memory or on their way
    uses_tma: bool = False  # one thread asks for a whole row, in place of each thread for its own vectors

    def to_numbers(self) -> tuple[int, ...]:
        return self.stages, *self.row.to_numbers(), *[1] * self.uses_tma

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Self:
        end = 1 + len(fields(RowConfig))
        return cls(RowConfig.from_numbers(numbers[1:end]), numbers[0], any(numbers[end:]))

    def shared_bytes(self, spec: BackwardSpec) -> int:
        row = self.row
        held = row.threads * row.steps(spec.width) * row.vector
        stage = _stage_bytes(spec, row) + row.threads * 4 * (1 + spec.centered)
        column_sums = 4 * held if spec.column_sums and row.rows_per_block > 1 else 0
        reductions = 2 * (1 + spec.centered) * (4 * row.rows_per_block * row.partials_per_row + 8)
        barriers = 8 * self.stages * self.uses_tma
        return self.stages * stage + column_sums + round_up(reductions + barriers, 256)

    def workers(self, multiprocessors: int) -> int:
        """The clusters, or blocks, that run at once. Large clusters leave a few SMs of each GPC unused."""
        usable = multiprocessors if self.row.cluster <= 2 else multiprocessors * 7 // 8
        return max(usable // self.row.cluster, 1)


def choose_backward_config(spec: BackwardSpec, chip: Chip) -> BackwardConfig:
    """The smallest cluster that holds the row."""
    widest = max(dtype.itemsize for dtype in (*spec.staged, *spec.dxs))
    vector = math.gcd(spec.width, ACCESS_BYTES // widest)
    for cluster in (1 << level for level in range(chip.max_cluster.bit_length())):
        share = ceil_div(spec.width, cluster)
        threads = min(ceil_div(share, 8 if share <= 8 * _THREADS else 16), _THREADS)
        threads = 1 << (threads - 1).bit_length() if threads < WARP else round_up(threads, WARP)
        row = RowConfig(vector, threads, _THREADS // threads, cluster)
        config = BackwardConfig(row, min(1 + ceil_div(chip.bytes_in_flight, _stage_bytes(spec, row)), _MOST_STAGES))
        while config.stages > 2 and config.shared_bytes(spec) > chip.shared_memory:
            config = replace(config, stages=config.stages - 1)
        if row.rows_per_block > 1 and config.shared_bytes(spec) > chip.shared_memory:
            config = replace(config, row=replace(row, rows_per_block=row.rows_per_block // 2))
        if share <= _BLOCK_ELEMENTS and config.shared_bytes(spec) <= chip.shared_memory:
            break
    return config


def _stage_bytes(spec: BackwardSpec, row: RowConfig) -> int:
    return row.threads * row.steps(spec.width) * row.vector * sum(dtype.itemsize for dtype in spec.staged)


def exceeded_backward_limit(spec: BackwardSpec, chip: Chip, config: BackwardConfig | None = None) -> str | None:
    """Why `chip` cannot run this kernel, if it cannot."""
    config = config or choose_backward_config(spec, chip)
    if config.row.vector * min(dtype.itemsize for dtype in spec.staged) < 4:
        return f"its width {spec.width} is odd, and rows are staged four bytes at a time"
    if config.uses_tma and not (chip.has_tma and _is_in_whole_segments(spec, config.row)):
        return f"{chip.name} cannot stage rows of {spec.width} by TMA"
    if (needed := config.shared_bytes(spec)) > chip.shared_memory:
        return (
            f"two rows of {spec.width} need {needed // 1024} KiB of shared memory in each of {config.row.cluster} "
            f"blocks, and {chip.name} has {chip.shared_memory // 1024} KiB"
        )
    if config.row.steps(spec.width) * config.row.vector > _MOST_ELEMENTS:
        return f"a row of {spec.width} does not fit the registers of {config.row.cluster} blocks"
    return None


def _is_in_whole_segments(spec: BackwardSpec, row: RowConfig) -> bool:
    """A segment is what a row's threads in one block take at one step."""
    segment = row.vector * row.threads_per_row
    is_aligned = all(segment * dtype.itemsize % ACCESS_BYTES == 0 for dtype in spec.staged)
    return is_aligned and spec.width % (segment * row.cluster) == 0
