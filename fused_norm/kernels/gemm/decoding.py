"""The main loops for few rows whose weights pass through registers, where any that are quantized alone are decoded.

The weights are the instruction's first operand, so the accumulators lie as in the other loop for few rows. A fragment
is a lane's four words of 16 columns by 32 bytes along K, the same for `mma.sync` and for WGMMA.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from fused_norm.kernels.gemm.accumulators import QUAD, block_scales
from fused_norm.kernels.gemm.barriers import Cursor, arrive
from fused_norm.kernels.gemm.codes import decoded_int4, decoded_pair, scale_and_zero
from fused_norm.kernels.gemm.config import WARP_ROWS
from fused_norm.kernels.gemm.packed_ring import LINE_ACCESSES, SCALE_ROW_BYTES, PackedRing, byte_offset
from fused_norm.kernels.gemm.spec import CHUNK, QUANTIZED_TILE_K
from fused_norm.kernels.instructions import load_matrices, multiply_add
from fused_norm.kernels.tracing import Variable, in_shared, load, repeat, scalars_of, vector_of, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP
from fused_norm.program.recipe import dtype_named

_MMA_K = 16
_STEPS = QUANTIZED_TILE_K // _MMA_K
_FEWEST_CHAINS = 2  # of sums that do not wait for each other
_FRAGMENTS_PER_GROUP = 4  # of WGMMAs, which run while the next group's are decoded

Fragment = Sequence[Int32]


class _Decoder:
    """A warp with 16 columns of each weight."""

    def __init__(self, ring: PackedRing, warp: Int32) -> None:
        self._ring, self._spec, self._lane = ring, ring.operands.spec, cute.arch.lane_idx()
        self._warp, self._blocks = warp, ring.operands.config.tile_m // 8
        self._columns = [warp * WARP_ROWS + self._lane // QUAD + each for each in (0, 8)]
        self._cursor = Cursor.emptying(ring.barriers)

    def _fragments(self, stage: Int32, side: int) -> Iterator[Fragment]:
        """In the order of K."""
        if not self._spec.decodes:
            return self._as_stored(stage, side)
        return self._int4_fragments(stage, side) if self._spec.groups_per_tile else self._pairs(stage, side)

    def _as_stored(self, stage: Int32, side: int) -> Iterator[Fragment]:
        lane, start = self._lane, self._ring.weights(stage, side)
        for step in range(LINE_ACCESSES // 2):
            if self._spec.k_major:
                offset = byte_offset(self._warp * WARP_ROWS + lane % WARP_ROWS, 2 * step + lane // WARP_ROWS)
            else:
                offset = byte_offset(step * _MMA_K + lane // 16 * 8 + lane % 8, 2 * self._warp + lane // 8 % 2)
            yield load_matrices(start + offset, 4, transposed=not self._spec.k_major)

    def _pairs(self, stage: Int32, side: int) -> Iterator[Fragment]:
        start = self._ring.weights(stage, side) + self._lane % QUAD * 2
        for step in range(_STEPS):
            places = (start + byte_offset(column, step) + half for half in (0, 8) for column in self._columns)
            yield [self._decoded(Int32(in_shared(place, cutlass.Uint16, 1)[0]), 0) for place in places]

    def _decoded(self, word: Int32, half: int) -> Int32:
        assert self._spec.quantization is not None
        return decoded_pair(word, half, self._spec.quantization.weights, self._spec.dtype)

    def _int4_fragments(self, stage: Int32, side: int) -> Iterator[Fragment]:
        """They are stored as the instruction takes them: a word has a lane's share of 32 along K."""
        ring = self._ring
        starts = (((2 * self._warp + each) * WARP + self._lane) * ACCESS_BYTES for each in range(2))
        for number, words in enumerate(
            zip(*(_words(ring.weights(stage, side) + each) for each in starts), strict=True)
        ):
            group, place = divmod(number, _STEPS // 2 // self._spec.groups_per_tile)
            if place == 0:
                start = ring.scales(stage, side) + group * SCALE_ROW_BYTES
                scales = [scale_and_zero(in_shared(start + 4 * column, Int32, 1)[0]) for column in self._columns]
            columns = [decoded_int4(word, *scale) for word, scale in zip(words, scales, strict=True)]
            yield from ([column[step + half] for half in range(2) for column in columns] for step in (0, 2))

    def _release(self, stage: Int32, is_held: cutlass.Boolean | bool = True) -> None:
        """Each lane for itself: racecheck does not see that one could stand for its warp."""
        when(is_held, lambda: arrive(self._ring.barriers.free + stage))


class WarpMultiplier(_Decoder):
    """By `mma.sync`, which on Hopper keeps up with memory for the fewest rows."""

    def multiply(self, first: Int32, end: Int32) -> cute.TensorSSA:
        spec, tiles = self._spec, self._spec.products * self._blocks
        codes = spec.quantization and spec.quantization.a and (spec.quantization.weights, spec.quantization.a)
        self._factors = list(map(dtype_named, codes)) if codes else [spec.dtype] * 2
        sum_type = Float32 if self._factors[0].is_floating_point else Int32
        self._chains = [cute.make_rmem_tensor(4 * tiles, sum_type) for _ in range(max(1, _FEWEST_CHAINS // tiles))]
        promoted = cute.make_rmem_tensor(4 * tiles, Float32)
        scales = None if spec.decodes else block_scales(self._ring.operands, self._ring.tile, first, end)

        def consume(_: Int32) -> None:
            has_bytes = spec.decodes and not spec.groups_per_tile
            (self._consume_bytes if has_bytes else self._consume_in_order)(stage := self._cursor.take())
            self._release(stage)
            if spec.promotes:
                promoted.store(promoted.load() + self._take_sums() * (vector_of(scales.take()) if scales else 1.0))

        for sums in (*self._chains, promoted):
            sums.fill(0)
        repeat(0, end - first, 1, consume)
        return promoted.load() if spec.promotes else self._take_sums()

    def _take_sums(self) -> cute.TensorSSA:
        total = reduce(operator.add, (each.load() for each in self._chains))
        for chain in self._chains:
            chain.fill(0)
        return total.to(Float32)

    def _consume_bytes(self, stage: Int32) -> None:
        """The order of K is free here, so a lane takes 16 neighbours from both operands, for four instructions."""
        ring, sides = self._ring, range(self._spec.products)
        for access in (self._lane % QUAD, self._lane % QUAD + QUAD):
            offsets = [byte_offset(column, access) for column in self._columns]
            weights = [[_words(ring.weights(stage, side) + each) for each in offsets] for side in sides]
            for half in range(2):
                place = self._lane // QUAD, 2 * access + half
                rows = [_words(ring.rows(stage, block, *place)) for block in range(self._blocks)]
                for side, columns in zip(sides, weights, strict=True):
                    for step in range(2):
                        words = [column[2 * half + step] for column in columns]
                        self._add(side, step, [self._decoded(word, pair) for pair in range(2) for word in words], rows)

    def _consume_in_order(self, stage: Int32) -> None:
        sides = (self._fragments(stage, side) for side in range(self._spec.products))
        for step, fragments in enumerate(zip(*sides, strict=True)):
            if step % 2 == 0:
                place = self._lane % 8, 2 * step + self._lane // 8
                rows = [load_matrices(self._ring.rows(stage, block, *place), 4) for block in range(self._blocks)]
            for side, fragment in enumerate(fragments):
                self._add(side, step % 2, fragment, rows)

    def _add(self, side: int, step: int, weights: Fragment, rows: Sequence[Sequence[Int32]]) -> None:
        """Of each block of rows this lane has the words for two steps."""
        sums = self._chains[step % len(self._chains)]
        for block, row in enumerate(rows):
            places = range(start := 4 * (side * self._blocks + block), start + 4)
            before = [sums[place] for place in places]
            after = multiply_add(self._factors, weights, row[2 * step : 2 * step + 2], before)
            for place, total in zip(places, after, strict=True):
                sums[place] = total


class WarpgroupMultiplier(_Decoder):
    """By WGMMA, which reads the rows from shared memory once for all four warps."""

    def multiply(self, first: Int32, end: Int32) -> cute.TensorSSA:
        mma, rows, sides = self._mma(), 8 * self._blocks, range(self._spec.products)
        self._rows = mma.make_fragment_B(mma.get_slice(0).partition_B(self._ring.a))
        self._sums = [cute.make_rmem_tensor(mma.partition_shape_C((CHUNK, rows)), Float32) for _ in sides]
        for each in self._sums:
            each.fill(0.0)
        repeat(0, end - first, 1, partial(self._consume, Variable(Int32(0))))
        warpgroup.wait_group(0)
        return vector_of([total for each in self._sums for total in scalars_of(each.load())])

    def _consume(self, previous: Variable, number: Int32) -> None:
        stage = self._cursor.take()
        sides = [self._fragments(stage, side) for side in range(self._spec.products)]
        steps = _FRAGMENTS_PER_GROUP // len(sides)
        for first in range(0, _STEPS, steps):
            group = [
                (step, side, self._held(next(each)))
                for step in range(first, first + steps)
                for side, each in enumerate(sides)
            ]
            warpgroup.fence()
            for step, side, weights in group:
                half, within = divmod(step, _STEPS // 2)
                rows = self._rows[None, None, within, 2 * stage + half]
                cute.gemm(self._mma(), self._sums[side], weights, rows, self._sums[side])
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            if first == 0:
                self._release(previous.get(), number > 0)
        previous.set(stage)

    def _held(self, fragment: Fragment) -> cute.Tensor:
        dtype = self._ring.operands.dtype
        registers = cute.make_rmem_tensor(self._mma().partition_shape_A((CHUNK, _MMA_K)), dtype)
        cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=Int32), 4).store(vector_of(fragment))
        return registers[None, None, 0]

    def _mma(self) -> cute.TiledMma:
        shape, majors = (CHUNK, 8 * self._blocks, _MMA_K), [OperandMajorMode.K] * 2
        op = warpgroup.MmaF16BF16Op(self._ring.operands.dtype, Float32, shape, warpgroup.OperandSource.RMEM, *majors)
        mma = cute.make_tiled_mma(cute.make_mma_atom(op))
        mma.set(warpgroup.Field.ACCUMULATE, True)
        return mma


def _words(address: Int32) -> list[Int32]:
    return scalars_of(load(in_shared(address, Int32, ACCESS_BYTES // 4)))
