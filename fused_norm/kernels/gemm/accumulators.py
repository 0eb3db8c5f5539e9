"""What a GEMM applies to its sums before it rounds them: alpha, any scales, the rows' mean, and the bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from fused_norm.kernels.gemm.arguments import GemmArguments, Input
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import CHUNK, VECTOR, GemmSpec
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.pointwise_math import spread
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    Variable,
    in_memory,
    inverse_root,
    load,
    operand_type,
    scalars_of,
    select,
    sum_over_lanes,
    vector_of,
    widened,
)
from fused_norm.kernels.units import WARP

QUAD = 4  # lanes that share a row of accumulators
LANES_PER_ROW = CHUNK // VECTOR  # that share a row of vectors


def load_scale(scales: Input, dtype: str, first: Any, second: Any) -> Float32:
    address, first_stride, second_stride = scales
    return Float32(in_memory(address, operand_type(dtype), first * first_stride + second * second_stride, 1)[0])


@dataclass(frozen=True)
class Operands:
    spec: GemmSpec
    config: GemmConfig
    args: GemmArguments
    warp_row: Int32  # the first of this warp's rows within a tile
    own_scales: cute.Pointer | None = None  # of the rows that it quantizes itself

    @property
    def dtype(self) -> Any:
        return ELEMENT_TYPES[self.spec.dtype]

    def width(self, tile: Tile) -> Int32:
        return tile.pick([Int32(width) for width in self.spec.ns])

    def place(
        self, tile: Tile, row_index: int, row: Int32, column: Int32, row_limit: Int32, is_last_chunk: bool = True
    ) -> "Place":
        has_column = Boolean(True)
        if any(width % self.config.output_n(self.spec) for width in self.spec.ns):
            has_column = column < self.width(tile)
            column = cutlass.min(column, self.width(tile) - VECTOR)
        last_row = Int64(cutlass.min(row, self.args.rows - 1))
        return Place(tile, row_index, is_last_chunk, last_row, column, row < row_limit, has_column)

    def load_statistics(self, row: Int64, lanes: int) -> list[Float32]:
        """This lane's share of a row's, among a group of `lanes`."""
        count, lane = self.spec.partials or 1, cute.arch.lane_idx() % lanes
        columns = [cutlass.min(first + lane, count - 1) for first in range(0, count, lanes)]
        return [in_memory(self.args.statistics[0], Float32, row * count + column, 1)[0] for column in columns]

    def rstd(self, loaded: list[Float32], lanes: int) -> Float32:
        spec, args = self.spec, self.args
        if spec.reads_rstd:
            return loaded[0]
        *whole, last = loaded
        last = select(len(whole) * lanes + cute.arch.lane_idx() % lanes < spec.partials, last, Float32(0.0))
        return inverse_root(sum_over_lanes(sum(whole, last), lanes) * args.moment_scale, args.eps, spec.eps_is_floor)

    def bias(self, tile: Tile, product: int, skipped: int = 0) -> Int64:
        return self.of_tile(tile, [each[:1] for each in self.args.biases[skipped:]], product)[0]

    def of_tile(self, tile: Tile, inputs: Sequence[Input], product: int) -> list[Int64]:
        """Of one input for each weight."""
        return [tile.pick(choices) for choices in zip(*inputs[product :: self.spec.products], strict=True)]

    def weight_scale(self, tile: Tile, product: int, column: Int32, k_tile: Any = 0) -> Float32:
        quantization = self.spec.quantization
        assert quantization is not None
        scales = self.of_tile(tile, self.args.scales, product)
        return load_scale(scales, quantization.scale_dtype, k_tile, column // (quantization.span or 1))

    def a_scale(self, row: Int64, k_tile: Any = 0) -> Float32:
        quantization = self.spec.quantization
        assert quantization is not None
        if self.own_scales is not None:
            return cute.make_tensor(self.own_scales + (Int32(row) * self.spec.k_tiles + k_tile), 1)[0]
        return load_scale(self.args.a_scales, quantization.a_scale_dtype, row, k_tile)

    def column_pairs(self, tile: Tile) -> list[tuple[int, Int32]]:
        """One for this lane in each chunk of accumulators: its product, and its number within that."""
        last, firsts = self.width(tile) // 2 - 1, range(0, self.config.output_n(self.spec) // 2, WARP)
        pairs = [cutlass.min(tile.column // 2 + first + cute.arch.lane_idx(), last) for first in firsts]
        return [(product, pair) for product in range(self.spec.products) for pair in pairs]

    def biased(self, values: cute.TensorSSA, bias: cute.TensorSSA) -> cute.TensorSSA:
        """Left to itself, the compiler fuses alpha's product into the add in one main loop and beta's in the other."""
        pairs = zip(scalars_of(values), scalars_of(bias.to(Float32)), strict=True)
        return vector_of([cute.math.fma(each, self.args.beta, value) for value, each in pairs])

    def accumulator_rows(self, tile: Tile) -> list[Int64]:
        """This thread's two. One past the end stands for the last, which keeps loads free of branches."""
        upper = tile.row + self.warp_row + cute.arch.lane_idx() // QUAD
        return [Int64(cutlass.min(row, self.args.rows - 1)) for row in (upper, upper + 8)]


class AccumulatorPart:
    """Acts before the product is rounded, while the tensor cores wait. Its loads are chores of the main loop."""

    steps_after_late_fetch = 4  # of the tile before

    def __init__(self, operands: Operands, tile: Tile) -> None:
        self.operands, self.tile = operands, tile

    def fetch(self) -> None:
        """Starts its loads."""

    def prepare(self) -> None:
        """A few k-tiles later, when they have arrived."""

    def fetch_late(self) -> None:
        """Starts loads into the registers that the tile before has left."""

    def share(self, scratch: cute.Pointer) -> None:
        """Just before `apply`, when the warp has shared memory to spare for two words a column."""

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        """`values` are this thread's in a block of 8 columns: a pair in its upper row, then one in its lower."""
        raise NotImplementedError


class RowScale(AccumulatorPart):
    def fetch(self) -> None:
        self._loaded = [self.operands.load_statistics(row, QUAD) for row in self.operands.accumulator_rows(self.tile)]

    def prepare(self) -> None:
        upper, lower = (self.operands.rstd(row, QUAD) * self.operands.args.alpha for row in self._loaded)
        self._scales = vector_of([upper, upper, lower, lower])

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        return values * self._scales


class Alpha(AccumulatorPart):
    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        return values * self.operands.args.alpha


class SharedColumns(AccumulatorPart):
    """Has fp32 numbers for each column, which would take too many shuffles, and so lie in shared memory."""

    _pairs: Sequence[Sequence[Any]]  # for each of `column_pairs`, what was loaded: numbers, or vectors of them

    def share(self, scratch: cute.Pointer) -> None:
        words, lane = cute.recast_ptr(scratch, dtype=Float32), cute.arch.lane_idx()
        pairs = [[number for each in pair for number in scalars_of(spread(each, 1))] for pair in self._pairs]
        count = self._count = len(pairs[0])
        self._own, written = ((words + count * each).align(4 * count) for each in (lane % QUAD, lane))
        cute.arch.sync_warp()
        for chunk, pair in enumerate(pairs):
            cute.make_tensor(written + count * WARP * chunk, count).store(vector_of(pair))
        cute.arch.sync_warp()

    def _numbers(self, block: int) -> list[Float32]:
        """Of this thread's pair of columns."""
        return scalars_of(load(cute.make_tensor(self._own + self._count * QUAD * block, self._count)))


class CodeScales(SharedColumns):
    """Of quantized rows and columns."""

    steps_after_late_fetch = 2  # any sooner, and the widest tile spills

    def fetch_late(self) -> None:
        operands, tile = self.operands, self.tile
        upper, lower = map(operands.a_scale, operands.accumulator_rows(tile))
        self._rows = [upper, upper, lower, lower]
        self._pairs = [
            [operands.weight_scale(tile, product, 2 * pair + each) for each in range(2)]
            for product, pair in operands.column_pairs(tile)
        ]

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        return values * vector_of(self._numbers(block) * 2) * vector_of(self._rows)


class BlockScales:
    """Those that change with each k-tile. They are loaded one k-tile ahead."""

    def __init__(self, operands: Operands, tile: Tile, first: Int32, end: Int32) -> None:
        self._operands, self._tile, self._last, self._k_tile = operands, tile, end - 1, Variable(first)
        self._rows = operands.accumulator_rows(tile)
        if operands.config.is_skinny:
            upper = tile.row + 2 * (cute.arch.lane_idx() % QUAD)
            rows = (upper + first + each for first in range(0, operands.config.tile_m, 8) for each in range(2))
            self._rows = [Int64(cutlass.min(row, operands.args.rows - 1)) for row in rows]
        self._ahead = cute.make_rmem_tensor(len(self._rows) + operands.spec.products, Float32)
        self._load(first)

    def take(self) -> list[Float32]:
        """For each of this thread's accumulators."""
        config, loaded = self._operands.config, scalars_of(self._ahead.load())
        self._k_tile.set(following := cutlass.min(self._k_tile.get() + 1, self._last))
        self._load(following)
        rows, weights = loaded[: len(self._rows)], loaded[len(self._rows) :]
        if config.is_skinny:
            order = [first + each % 2 for first in range(0, len(rows), 2) for each in range(4)]
        else:
            order = [0, 0, 1, 1] * (config.output_n(self._operands.spec) // 8)
        return [rows[row] * weight for weight in weights for row in order]

    def _load(self, k_tile: Int32) -> None:
        operands, tile = self._operands, self._tile
        weights = (operands.weight_scale(tile, each, tile.column, k_tile) for each in range(operands.spec.products))
        self._ahead.store(vector_of([*(operands.a_scale(row, k_tile) for row in self._rows), *weights]))


def block_scales(operands: Operands, tile: Tile, first: Int32, end: Int32) -> BlockScales | None:
    quantization = operands.spec.quantization
    return BlockScales(operands, tile, first, end) if quantization and quantization.group else None


class Bias(AccumulatorPart):
    """Each lane holds one pair of every chunk's columns, and hands it to the lanes that need it."""

    def fetch(self) -> None:
        operands, tile = self.operands, self.tile
        self._pairs = [
            in_memory(operands.bias(tile, product), Int32, pair, 1)[0] for product, pair in operands.column_pairs(tile)
        ]

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        chunk, holder = divmod(block * QUAD, WARP)
        pair = Int32(cute.arch.shuffle_sync(self._pairs[chunk], holder + cute.arch.lane_idx() % QUAD))
        both_rows = cute.make_rmem_tensor(2, Int32)
        both_rows.fill(pair)
        return self.operands.biased(values, cute.recast_tensor(both_rows, self.operands.dtype).load())


class Centering(SharedColumns):
    """A deferred LayerNorm. A pair of columns has its two biases, and then its two sums."""

    def fetch_late(self) -> None:
        operands, tile = self.operands, self.tile
        statistics, weights = operands.args.statistics[0], len(operands.spec.weight_ns)
        self._rows = [load(in_memory(statistics, Float32, 2 * row, 2)) for row in operands.accumulator_rows(tile)]
        self._pairs = [
            [load(in_memory(operands.bias(tile, product, skipped), Float32, 2 * pair, 2)) for skipped in (0, weights)]
            for product, pair in operands.column_pairs(tile)
        ]

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        terms, fma = self._numbers(block), cute.math.fma
        return vector_of(
            [
                fma(fma(-mean, terms[2 + column], values[2 * row + column]), rstd, terms[column])
                for row, (rstd, mean) in enumerate(map(scalars_of, self._rows))
                for column in range(2)
            ]
        )


class Addend(AccumulatorPart):
    """`addmm` rounds once, so its matrix cannot wait for the vectors as a residual does."""

    def apply(self, values: cute.TensorSSA, block: int) -> cute.TensorSSA:
        operands, ((address, stride),) = self.operands, self.operands.args.biases
        column = self.tile.column + 8 * block + 2 * (cute.arch.lane_idx() % QUAD)
        column = cutlass.min(column, operands.width(self.tile) - 2)
        upper, lower = (
            load(in_memory(address, operands.dtype, row * stride + column, 2)).to(Float32)
            for row in operands.accumulator_rows(self.tile)
        )
        return operands.biased(values, vector_of([upper[0], upper[1], lower[0], lower[1]]))


@dataclass(frozen=True)
class Place:
    """Where one of this thread's vectors lies. Past an edge, `row` and `column` are those of the last vector."""

    tile: Tile
    row_index: int  # among this thread's rows
    is_last_chunk: bool
    row: Int64
    column: Int32
    has_row: Boolean
    has_column: Boolean


class FinishSums:
    """In place of the accumulator parts, where blocks split K and their sums meet as vectors."""

    def __init__(self, operands: Operands, place: Place) -> None:
        """All its places have the same columns."""
        self._operands, spec = operands, operands.spec
        self._column_scales = [
            [operands.weight_scale(place.tile, product, place.column + each) for each in range(VECTOR)]
            for product in range(spec.products * spec.scales_sums)
        ]

    def fetch(self, place: Place) -> tuple[Any, ...]:
        operands, spec, args = self._operands, self._operands.spec, self._operands.args
        offset = place.row * args.biases[0][1] + place.column if spec.addend else place.column
        addresses = [operands.bias(place.tile, product) for product in range(spec.products) if args.biases]
        has_rstd = spec.scales_rows and not spec.quantizes_rows
        statistics = operands.load_statistics(place.row, LANES_PER_ROW) if has_rstd else None
        a_scale = operands.a_scale(place.row) if spec.scales_sums and not spec.decodes else None
        return statistics, a_scale, [load(in_memory(address, operands.dtype, offset, VECTOR)) for address in addresses]

    def apply(self, sides: list[cute.TensorSSA], fetched: tuple[Any, ...]) -> list[cute.TensorSSA]:
        operands, (statistics, a_scale, biases) = self._operands, fetched
        if self._column_scales:
            sides = [each * vector_of(scales) for each, scales in zip(sides, self._column_scales, strict=True)]
        if a_scale is not None:
            sides = [each * a_scale for each in sides]
        if statistics or operands.spec.has_alpha:
            scale = (
                operands.rstd(statistics, LANES_PER_ROW) * operands.args.alpha if statistics else operands.args.alpha
            )
            sides = [each * scale for each in sides]
        if biases:
            sides = list(map(operands.biased, sides, biases))
        return [widened(each.to(operands.dtype)) for each in sides]


def accumulator_parts(operands: Operands, tile: Tile) -> list[AccumulatorPart]:
    spec = operands.spec
    wanted = {
        CodeScales: spec.scales_sums,
        Centering: spec.centers,
        RowScale: spec.scales_rows and not spec.centers,
        Alpha: spec.has_alpha and not spec.scales_rows,
        Bias: spec.bias,
        Addend: spec.addend,
    }
    return [part(operands, tile) for part, is_wanted in wanted.items() if is_wanted]
