"""The row kernel's last part: it quantizes the row that the threads hold. `recipe.py` has the algebra."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Float64, Int32, Int64

from fused_norm.kernels.rows import scale_terms
from fused_norm.kernels.rows.encodings import encode
from fused_norm.kernels.rows.reduce import RowReducer
from fused_norm.kernels.rows.scales import ScaleWriter
from fused_norm.kernels.rows.scaling import Factor, with_scaling
from fused_norm.kernels.rows.tile import HeldRow, RowTile
from fused_norm.kernels.tracing import in_memory, largest, over_lanes, scalars_of, select, vector_of
from fused_norm.kernels.units import WARP
from fused_norm.program.recipe import AMAX, MOST_MAXIMA, TENSOR_AMAX, Recipe, Term

_STEPS_AT_ONCE = 4


class QuantizerArguments(NamedTuple):
    """Addresses, or zero for what is absent. An input from the host is the bits of its double."""

    codes: Int64
    scales: Int64
    second_scales: Int64
    maxima: Int64
    maxima_count: Int64
    first_input: Int64
    second_input: Int64


def hold_rounded(recipe: Recipe, tile: RowTile, row: HeldRow) -> list[Float32]:
    """Rounds the row as the graph would have stored it, and returns the largest magnitude of each step."""
    for step in tile.steps:
        row[step] = scale_terms.rounded_vector(row[step], recipe.precision)
    return [reduce(largest, map(cute.math.absf, scalars_of(row[step]))) for step in tile.steps]


def store_row_amax(recipe: Recipe, args: QuantizerArguments, tile: RowTile, row: HeldRow, reducer: RowReducer) -> None:
    """The first of two stages."""
    amax = reducer.largest(reduce(largest, hold_rounded(recipe, tile, row)))
    tile.store_per_row(in_memory(args.maxima, Float32, 0, 1).iterator, amax)


class RowQuantizer:
    def __init__(self, recipe: Recipe, args: QuantizerArguments, tile: RowTile, converts_e2m1: bool) -> None:
        """Starts the loads that the recipe needs, so that they run beside the row's."""
        self._recipe, self._args, self._tile, self._converts_e2m1 = recipe, args, tile, converts_e2m1
        self._scales = ScaleWriter(recipe, (args.scales, args.second_scales), tile)
        self._leaves = {leaf: self._load(leaf) for leaf in sorted(recipe.leaves()) if leaf[0] in ("input", "host")}
        if recipe.has_two_stages:
            indices = (cutlass.min(start + tile.lane, args.maxima_count - 1) for start in range(0, MOST_MAXIMA, WARP))
            self._maxima = [in_memory(args.maxima, Float32, index, 1)[0] for index in indices]

    def store(self, row: HeldRow, reducer: RowReducer) -> None:
        recipe, tile = self._recipe, self._tile
        if recipe.has_two_stages:
            self._leaves[TENSOR_AMAX] = over_lanes(largest, reduce(largest, self._maxima), WARP)
        amaxes = hold_rounded(recipe, tile, row)
        if recipe.group == tile.width:
            factor = self._row_factor(amaxes, reducer)
            for steps in _batches(tile.steps, _STEPS_AT_ONCE):
                self._store_codes(row, dict.fromkeys(steps, factor), amaxes)
        else:
            lanes = recipe.group // tile.config.vector
            for steps in _batches(tile.steps, min(lanes, _STEPS_AT_ONCE)):
                self._store_codes(row, self._group_factors(steps, amaxes, lanes), amaxes)
        self._scales.zero_padding()

    def _load(self, leaf: Term) -> Any:
        kind, dtype, index = leaf
        argument = (self._args.first_input, self._args.second_input)[index]
        if kind == "host":
            return argument.bitcast(Float64)
        return scale_terms.held_type(dtype)(in_memory(argument, scale_terms.stored_type(dtype), 0, 1)[0])

    def _row_factor(self, amaxes: Sequence[Float32], reducer: RowReducer) -> Factor:
        known = dict(self._leaves)
        if AMAX in self._recipe.leaves():
            known[AMAX] = reducer.largest(reduce(largest, amaxes))
        self._scales.store(known, 0, self._tile.vector_index(0) == 0)
        return Factor.of(self._recipe, known)

    def _group_factors(self, steps: range, amaxes: Sequence[Float32], lanes: int) -> dict[int, Factor]:
        """A group's lanes would all compute the same scale, so each takes another step's and they exchange them."""
        tile, place = self._tile, self._tile.lane % lanes
        amax, *others = (over_lanes(largest, amaxes[step], lanes) for step in steps)
        for index, other in enumerate(others, 1):
            amax = select(place == index, other, amax)
        known = self._leaves | {AMAX: amax}
        group = tile.vector_index(steps[0] + place) // lanes
        self._scales.store(known, group, (place < len(steps)) & (group < tile.width // self._recipe.group))
        multiplier, divisor = Factor.of(self._recipe, known)
        if not others:
            return {steps[0]: Factor(multiplier, divisor)}

        def from_place(value: Float32, index: int) -> Float32:
            return cute.arch.shuffle_sync(value, tile.lane - place + index)

        return {
            step: Factor(from_place(multiplier, index), None if divisor is None else from_place(divisor, index))
            for index, step in enumerate(steps)
        }

    def _store_codes(self, row: HeldRow, factors: dict[int, Factor], amaxes: Sequence[Float32]) -> None:
        encoding = self._recipe.encoding

        def store(is_ordinary: bool) -> None:
            for step, factor in factors.items():
                scaled = [factor.apply(value, is_ordinary) for value in scalars_of(row[step])]
                self._store_words(step, encode(encoding, scaled, not is_ordinary, self._converts_e2m1))

        with_scaling(self._recipe, [(amaxes[step], factor) for step, factor in factors.items()], store)

    def _store_words(self, step: int, words: list[Int32]) -> None:
        tile, bits = self._tile, self._recipe.encoding.bits
        unit = {8: cutlass.Uint8, 16: cutlass.Uint16}.get(tile.config.vector * bits, Int32)
        row_start = in_memory(self._args.codes + tile.row * (tile.width * bits // 8), unit, 0, 1).iterator
        tile.store(row_start, step, vector_of(words))


def _batches(steps: range, size: int) -> list[range]:
    return [steps[start : start + size] for start in steps[::size]]
