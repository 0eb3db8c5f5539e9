"""Quantizes a few rows of `a` on their way into a GEMM, while the ring fills with weights.

Each block reads the whole rows for their largest magnitudes, and keeps the codes of its own part of K.
"""

from collections.abc import Sequence
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.gemm.accumulators import Operands
from fused_norm.kernels.gemm.spec import QUANTIZED_TILE_K, VECTOR
from fused_norm.kernels.instructions import larger_magnitudes
from fused_norm.kernels.rows import scale_terms
from fused_norm.kernels.rows.encodings import encode
from fused_norm.kernels.rows.scaling import Factor, with_scaling
from fused_norm.kernels.tracing import (
    in_memory,
    in_shared,
    largest,
    load,
    over_lanes,
    scalars_of,
    select,
    store_if,
    vector_of,
    widened,
)
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div
from fused_norm.program.recipe import AMAX, TENSOR_AMAX, name_of

_WARPS = 4
_THREADS = _WARPS * WARP
_LANES_PER_TILE = QUANTIZED_TILE_K // VECTOR
_MOST_EARLY_VECTORS = 16  # that wait in registers while the maxima are found

Words = list[Int32]


class QuantizedRows:
    """The four warps that multiply do this first."""

    def __init__(self, operands: Operands, codes: Int32, first: Int32, end: Int32) -> None:
        """`codes` is the address of a tile for each of the k-tiles from `first` to `end`."""
        spec, quantization = operands.spec, operands.spec.quantization
        assert quantization is not None and quantization.recipe is not None and operands.own_scales is not None
        self._operands, self._spec, self._codes, self._first, self._end = operands, spec, codes, first, end
        self._recipe, self._rows, self._is_grouped = quantization.recipe, range(quantization.rows), quantization.group
        self._thread, self._scales = cute.arch.thread_idx()[0], operands.own_scales
        self._steps = range(0, operands.config.k_tiles_per_block(spec) * _LANES_PER_TILE, _THREADS)

    def store(self) -> None:
        operands, rows = self._operands, self._rows
        statistics = [operands.load_statistics(Int64(row), WARP) for row in rows if self._spec.scales_rows]
        early = [self._own_vectors(row) for row in rows[: _MOST_EARLY_VECTORS // len(self._steps)]]
        amaxes = [] if self._is_grouped else self._row_amaxes()
        rstds: list[Float32 | None] = [operands.rstd(each, WARP) for each in statistics] or [None] * len(rows)
        amaxes = [self._normalised(vector_of([amax]), rstd)[0] for amax, rstd in zip(amaxes, rstds, strict=False)]
        for row, rstd in zip(rows, rstds, strict=True):
            vectors = early[row] if row < len(early) else self._own_vectors(row)
            if self._is_grouped:
                self._store_groups(row, vectors, rstd)
            else:
                factor = self._factor(amaxes[row], reduce(largest, amaxes), row, Int32(0), self._thread == 0)
                self._store_codes(row, vectors, rstd, [factor] * len(vectors), [(amaxes[row], factor)])
        cute.arch.fence_view_async_shared()
        self._wait_for_all()

    def _row_amaxes(self) -> list[Float32]:
        """Before rstd. Rounding keeps the order, so the largest is the same after it."""
        maxima = self._scales + self._operands.config.tile_m * self._spec.k_tiles
        for row in self._rows:
            starts = range(0, ceil_div(self._spec.k, VECTOR), _THREADS)
            amax = self._amax([word for start in starts for word in self._load(row, start + self._thread)], WARP)
            place = cute.make_tensor(maxima + (row * _WARPS + self._thread // WARP), 1)
            store_if(self._thread % WARP == 0, place, vector_of([amax]))
        self._wait_for_all()
        return [
            reduce(largest, scalars_of(load(cute.make_tensor(maxima + row * _WARPS, _WARPS)))) for row in self._rows
        ]

    def _store_groups(self, row: int, vectors: Sequence[Words], rstd: Float32 | None) -> None:
        scaled = []
        for step, words in zip(self._steps, vectors, strict=True):
            amax = self._normalised(vector_of([self._amax(words, _LANES_PER_TILE)]), rstd)[0]
            k_tile = self._first + (step + self._thread) // _LANES_PER_TILE
            stores = (self._thread % _LANES_PER_TILE == 0) & (k_tile < self._end)
            scaled.append((amax, self._factor(amax, amax, row, k_tile, stores)))
        self._store_codes(row, vectors, rstd, [factor for _, factor in scaled], scaled)

    def _factor(self, amax: Float32, of_all: Float32, row: int, k_tile: Int32, stores: cutlass.Boolean) -> Factor:
        known, ((term, _),) = {AMAX: amax, TENSOR_AMAX: of_all}, self._recipe.scales
        place = cute.make_tensor(self._scales + (row * self._spec.k_tiles + k_tile), 1)
        store_if(stores, place, vector_of([Float32(scale_terms.evaluate(term, known))]))
        return Factor.of(self._recipe, known)

    def _store_codes(
        self,
        row: int,
        vectors: Sequence[Words],
        rstd: Float32 | None,
        factors: Sequence[Factor],
        extremes: Sequence[tuple[Float32, Factor]],
    ) -> None:
        def store(is_ordinary: bool) -> None:
            for step, words, factor in zip(self._steps, vectors, factors, strict=True):
                values = self._normalised(self._values(words), rstd)
                scaled = list(map(partial(factor.apply, is_ordinary=is_ordinary), values))
                self._store_vector(row, step + self._thread, encode(self._recipe.encoding, scaled, True, False))

        with_scaling(self._recipe, extremes, store)

    def _store_vector(self, row: int, vector: Int32, codes: Words) -> None:
        """In the 128-byte swizzle. Past the end of K they are zeros, like the weights."""
        slot, within = vector // _LANES_PER_TILE, vector % _LANES_PER_TILE
        if self._spec.k % QUANTIZED_TILE_K:
            has_k = (self._first * _LANES_PER_TILE + vector) * VECTOR < self._spec.k
            codes = [select(has_k, word, Int32(0)) for word in codes]
        tile_row = (slot * self._operands.config.tile_m + row) * QUANTIZED_TILE_K
        address = self._codes + tile_row + ((within // 2) ^ (row % 8)) * ACCESS_BYTES + within % 2 * VECTOR
        store_if(self._first + slot < self._end, in_shared(address, Int32, len(codes)), vector_of(codes))

    def _own_vectors(self, row: int) -> list[Words]:
        return [self._load(row, self._first * _LANES_PER_TILE + step + self._thread) for step in self._steps]

    def _load(self, row: int, vector: Int32) -> Words:
        """Past the end it repeats the last."""
        (address, stride), within = self._operands.args.a, cutlass.min(vector, self._spec.k // VECTOR - 1)
        return scalars_of(load(in_memory(address + 2 * row * stride, Int32, 4 * within, 4)))

    def _amax(self, words: Words, lanes: int) -> Float32:
        pair = self._values([reduce(partial(larger_magnitudes, self._spec.dtype), words)])
        return over_lanes(largest, largest(*map(cute.math.absf, scalars_of(pair))), lanes)

    def _values(self, words: Words) -> cute.TensorSSA:
        return widened(vector_of(words).bitcast(self._operands.dtype))

    def _normalised(self, values: cute.TensorSSA, rstd: Float32 | None) -> list[Float32]:
        """Rounded, as the norm's output was before the graph quantized it."""
        dtype = name_of(self._spec.dtype)
        return scalars_of(values if rstd is None else scale_terms.rounded_vector(values * rstd, dtype))

    def _wait_for_all(self) -> None:
        cute.arch.barrier(barrier_id=1, number_of_threads=_THREADS)
