"""Rows on their way from global to shared memory, several iterations ahead of their use."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import LoadCacheMode, cpasync
from cutlass.memory import SmemAllocator

from fused_norm.kernels.rows.tile import RowTile
from fused_norm.kernels.tracing import load, when
from fused_norm.kernels.units import ACCESS_BYTES


class Staged:
    """One operand. After `request`, a thread reads only what it asked for itself, so no barrier is needed."""

    def __init__(
        self, start: cute.Pointer, stride: Int64, tile: RowTile, shared: SmemAllocator, stages: int, per_row: bool
    ) -> None:
        self._start, self._stride, self._per_row = start, stride, per_row
        self._count, self._steps = (1, range(1)) if per_row else (tile.config.vector, tile.steps)
        self._segment = self._count * tile.config.threads_per_row
        self._step_size = self._count * tile.config.threads
        elements = self._step_size * len(self._steps) * stages
        self._own = (
            shared.allocate_array(start.dtype, elements, byte_alignment=ACCESS_BYTES) + tile.thread * self._count
        )

    def request(self, tile: RowTile, stage: Int32) -> None:
        bits = self._count * self._start.dtype.width
        caching = LoadCacheMode.GLOBAL if bits == 8 * ACCESS_BYTES else LoadCacheMode.ALWAYS
        atom = cute.make_copy_atom(cpasync.CopyG2SOp(caching), self._start.dtype, num_bits_per_copy=bits)
        for step in self._steps:
            if self._per_row:
                source = cute.make_tensor(self._start + tile.row * self._stride, 1)
            else:
                source = tile.vector_at(self._start + tile.row * self._stride, step, self._count)
            cute.copy(atom, source, cute.make_tensor(self._slot(stage, step), self._count))

    @property
    def row_bytes(self) -> int:
        """In this block."""
        return self._segment * len(self._steps) * self._start.dtype.width // 8

    def request_row(self, tile: RowTile, stage: Int32, barrier: cute.Pointer) -> None:
        """By TMA, for all the threads of the row that this one begins."""
        dtype = self._start.dtype
        atom = cute.make_copy_atom(cpasync.CopyBulkG2SOp(), dtype, num_bits_per_copy=self._segment * dtype.width)
        for step in self._steps:
            first = tile.vector_at(self._start + tile.row * self._stride, step, self._count).iterator
            ends = (
                cute.make_tensor(each.align(ACCESS_BYTES), self._segment) for each in (first, self._slot(stage, step))
            )
            cute.copy(atom, *ends, mbar_ptr=barrier)

    def read(self, stage: Int32, step: int = 0) -> cute.TensorSSA:
        return load(cute.make_tensor(self._slot(stage, step), self._count))

    def _slot(self, stage: Int32, step: int) -> cute.Pointer:
        slot = self._own + (stage * len(self._steps) + step) * self._step_size
        return cute.make_ptr(slot.dtype, slot.toint(), slot.memspace, assumed_align=self._count * slot.dtype.width // 8)


class RowRequests:
    """Stages whole rows by TMA, with a barrier for each stage. Every thread of the block calls each method."""

    def __init__(self, operands: Sequence[Staged], tile: RowTile, shared: SmemAllocator, stages: int) -> None:
        self._operands, self._stages = operands, stages
        self._full = shared.allocate_array(Int64, stages, byte_alignment=8)
        senders = tile.config.rows_per_block
        when(tile.thread == 0, lambda: [cute.arch.mbarrier_init(self._full + each, senders) for each in range(stages)])
        cute.arch.mbarrier_init_fence()

    def request(self, tile: RowTile, iteration: Int32) -> None:
        stage = iteration % self._stages

        def send() -> None:
            cute.arch.mbarrier_arrive_and_expect_tx(self._full + stage, sum(each.row_bytes for each in self._operands))
            for operand in self._operands:
                operand.request_row(tile, stage, self._full + stage)

        cute.arch.sync_threads()  # the stage's last readers are done
        when(tile.thread_in_row == 0, send)

    def wait(self, iteration: Int32) -> None:
        cute.arch.mbarrier_wait(self._full + iteration % self._stages, iteration // self._stages % 2)
