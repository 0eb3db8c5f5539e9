"""A ring of weights as they are stored, and of rows. `cp.async` fills it, but TMA brings rows for WGMMA."""

from collections.abc import Callable, Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.chips import being_built_for
from fused_norm.kernels.gemm.accumulators import QUAD, Operands
from fused_norm.kernels.gemm.barriers import Barriers, Cursor, arrive_after_copies
from fused_norm.kernels.gemm.config import LINE
from fused_norm.kernels.gemm.mainloop import Source, allocate_tiles
from fused_norm.kernels.gemm.quantization import PACKED_COLUMNS
from fused_norm.kernels.gemm.spec import CHUNK, QUANTIZED_TILE_K, TILE_K
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.instructions import copy_or_clear
from fused_norm.kernels.tracing import repeat, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP

LINE_ACCESSES = LINE // ACCESS_BYTES
SCALE_ROW_BYTES = 4 * CHUNK  # a scale and a zero for each column


class PackedRing:
    """A stage has 64 lines of each weight, followed by any scales, and a line of each row for each half of them."""

    def __init__(self, operands: Operands, tile: Tile, stages: int, rows_by_tma: bool, shared: SmemAllocator) -> None:
        spec, config = operands.spec, operands.config
        self.operands, self.tile, self.halves = operands, tile, 1 + spec.decodes
        self.a = allocate_tiles(shared, operands.dtype, (config.tile_m, TILE_K, self.halves * stages), k_major=True)
        words = shared.allocate_array(Int32, stages * spec.products * spec.packed_chunk_bytes // 4, byte_alignment=128)
        self._rows, self._weights = Int32(self.a.iterator.toint()), Int32(words.toint())
        self.barriers = Barriers(stages, WARP + (1 if rows_by_tma else WARP), config.mma_warps * WARP, shared)

    def weights(self, stage: Int32, side: int) -> Int32:
        spec = self.operands.spec
        return self._weights + (stage * spec.products + side) * spec.packed_chunk_bytes

    def scales(self, stage: Int32, side: int) -> Int32:
        return self.weights(stage, side) + CHUNK * LINE // 2

    def rows(self, stage: Int32, block: int, row: Int32, access: Int32) -> Int32:
        """Of a row within a block of eight, in the 128-byte swizzle."""
        tile = (self.halves * stage + access // LINE_ACCESSES) * self.operands.config.tile_m
        return self._rows + (tile + 8 * block + row) * LINE + (access % LINE_ACCESSES ^ row) * ACCESS_BYTES


def byte_offset(line: Int32, access: Int32 | int) -> Int32:
    """Swizzled so that one access of eight lines, or half of two, has no bank conflict."""
    return line * LINE + (access ^ (line % 2 * QUAD + line // 2 % QUAD)) * ACCESS_BYTES


class PackedLoader:
    """Two warps: a barrier hears of a thread's copies only when all its earlier ones are done, so weights that are
    requested ahead of the rows need threads of their own. What lies past an edge becomes zeros."""

    def __init__(self, ring: PackedRing, first: Int32, end: Int32) -> None:
        self._ring, self._first, self._end, self._lane = ring, first, end, cute.arch.lane_idx()
        self._spec, self._args, self._tile = ring.operands.spec, ring.operands.args, ring.tile

    def load_weights(self) -> None:
        def request(stage: Int32, k_tile: Int32) -> None:
            for side in range(self._spec.products):
                (self._request_int4 if self._spec.groups_per_tile else self._request_lines)(stage, k_tile, side)

        self._stream(request)

    def load_rows(self, rows: Int32) -> None:
        (address, stride), lanes = self._args.a, self._ring.halves * LINE_ACCESSES
        row, access, size = self._lane // lanes, self._lane % lanes, self._ring.halves * LINE // self._spec.tile_k

        def request(stage: Int32, k_tile: Int32) -> None:
            k = k_tile * self._spec.tile_k + access * ACCESS_BYTES // size
            source = address + size * (Int64(self._tile.row + row) * stride + k)
            for step in range(0, self._ring.operands.config.tile_m, WARP // lanes):
                destination = self._ring.rows(stage, step // 8, row + step % 8, access)
                copy_or_clear(destination, source + size * step * stride, (row + step < rows) & self._has_k(k))

        self._stream(request)

    def load_rows_by_tma(self, source: Source) -> None:
        ring, tile_m = self._ring, self._ring.operands.config.tile_m
        cursor = Cursor.filling(ring.barriers)

        def fill(k_tile: Int32) -> None:
            full = ring.barriers.full + (stage := cursor.take())
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, 2 * LINE * tile_m)
            for half in range(2):
                source.copy((self._tile.row // tile_m, 2 * k_tile + half), ring.a[None, None, 2 * stage + half], full)

        repeat(self._first, self._end, 1, fill)

    def _stream(self, request: Callable[[Int32, Int32], None]) -> None:
        barriers = self._ring.barriers
        cursor = Cursor.filling(barriers)

        def fill(k_tile: Int32) -> None:
            request(stage := cursor.take(), k_tile)
            arrive_after_copies(barriers.full + stage)

        repeat(self._first, self._end, 1, fill)

    def _request_lines(self, stage: Int32, k_tile: Int32, side: int) -> None:
        """A line runs along K where the weight does, and else across the columns."""
        spec, (address, stride) = self._spec, self._of_tile(self._args.weights, side)
        size, line, access = LINE // spec.tile_k, self._lane // LINE_ACCESSES, self._lane % LINE_ACCESSES
        column, k = (line, access * ACCESS_BYTES // size)[:: 1 if spec.k_major else -1]
        k += k_tile * spec.tile_k
        outer, inner = (self._tile.column + column, k)[:: 1 if spec.k_major else -1]
        source = address + size * (Int64(outer) * stride + inner)
        for step in range(0, CHUNK, WARP // LINE_ACCESSES):
            destination = self._ring.weights(stage, side) + step // 8 * 8 * LINE + byte_offset(line + step % 8, access)
            is_read = self._has_column(column + step * spec.k_major) & self._has_k(k + step * (not spec.k_major))
            copy_or_clear(destination, source + size * step * stride, is_read, self._is_read_once)

    def _request_int4(self, stage: Int32, k_tile: Int32, side: int) -> None:
        ring, lane, column, quantization = self._ring, self._lane, self._tile.column, self._spec.quantization
        assert quantization is not None
        address, stride = self._of_tile(self._args.weights, side)
        source = (
            address + 4 * (Int64(column // PACKED_COLUMNS) * stride + k_tile * QUANTIZED_TILE_K) + lane * ACCESS_BYTES
        )
        for step in range(CHUNK // PACKED_COLUMNS):
            destination = ring.weights(stage, side) + (step * WARP + lane) * ACCESS_BYTES
            is_read = self._has_column(step * PACKED_COLUMNS)
            copy_or_clear(destination, source + 4 * step * stride, is_read, self._is_read_once)

        (address, stride), lanes = self._of_tile(self._args.scales, side), SCALE_ROW_BYTES // ACCESS_BYTES
        group, within = k_tile * QUANTIZED_TILE_K // quantization.group + lane // lanes, lane % lanes * ACCESS_BYTES
        source = address + 2 * Int64(group) * stride + Int64(4 * column + within)
        for step in range(0, count := self._spec.groups_per_tile, WARP // lanes):
            destination = ring.scales(stage, side) + step * SCALE_ROW_BYTES + lane * ACCESS_BYTES
            copy = partial(copy_or_clear, destination, source + 2 * step * stride, self._has_column(within // 4))
            when(lane < lanes * count, copy)

    def _of_tile(self, inputs: Sequence[Sequence[Int64]], side: int) -> list[Int64]:
        return self._ring.operands.of_tile(self._tile, inputs, side)

    def _has_column(self, column: Int32 | int) -> Boolean:
        is_ragged = any(n % CHUNK for n in self._spec.ns)
        return self._tile.column + column < self._ring.operands.width(self._tile) if is_ragged else Boolean(True)

    def _has_k(self, k: Int32) -> Boolean:
        return k < self._spec.k if self._spec.k % self._spec.tile_k else Boolean(True)

    @property
    def _is_read_once(self) -> bool:
        """The hint's encoding is known only for Hopper."""
        return being_built_for.get().has_wgmma and not self._ring.operands.config.is_stacked
