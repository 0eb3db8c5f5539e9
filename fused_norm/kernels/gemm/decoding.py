"""The main loop for few rows and quantized weights: `cp.async` fills a ring, and `mma.sync` takes decoded registers.

The weights are the instruction's first operand, so the accumulators lie as in the WGMMA loop for few rows.
"""

from collections.abc import Callable, Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.accumulators import QUAD, Operands
from fused_norm.kernels.gemm.barriers import Barriers, Cursor
from fused_norm.kernels.gemm.codes import decoded_bytes, decoded_int4, scale_and_zero
from fused_norm.kernels.gemm.config import CHUNK, PACKED_ROW_BYTES, QUANTIZED_TILE_K, WARP_ROWS
from fused_norm.kernels.gemm.quantization import PACKED_COLUMNS
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.instructions import copy_or_clear, load_matrices, multiply_add
from fused_norm.kernels.tracing import in_shared, load, repeat, scalars_of, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP

_TILE_K = QUANTIZED_TILE_K
_SCALE_ROW_BYTES = 4 * CHUNK  # a scale and a zero for each column
_FEWEST_CHAINS = 2  # of sums that do not wait for each other

Fragment = Sequence[Int32]


class PackedRing:
    """A stage holds each weight's 64 columns as they are stored, each followed by any scales, and then rows of `a`."""

    def __init__(self, operands: Operands, tile: Tile, stages: int, shared: SmemAllocator) -> None:
        spec, config = operands.spec, operands.config
        assert spec.quantization is not None
        self.operands, self.tile, self.quantization = operands, tile, spec.quantization
        self._stage_bytes, self._side_bytes = config.stage_bytes(spec), spec.packed_chunk_bytes
        self._start = Int32(shared.allocate_array(Int32, stages * self._stage_bytes // 4, byte_alignment=128).toint())
        self.barriers = Barriers(stages, 2 * WARP, config.mma_warps, shared)

    def weights(self, stage: Int32, side: int) -> Int32:
        return self._start + stage * self._stage_bytes + side * self._side_bytes

    def scales(self, stage: Int32, side: int) -> Int32:
        return self.weights(stage, side) + CHUNK * _TILE_K // 2

    def rows(self, stage: Int32) -> Int32:
        return self.weights(stage, self.operands.spec.products)


class PackedLoader:
    """Two warps: a barrier hears of a thread's copies only when all its earlier ones are done, so weights that are
    requested ahead of the rows need threads of their own. What lies past an edge becomes zeros."""

    def __init__(self, ring: PackedRing, first: Int32, end: Int32) -> None:
        self._ring, self._first, self._end, self._lane = ring, first, end, cute.arch.lane_idx()
        self._spec, self._args, self._tile = ring.operands.spec, ring.operands.args, ring.tile

    def load_weights(self) -> None:
        def request(stage: Int32, k_tile: Int32) -> None:
            for side in range(self._spec.products):
                (self._request_int4 if self._ring.quantization.is_int4 else self._request_bytes)(stage, k_tile, side)

        self._stream(request)

    def load_rows(self, rows: Int32) -> None:
        (address, stride), lanes = self._args.a, 2 * _TILE_K // ACCESS_BYTES
        row, within = self._lane // lanes, self._lane % lanes * ACCESS_BYTES

        def request(stage: Int32, k_tile: Int32) -> None:
            k = k_tile * _TILE_K + within // 2
            source = address + 2 * (Int64(self._tile.row + row) * stride + k)
            for step in range(0, self._ring.operands.config.tile_m, WARP // lanes):
                destination = self._ring.rows(stage) + (row + step) * PACKED_ROW_BYTES + within
                copy_or_clear(destination, source + 2 * step * stride, (row + step < rows) & self._has_k(k))

        self._stream(request)

    def _stream(self, request: Callable[[Int32, Int32], None]) -> None:
        barriers = self._ring.barriers
        cursor = Cursor.filling(barriers)

        def fill(k_tile: Int32) -> None:
            request(stage := cursor.take(), k_tile)
            cute.arch.cp_async_mbarrier_arrive_noinc(barriers.full + stage)

        repeat(self._first, self._end, 1, fill)

    def _request_bytes(self, stage: Int32, k_tile: Int32, side: int) -> None:
        (address, stride), lanes = self._of_tile(self._args.weights, side), _TILE_K // ACCESS_BYTES
        column, access = self._lane // lanes, self._lane % lanes
        k = k_tile * _TILE_K + access * ACCESS_BYTES
        source = address + Int64(self._tile.column + column) * stride + k
        destination = self._ring.weights(stage, side) + _byte_offset(column, access)
        for step in range(0, CHUNK, WARP // lanes):
            is_read = self._has_column(column + step) & self._has_k(k)
            copy_or_clear(destination + step * _TILE_K, source + step * stride, is_read, self._is_read_once)

    def _request_int4(self, stage: Int32, k_tile: Int32, side: int) -> None:
        ring, lane, column = self._ring, self._lane, self._tile.column
        address, stride = self._of_tile(self._args.weights, side)
        source = address + 4 * (Int64(column // PACKED_COLUMNS) * stride + k_tile * _TILE_K) + lane * ACCESS_BYTES
        for step in range(CHUNK // PACKED_COLUMNS):
            destination = ring.weights(stage, side) + (step * WARP + lane) * ACCESS_BYTES
            is_read = self._has_column(step * PACKED_COLUMNS)
            copy_or_clear(destination, source + 4 * step * stride, is_read, self._is_read_once)

        (address, stride), lanes = self._of_tile(self._args.scales, side), _SCALE_ROW_BYTES // ACCESS_BYTES
        group, within = k_tile * _TILE_K // ring.quantization.group + lane // lanes, lane % lanes * ACCESS_BYTES
        source = address + 2 * Int64(group) * stride + Int64(4 * column + within)
        for step in range(0, count := self._spec.groups_per_tile, WARP // lanes):
            destination = ring.scales(stage, side) + step * _SCALE_ROW_BYTES + lane * ACCESS_BYTES
            copy = partial(copy_or_clear, destination, source + 2 * step * stride, self._has_column(within // 4))
            when(lane < lanes * count, copy)

    def _of_tile(self, inputs: Sequence[Sequence[Int64]], side: int) -> list[Int64]:
        return self._ring.operands.of_tile(self._tile, inputs, side)

    def _has_column(self, column: Int32 | int) -> Boolean:
        is_ragged = any(n % CHUNK for n in self._spec.ns)
        return self._tile.column + column < self._ring.operands.width(self._tile) if is_ragged else Boolean(True)

    def _has_k(self, k: Int32) -> Boolean:
        return k < self._spec.k if self._spec.k % _TILE_K else Boolean(True)

    @property
    def _is_read_once(self) -> bool:
        return not self._ring.operands.config.is_stacked


def _byte_offset(column: Int32, access: Int32) -> Int32:
    """Odd columns swap their halves, since the lanes that are served together read the same half of two columns."""
    return column * _TILE_K + (access ^ (column % 2 * QUAD)) * ACCESS_BYTES


class DecodingMultiplier:
    """A warp with 16 columns of each weight."""

    def __init__(self, ring: PackedRing, warp: Int32) -> None:
        self._ring, self._spec, self._lane = ring, ring.operands.spec, cute.arch.lane_idx()
        self._warp, self._blocks = warp, ring.operands.config.tile_m // 8
        self._columns = [warp * WARP_ROWS + self._lane // QUAD + each for each in (0, 8)]
        tiles = self._spec.products * self._blocks
        self._chains = [cute.make_rmem_tensor(4 * tiles, Float32) for _ in range(max(1, _FEWEST_CHAINS // tiles))]

    def multiply(self, k_tiles: Int32) -> cute.Tensor:
        barriers, (sums, *others) = self._ring.barriers, self._chains
        cursor = Cursor.emptying(barriers)

        def consume(_: Int32) -> None:
            (self._consume_int4 if self._ring.quantization.is_int4 else self._consume_bytes)(stage := cursor.take())
            cute.arch.sync_warp()
            when(self._lane == 0, lambda: cute.arch.mbarrier_arrive(barriers.free + stage))

        for chain in self._chains:
            chain.fill(0.0)
        repeat(0, k_tiles, 1, consume)
        sums.store(sum((each.load() for each in others), sums.load()))
        return sums

    def _consume_bytes(self, stage: Int32) -> None:
        """A lane takes 16 neighbours along K from both operands, for four instructions. The order of K is free."""
        ring, sides = self._ring, range(self._spec.products)
        for access in (self._lane % QUAD, self._lane % QUAD + QUAD):
            offsets = [_byte_offset(column, access) for column in self._columns]
            weights = [[_words(ring.weights(stage, side) + each) for each in offsets] for side in sides]
            first_row = ring.rows(stage) + self._lane // QUAD * PACKED_ROW_BYTES + access * 2 * ACCESS_BYTES
            for half in range(2):
                starts = (first_row + 8 * block * PACKED_ROW_BYTES for block in range(self._blocks))
                rows = [_words(start + half * ACCESS_BYTES) for start in starts]
                for side, columns in zip(sides, weights, strict=True):
                    words = (each[2 * half : 2 * half + 2] for each in columns)
                    self._add_products(side, [self._decoded(*each) for each in words], rows)

    def _decoded(self, *words: Int32) -> list[Int32]:
        codes = self._ring.quantization.weights
        return [pair for word in words for pair in decoded_bytes(word, codes, self._spec.dtype)]

    def _consume_int4(self, stage: Int32) -> None:
        """They are stored as the instruction takes them: a word has a lane's share of 32 along K."""
        ring, lane, sides = self._ring, self._lane, range(self._spec.products)
        offsets = [((2 * self._warp + each) * WARP + lane) * ACCESS_BYTES for each in range(2)]
        weights = [[_words(ring.weights(stage, side) + each) for each in offsets] for side in sides]
        first_row = ring.rows(stage) + lane % 8 * PACKED_ROW_BYTES + lane // 8 * ACCESS_BYTES
        for word in range(4):
            group, place = divmod(word, 4 // self._spec.groups_per_tile)
            if place == 0:
                scales = [self._scales(ring.scales(stage, side) + group * _SCALE_ROW_BYTES) for side in sides]
            starts = (first_row + 8 * block * PACKED_ROW_BYTES for block in range(self._blocks))
            rows = [load_matrices(start + 4 * word * ACCESS_BYTES, 4) for start in starts]
            for side in sides:
                pairs = zip(weights[side], scales[side], strict=True)
                self._add_products(side, [decoded_int4(words[word], *scale) for words, scale in pairs], rows)

    def _scales(self, start: Int32) -> list[tuple[Int32, Int32]]:
        return [scale_and_zero(in_shared(start + 4 * column, Int32, 1)[0]) for column in self._columns]

    def _add_products(self, side: int, columns: Sequence[Fragment], rows: Sequence[Fragment]) -> None:
        """For 32 along K, of which this lane has four words of each column and row."""
        for step in range(2):
            sums = self._chains[step % len(self._chains)]
            weights = [column[2 * step + half] for half in range(2) for column in columns]
            for block, row in enumerate(rows):
                places = range(start := 4 * (side * self._blocks + block), start + 4)
                before = [sums[place] for place in places]
                after = multiply_add(self._spec.dtype, weights, row[2 * step : 2 * step + 2], before)
                for place, total in zip(places, after, strict=True):
                    sums[place] = total


def _words(address: Int32) -> list[Int32]:
    return scalars_of(load(in_shared(address, Int32, ACCESS_BYTES // 4)))
