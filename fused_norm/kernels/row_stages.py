"""Rows on their way from global to shared memory, several iterations ahead of their use."""

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import LoadCacheMode, cpasync
from cutlass.memory import SmemAllocator

from fused_norm.kernels.row_config import ACCESS_BYTES
from fused_norm.kernels.row_tile import RowTile
from fused_norm.kernels.tracing import load


class Staged:
    """One operand. A thread reads only what it asked for itself, so no barrier is needed."""

    def __init__(self, start: cute.Pointer, tile: RowTile, shared: SmemAllocator, stages: int, per_row: bool) -> None:
        self._start, self._per_row = start, per_row
        self._count, self._steps = (1, range(1)) if per_row else (tile.config.vector, tile.steps)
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
                source = cute.make_tensor(self._start + tile.row, 1)
            else:
                source = tile.vector_at(self._start + tile.row * tile.width, step, self._count)
            cute.copy(atom, source, cute.make_tensor(self._slot(stage, step), self._count))

    def read(self, stage: Int32, step: int = 0) -> cute.TensorSSA:
        return load(cute.make_tensor(self._slot(stage, step), self._count))

    def _slot(self, stage: Int32, step: int) -> cute.Pointer:
        slot = self._own + (stage * len(self._steps) + step) * self._step_size
        return cute.make_ptr(slot.dtype, slot.toint(), slot.memspace, assumed_align=self._count * slot.dtype.width // 8)
