"""Takes a tile from the accumulators through the epilogue, without holding up the tensor cores.

A finished tile is only rounded into half as many registers. The rest is cut into chores for the next tile's main loop:
each warp passes its 16 rows through shared memory, a chunk at a time, which leaves every thread with whole 16-byte
vectors of a row. Warps share nothing here, so they need no barrier.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu.warp import StMatrix8x8x16bOp

from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, AccumulatorPart, Operands, Place
from fused_norm.kernels.gemm.config import WARP_ROWS
from fused_norm.kernels.gemm.epilogue import Epilogue
from fused_norm.kernels.gemm.spec import CHUNK, VECTOR
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.tracing import load, vector_of
from fused_norm.kernels.units import ACCESS_BYTES, WARP

Chore = Callable[[], None]

_ROWS_AT_ONCE = WARP // LANES_PER_ROW
_ROWS_PER_THREAD = WARP_ROWS // _ROWS_AT_ONCE
_PREPARING_STEP = 2
_BLOCKS_PER_CHUNK = CHUNK // 8


class HeldTile:
    """A warp's rounded share of a tile: in registers, and on its way through shared memory."""

    def __init__(self, operands: Operands, staging: cute.Pointer) -> None:
        self.operands = operands
        self._slots = operands.config.staged_chunks
        self._staging = staging + operands.warp_row * CHUNK * self._slots
        self._words = cute.make_rmem_tensor((2, operands.config.tile_n // 8), Int32)
        self._words.fill(0)

    def take(self, accumulators: cute.Tensor, parts: Sequence[AccumulatorPart]) -> None:
        rounded = cute.recast_tensor(self._words, self.operands.dtype)
        for part in parts:
            part.share(self._staging)
        for block in range(self.operands.config.tile_n // 8):
            values = vector_of([accumulators[4 * block + index] for index in range(4)])
            for part in parts:
                values = part.apply(values, block)
            rounded[None, block].store(values.to(self.operands.dtype))

    def stage(self, chunks: Sequence[int]) -> None:
        """Puts each of `chunks` in a slot, in place of what was there."""
        dtype, lane = self.operands.dtype, cute.arch.lane_idx()
        store_matrices = cute.make_copy_atom(StMatrix8x8x16bOp(num_matrices=4), dtype)
        rounded = cute.recast_tensor(self._words, dtype).iterator
        cute.arch.sync_warp()
        for slot, chunk in enumerate(chunks):
            for block in range(0, _BLOCKS_PER_CHUNK, 2):
                two_blocks = cute.make_tensor(rounded + 4 * (chunk * _BLOCKS_PER_CHUNK + block), 8)
                cute.copy(store_matrices, two_blocks, self._staged(slot, lane % WARP_ROWS, block + lane // WARP_ROWS))
        cute.arch.sync_warp()

    def vector(self, slot: int, row: Int32) -> cute.TensorSSA:
        return load(self._staged(slot, row, cute.arch.lane_idx() % LANES_PER_ROW)).to(Float32)

    def _staged(self, slot: int, row: Int32, vector: Int32) -> cute.Tensor:
        """The exclusive-or spreads a column of vectors over the banks."""
        offset = (slot * WARP_ROWS + row) * CHUNK + (vector ^ (row % LANES_PER_ROW)) * VECTOR
        return cute.make_tensor((self._staging + offset).align(ACCESS_BYTES), VECTOR)


class Drain:
    """The chores that finish a held tile. They store nothing from `row_limit` on.

    A step's loads start `lookahead` steps before it.
    """

    def __init__(self, held: HeldTile, tile: Tile, row_limit: Int32, lookahead: int) -> None:
        self._held, self._operands, self._tile, self._row_limit = held, held.operands, tile, row_limit
        self._epilogue = Epilogue(held.operands)
        self._chunks = held.operands.config.output_n(held.operands.spec) // CHUNK  # of the output
        self._steps = self._chunks * _ROWS_PER_THREAD
        self._lookahead = lookahead
        self._fetched: dict[int, Any] = {}

    def chores(self, next_parts: Sequence[AccumulatorPart] = ()) -> list[Chore]:
        """The next tile's parts load early, or their latency would fall at its end, where the tensor cores idle."""

        def start() -> None:
            self._start()
            for part in next_parts:
                part.fetch()

        def step(index: int) -> None:
            self._step(index)
            for part in next_parts if index == _PREPARING_STEP else ():
                part.prepare()
            for part in next_parts:
                if index == self._steps - part.steps_after_late_fetch:
                    part.fetch_late()

        return [start, *(partial(step, index) for index in range(self._steps))]

    def _start(self) -> None:
        self._stage(0)
        for step in range(self._lookahead):
            self._fetch(step)

    def _step(self, step: int) -> None:
        spec, config = self._operands.spec, self._operands.config
        chunk, row_index = divmod(step, _ROWS_PER_THREAD)
        slot = chunk * spec.products % config.staged_chunks
        if step and slot == row_index == 0:
            self._stage(chunk)
        sides = [self._held.vector(slot + side, self._row(row_index)) for side in range(spec.products)]
        self._epilogue.run(sides, self._place(step), self._fetched.pop(step))
        self._fetch(step + self._lookahead)

    def _stage(self, first: int) -> None:
        """A tile's second product fills the second half of its accumulators."""
        sides = range(self._operands.spec.products)
        remaining = [side * self._chunks + chunk for chunk in range(first, self._chunks) for side in sides]
        self._held.stage(remaining[: self._operands.config.staged_chunks])

    def _fetch(self, step: int) -> None:
        if step < self._steps:
            self._fetched[step] = self._epilogue.fetch(self._place(step))

    def _row(self, row_index: int) -> Int32:
        return row_index * _ROWS_AT_ONCE + cute.arch.lane_idx() // LANES_PER_ROW

    def _place(self, step: int) -> Place:
        operands, tile = self._operands, self._tile
        chunk, row_index = divmod(step, _ROWS_PER_THREAD)
        row = tile.row + operands.warp_row + self._row(row_index)
        column = tile.column + chunk * CHUNK + cute.arch.lane_idx() % LANES_PER_ROW * VECTOR
        return operands.place(tile, row_index, row, column, self._row_limit, is_last_chunk=chunk == self._chunks - 1)
