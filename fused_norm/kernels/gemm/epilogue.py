"""Runs a pointwise program on a GEMM's rounded products, for one vector of a row at a time."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int64, Uint32

from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, Operands, Place
from fused_norm.kernels.gemm.merge_powers import LOWEST, merged_powers
from fused_norm.kernels.gemm.spec import VECTOR
from fused_norm.kernels.instructions import exp, larger
from fused_norm.kernels.overlap import prefetch
from fused_norm.kernels.pointwise_math import apply_pointwise, spread
from fused_norm.kernels.rows.scale_terms import rounded_vector
from fused_norm.kernels.tracing import (
    in_memory,
    largest,
    load,
    operand_type,
    over_lanes,
    scalars_of,
    select,
    store_if,
    vector_of,
    widened,
)
from fused_norm.program.ir import PARTIALS


class Epilogue:
    """For one tile. Its places come row after row within a chunk of columns, and chunk after chunk."""

    def __init__(self, operands: Operands) -> None:
        self._operands, self._spec, self._args = operands, operands.spec, operands.args
        self._latest: dict[int, cute.TensorSSA] = {}
        self._totals: dict[tuple[int, str], Float32] = {}
        self._pivots: dict[int, Float32] = {}
        self._powers_so_far: dict[int, Any] = {}

    def warm(self, place: Place) -> None:
        """Brings what all rows share into L2, which is safe while the kernel before still runs."""
        for number, operand in enumerate(self._spec.loaded):
            if operand.rows == "none" and operand.has_columns:
                prefetch(self._source(number, place))

    def fetch(self, place: Place) -> list[cute.TensorSSA]:
        """Starts the loads that `run` will need a little later."""
        for number, operand in enumerate(self._spec.loaded):
            if operand.rows != "none" or place.row_index == 0:
                self._latest[number] = load(self._source(number, place))
        return list(self._latest.values())

    def run(self, products: Sequence[cute.TensorSSA], place: Place, fetched: Sequence[cute.TensorSSA]) -> None:
        program, outputs = self._spec.epilogue, len(self._spec.ns)

        @functools.cache
        def value(step: int) -> Any:
            op, arguments, parameter = program.steps[step]
            if op == "load" and parameter < len(products):
                return products[parameter]
            if op == "load":
                values = widened(fetched[parameter - len(products)])
                return values if program.operands[parameter].has_columns else Float32(values[0])
            if op == "scalar":
                return self._args.scalars[parameter]
            if op == "round":
                return rounded_vector(spread(value(arguments[0]), VECTOR), parameter)
            return apply_pointwise(op, *map(value, arguments))

        for number, (step, dtype) in enumerate(program.stores):
            address = place.tile.pick(self._args.outputs[number * outputs :][:outputs])
            if (op := program.steps[step].op) in PARTIALS:
                values = spread(value(*program.steps[step].arguments), VECTOR)
                self._store_partials(getattr(self, f"_{op}")(values, place), address, place)
            else:
                offset = place.row * (self._spec.output_stride or self._operands.width(place.tile)) + place.column
                destination = in_memory(address, operand_type(dtype), offset, VECTOR)
                store_if(place.has_row & place.has_column, destination, spread(value(step), VECTOR))

    def _source(self, number: int, place: Place) -> cute.Tensor:
        operand, (address, *strides) = self._spec.loaded[number], self._args.loaded[number]
        coordinates = [place.row]
        if operand.rows not in ("none", "each"):
            group = Int64(Uint32(place.row) // Uint32(self._args.period))
            within = place.row - group * self._args.period
            coordinates = [within] if operand.rows == "periodic" else [group, within]
        start = sum(coordinate * stride for coordinate, stride in zip(coordinates, strides, strict=False))
        column, count = (place.column, VECTOR) if operand.has_columns else (0, 1)
        return in_memory(address, operand_type(operand.dtype), start + column, count)

    def _sum(self, values: cute.TensorSSA, place: Place) -> list[Float32]:
        return self._sum_over_tile("sum", values, place)

    def _powers(self, values: cute.TensorSSA, place: Place) -> list[Float32]:
        """The maximum is kept finite, so that a run of -inf adds nothing."""
        scalars, (before, total) = scalars_of(values), self._powers_so_far.get(place.row_index, (Float32(LOWEST), None))
        maximum = select(place.has_column, functools.reduce(larger, scalars, before), before)
        own = select(place.has_column, sum(exp(each - maximum) for each in scalars), Float32(0.0))
        total = own if total is None else total * exp(before - maximum) + own
        self._powers_so_far[place.row_index] = maximum, total
        return merged_powers(maximum, total, LANES_PER_ROW) if place.is_last_chunk else []

    def _squares(self, values: cute.TensorSSA, place: Place) -> list[Float32]:
        return self._sum_over_tile("squares", values * values, place)

    def _amax(self, values: cute.TensorSSA, place: Place) -> list[Float32]:
        own = functools.reduce(largest, map(cute.math.absf, scalars_of(values)))
        return self._over_tile("amax", largest, own, place)

    def _moments(self, values: cute.TensorSSA, place: Place) -> list[Float32]:
        """Measured from the row's first value in this tile, so that a row far from zero keeps its digits."""
        if place.row_index not in self._pivots:
            leader = cute.arch.lane_idx() // LANES_PER_ROW * LANES_PER_ROW
            self._pivots[place.row_index] = Float32(cute.arch.shuffle_sync(Float32(values[0]), leader))
        offsets = values - (pivot := self._pivots[place.row_index])
        sums = [*self._sum_over_tile("offsets", offsets, place), *self._squares(offsets, place)]
        if not sums:
            return []
        *_, last = widths = self._operands.config.tile_widths(self._spec)
        shift = sums[0] * select(place.tile.column_tile == len(widths) - 1, Float32(1 / last), Float32(1 / widths[0]))
        return [pivot + shift, sums[1] - sums[0] * shift]

    def _sum_over_tile(self, name: str, values: cute.TensorSSA, place: Place) -> list[Float32]:
        return self._over_tile(name, operator.add, Float32(values.reduce(cute.ReductionOp.ADD, 0.0, 0)), place)

    def _over_tile(self, name: str, combine: Callable[..., Float32], own: Float32, place: Place) -> list[Float32]:
        """Empty until the row's last chunk."""
        key, own = (place.row_index, name), select(place.has_column, own, Float32(0.0))
        total = self._totals[key] = combine(own, self._totals[key]) if key in self._totals else own
        return [over_lanes(combine, total, LANES_PER_ROW)] if place.is_last_chunk else []

    def _store_partials(self, partials: list[Float32], address: Int64, place: Place) -> None:
        if count := len(partials):
            (tiles,) = self._operands.config.column_tiles(self._spec)
            destination = in_memory(address, Float32, (place.row * tiles + place.tile.column_tile) * count, count)
            store_if(place.has_row & (cute.arch.lane_idx() % LANES_PER_ROW == 0), destination, vector_of(partials))
