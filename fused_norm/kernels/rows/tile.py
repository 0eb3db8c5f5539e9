"""One thread's share of a row: where it lies, and how it is loaded and stored."""

import copy
from functools import partial
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32, Uint64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.overlap import prefetch
from fused_norm.kernels.rows.config import RowConfig
from fused_norm.kernels.tracing import in_memory, load, ptx, scalars_of, select, store_if, vector_of, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP


class Divisor(NamedTuple):
    """A count of rows, with its reciprocal from the host. On the GPU a division takes as long as a narrow norm."""

    rows: Int64
    reciprocal: Int64  # times 2 ** 64, and rounded down

    @classmethod
    def of(cls, rows: Int64) -> "Divisor":
        return cls(rows, Int64(Uint64(Int64(-1)) // Uint64(cutlass.max(rows, Int64(1)))))

    def split(self, row: Int64) -> tuple[Int64, Int64]:
        """Its group of that many rows, and its place there."""
        group = ptx("mul.hi.u64 $0, $1, $2;", Int64, row, self.reciprocal)  # at most one too few
        place = row - group * self.rows
        is_past = place >= self.rows
        return select(is_past, group + 1, group), select(is_past, place - self.rows, place)


class RowTile:
    """At each step the threads of a row cover consecutive vectors, so every access is coalesced.

    A thread past the last row or column loads the last one again, which keeps loads free of branches. It stores nothing
    and adds nothing to a sum.
    """

    def __init__(self, width: int, config: RowConfig, rows: Int64) -> None:
        thread, _, _ = cute.arch.thread_idx()
        block, _, _ = cute.arch.block_idx()
        self.config, self.width, self.rows = config, width, rows
        self.steps = range(config.steps(width))
        self.thread, self.lane = thread, thread % WARP
        self.thread_in_row = thread % config.threads_per_row
        self.row_in_block = thread // config.threads_per_row if config.rows_per_block > 1 else 0
        self.block_in_cluster = block % config.cluster if config.cluster > 1 else 0

        self._move_to(block // config.cluster)

        self._vectors = width // config.vector
        self._vectors_per_step = config.threads_per_row * config.cluster
        self._first = self.block_in_cluster * config.threads_per_row + self.thread_in_row

    def at(self, row_group: Int32) -> "RowTile":
        """The same columns of other rows."""
        moved = copy.copy(self)
        moved._move_to(row_group)
        return moved

    def _move_to(self, row_group: Int32) -> None:
        count = self.config.rows_per_block
        row = Int64(row_group) * count + self.row_in_block
        self.has_row = row < self.rows if count > 1 else True
        self.row = cutlass.min(row, self.rows - 1) if count > 1 else row

    def vector_index(self, step: Int32 | int) -> Int32:
        return self._first + step * self._vectors_per_step

    def load(self, row_start: cute.Pointer, step: int) -> cute.TensorSSA:
        return load(self.vector_at(row_start, step, self.config.vector))

    def load_repeated(self, row_start: cute.Pointer, step: int, period: int) -> cute.TensorSSA:
        count = self.config.vector
        index = Uint32(self.vector_index(step)) % (period // count)
        return load(in_memory(row_start.toint(), row_start.dtype, index * count, count))

    def rotate_half(self, values: cute.TensorSSA, distance: int) -> cute.TensorSSA:
        """A partner is in the same vector, or in that of a nearby lane."""
        own, lanes = scalars_of(values), distance // self.config.vector
        if not lanes:
            return vector_of([own[at ^ distance] * (1.0 if at & distance else -1.0) for at in range(len(own))])
        sign = select(self.lane & lanes == 0, Float32(-1.0), Float32(1.0))
        return vector_of([Float32(cute.arch.shuffle_sync_bfly(each, lanes)) * sign for each in own])

    def prefetch_once(self, row_start: cute.Pointer) -> None:
        """The first row's threads bring a vector that all rows share into L2."""
        for step in self.steps:
            when(self.row == 0, partial(prefetch, self.vector_at(row_start, step, self.config.vector)))

    def store(self, row_start: cute.Pointer, step: int, values: cute.TensorSSA) -> None:
        """`values` stand for one vector, and are fewer where they are packed."""
        destination = self.vector_at(row_start, step, cute.size(values.shape))
        store_if(Boolean(self.has_row) & Boolean(self.has_column(step)), destination, values)

    def store_per_row(self, base: cute.Pointer, value: Float32) -> None:
        store_if(Boolean(self.has_row) & (self._first == 0), cute.make_tensor(base + self.row, 1), vector_of([value]))

    def sum(self, values: cute.TensorSSA, step: int) -> Float32:
        total = Float32(values.reduce(cute.ReductionOp.ADD, 0.0, 0))
        return select(Boolean(self.has_column(step)), total, Float32(0.0))

    def _is_ragged(self, step: int) -> bool:
        return (step + 1) * self._vectors_per_step > self._vectors

    def has_column(self, step: int) -> Boolean | bool:
        return self.vector_index(step) < self._vectors if self._is_ragged(step) else True

    def vector_at(self, row_start: cute.Pointer, step: int, count: int) -> cute.Tensor:
        index = self.vector_index(step)
        if self._is_ragged(step):
            index = cutlass.min(index, self._vectors - 1)
        return in_memory((row_start + index * count).toint(), row_start.dtype, 0, count)


class HeldRow:
    """A thread's fp32 values between the passes over a row."""

    def __init__(self, tile: RowTile, shared: SmemAllocator, in_shared: bool = False) -> None:
        config = tile.config
        shape = (config.vector, len(tile.steps))
        if in_shared or config.row_in_shared:
            layout = cute.make_layout(
                (*shape, config.threads), stride=(1, config.vector * config.threads, config.vector)
            )
            self._of_all = shared.allocate_tensor(Float32, layout, ACCESS_BYTES)
            self._values = self._of_all[None, None, tile.thread]
        else:
            self._values = cute.make_rmem_tensor(shape, Float32)

    def of_thread(self, thread: Int32) -> "HeldRow":
        """Where they are in shared memory, and after a barrier."""
        other = copy.copy(self)
        other._values = self._of_all[None, None, thread]
        return other

    def __getitem__(self, step: int) -> cute.TensorSSA:
        return self._values[None, step].load()

    def __setitem__(self, step: int, values: cute.TensorSSA) -> None:
        self._values[None, step].store(values)
