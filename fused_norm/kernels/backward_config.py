"""What a norm's backward kernel computes (`BackwardSpec`) and how it is launched (`BackwardConfig`)."""

import math
from dataclasses import dataclass

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.row_config import ACCESS_BYTES, WARP, RowConfig, ceil_div, round_up

MOST_SUMMANDS = 3  # of dy: q, k and v
MOST_COPIES = 2  # of dx, each in another dtype

_THREADS = 256
_BLOCK_ELEMENTS = 4096
_MOST_ELEMENTS = 32  # of a row that a thread holds; each takes four or five registers
_STAGES = 4, 3, 2
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes for each block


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
    blocks_per_multiprocessor: int

    def shared_bytes(self, spec: BackwardSpec) -> int:
        row = self.row
        held = row.threads * row.steps(spec.width) * row.vector
        stage = held * sum(dtype.itemsize for dtype in spec.staged) + row.threads * 4 * (1 + spec.centered)
        column_sums = 4 * held if spec.column_sums and row.rows_per_block > 1 else 0
        reductions = 2 * (1 + spec.centered) * (4 * row.rows_per_block * row.partials_per_row + 8)
        return self.stages * stage + column_sums + round_up(reductions, 256)

    def workers(self, multiprocessors: int) -> int:
        """The clusters, or blocks, that run at once. Large clusters leave a few SMs of each GPC unused."""
        usable = multiprocessors if self.row.cluster <= 2 else multiprocessors * 7 // 8
        return max(usable * self.blocks_per_multiprocessor // self.row.cluster, 1)


def choose_backward_config(spec: BackwardSpec, chip: Chip) -> BackwardConfig:
    """As many blocks on an SM as registers allow, then as many stages as shared memory does."""
    widest = max(dtype.itemsize for dtype in (*spec.staged, *spec.dxs))
    vector = math.gcd(spec.width, ACCESS_BYTES // widest)
    cluster = 1
    while cluster < chip.max_cluster and spec.width > _BLOCK_ELEMENTS * cluster:
        cluster *= 2
    share = ceil_div(spec.width, cluster)
    threads = min(ceil_div(share, 8 if share <= 8 * _THREADS else 16), 2 * _THREADS)
    threads = 1 << (threads - 1).bit_length() if threads < WARP else round_up(threads, WARP)
    row = RowConfig(vector, threads, max(_THREADS // threads, 1), cluster)

    registers = 40 + row.steps(spec.width) * vector * (3 + len(spec.column_sums))
    for blocks in range(max(65536 // (registers * row.threads), 1), 0, -1):
        for stages in _STAGES[: None if blocks == 1 else -1]:
            config = BackwardConfig(row, stages, blocks)
            if blocks * (config.shared_bytes(spec) + _RESERVED_BYTES) <= chip.shared_memory + _RESERVED_BYTES:
                return config
    return config


def exceeded_backward_limit(spec: BackwardSpec, chip: Chip) -> str | None:
    """Why `chip` cannot run this kernel, if it cannot."""
    config = choose_backward_config(spec, chip)
    if config.row.vector * min(dtype.itemsize for dtype in spec.staged) < 4:
        return f"its width {spec.width} is odd, and rows are staged four bytes at a time"
    if (needed := config.shared_bytes(spec)) > chip.shared_memory:
        return (
            f"two rows of {spec.width} need {needed // 1024} KiB of shared memory in each of {config.row.cluster} "
            f"blocks, and {chip.name} has {chip.shared_memory // 1024} KiB"
        )
    if config.row.steps(spec.width) * config.row.vector > _MOST_ELEMENTS:
        return f"a row of {spec.width} does not fit the registers of {config.row.cluster} blocks"
    return None
