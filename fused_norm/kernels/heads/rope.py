"""RMSNorm of each head, then RoPE. In fp32, rounding only what it stores:

n = x * rsqrt(mean(x^2) + eps) * (weight + weight_offset)
y = n * cos + turned(n) * sin, where turned takes each pair (a, b) to (-b, a); columns past the rotation stay n

Tokens have two dimensions. Every stride is free, and a head may be stored several times, for grouped-query attention.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from fused_norm.kernels.heads.config import HEADS_PER_THREAD, RopeSpec
from fused_norm.kernels.overlap import can_overlap, let_next_start, prefetch, wait_for_previous
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    in_memory,
    inverse_root,
    load,
    repeat,
    scalars_of,
    select,
    store_if,
    sum_over_lanes,
    vector_of,
    when,
    widened,
    zeros_of,
)

_THREADS = 128


class HeadArguments(NamedTuple):
    """One tensor. Each tuple is an address, then strides: of the tokens' dimensions, of the heads and of the copies."""

    x: tuple[Int64, Int64, Int64, Int64]
    y: tuple[Int64, Int64, Int64, Int64, Int64]
    rstd: tuple[Int64, Int64, Int64, Int64]
    weight: Int64
    count: Int32
    copies: Int32


class RopeArguments(NamedTuple):
    tensors: tuple[HeadArguments, HeadArguments]
    cos: tuple[Int64, Int64, Int64]
    sin: tuple[Int64, Int64, Int64]
    inner_tokens: Int32
    units_per_token: Int32  # a unit is the heads that one group of lanes takes
    units: Int64
    eps: Float32
    weight_offset: Float32


class Rope:
    def __init__(self, spec: RopeSpec) -> None:
        self.spec = spec

    def example_arguments(self) -> tuple[Any, ...]:
        return zeros_of(RopeArguments), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, args: RopeArguments, stream: CUstream) -> None:
        blocks = Int32((args.units - 1) // (_THREADS // self.spec.lanes) + 1)
        self.kernel(args).launch(grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap())

    @cute.kernel
    def kernel(self, args: RopeArguments) -> None:
        _Share(self.spec, args).run()


class _Share:
    """One thread's. Past an edge it loads the last head or column again, and stores nothing."""

    def __init__(self, spec: RopeSpec, args: RopeArguments) -> None:
        self._spec, self._args = spec, args
        thread, half = cute.arch.thread_idx()[0], spec.rotation.columns // 2
        own_unit = Int64(cute.arch.block_idx()[0]) * (_THREADS // spec.lanes) + thread // spec.lanes
        token, unit = _divide(Uint32(cutlass.min(own_unit, args.units - 1)), args.units_per_token)
        self._token = tuple(map(Int64, _divide(token, args.inner_tokens)))

        self._heads, self._first_head = args.tensors[0], Int32(unit) * HEADS_PER_THREAD
        if spec.count > 1:
            taken = (self._heads.count + HEADS_PER_THREAD - 1) // HEADS_PER_THREAD * HEADS_PER_THREAD
            is_second = self._first_head >= taken
            self._heads = HeadArguments(*_picked(is_second, args.tensors[1], self._heads))
            self._first_head -= select(is_second, taken, Int32(0))

        self._lane = thread % spec.lanes
        self._has_columns = self._lane < spec.busy_lanes if spec.busy_lanes < spec.lanes else Boolean(True)
        self._is_inside = (own_unit < args.units) & self._has_columns
        start = cutlass.min(self._lane, spec.busy_lanes - 1) * spec.vector
        self._turns = start < half if spec.rotation.columns < spec.width else Boolean(True)
        self._table_column = select(self._turns, start, Int32(0))
        self._columns = [
            select(self._turns, start, start + half),
            select(self._turns, start + half, start + spec.width // 2),
        ]

    def run(self) -> None:
        spec, heads = self._spec, self._heads
        weights = [self._vector(heads.weight, spec.weight, column) for column in self._columns if spec.weight]
        # If every token's threads asked, they would queue at one slice of L2.
        when(self._token[0] + self._token[1] == 0, lambda: list(map(prefetch, weights)))
        wait_for_previous()
        let_next_start()

        own_heads = [self._first_head + index for index in range(HEADS_PER_THREAD)]
        starts = [self._offset(heads.x, cutlass.min(head, heads.count - 1)) for head in own_heads]
        loaded = [[load(self._vector(heads.x[0], spec.x, start + each)) for each in self._columns] for start in starts]
        cos, sin = self._table(self._args.cos), self._table(self._args.sin)
        gammas = [widened(load(weight)) + self._args.weight_offset for weight in weights] or [1.0, 1.0]

        for head, vectors in zip(own_heads, loaded, strict=True):
            xs = list(map(widened, vectors))
            squares = Float32((xs[0] * xs[0] + xs[1] * xs[1]).reduce(cute.ReductionOp.ADD, 0.0, 0))
            moment = sum_over_lanes(select(self._has_columns, squares, Float32(0.0)), spec.lanes) * (1 / spec.width)
            rstd = inverse_root(moment, self._args.eps, spec.eps_is_floor)
            normalised = [x * rstd * gamma for x, gamma in zip(xs, gammas, strict=True)]
            self._store(head, self._rotated(normalised, cos, sin), rstd)

    def _table(self, table: Sequence[Int64]) -> list[cute.TensorSSA]:
        """Its entries for each of this thread's columns."""
        spec, rotation, start = self._spec, self._spec.rotation, self._offset(table)
        columns = self._table_column, self._table_column + rotation.columns // 2
        if not rotation.has_angle_per_pair:
            return [widened(load(self._vector(table[0], spec.tables, start + column))) for column in columns]
        if not rotation.interleaved:
            return [widened(load(self._vector(table[0], spec.tables, start + columns[0])))] * 2
        dtype, count = ELEMENT_TYPES[spec.tables], spec.vector // 2
        angles = (widened(load(in_memory(table[0], dtype, start + column // 2, count))) for column in columns)
        return [vector_of([each[index // 2] for index in range(spec.vector)]) for each in angles]

    def _rotated(self, halves: list[Any], cos: list[Any], sin: list[Any]) -> list[cute.TensorSSA]:
        turned = [-halves[1], halves[0]]
        if self._spec.rotation.interleaved:
            pairs = (zip(each[::2], each[1::2], strict=True) for each in map(scalars_of, halves))
            turned = [vector_of([entry for a, b in each for entry in (-b, a)]) for each in pairs]
        rotated = [n * c + t * s for n, t, c, s in zip(halves, turned, cos, sin, strict=True)]
        return [vector_of(_picked(self._turns, *map(scalars_of, pair))) for pair in zip(rotated, halves, strict=True)]

    def _store(self, head: Int32, halves: list[cute.TensorSSA], rstd: Float32) -> None:
        spec, heads = self._spec, self._heads
        is_stored, start = self._is_inside & (head < heads.count), self._offset(heads.y, head)
        rounded = [values.to(ELEMENT_TYPES[spec.y]) for values in halves]

        def store_copy(copy: Int32) -> None:
            for column, values in zip(self._columns, rounded, strict=True):
                store_if(is_stored, self._vector(heads.y[0], spec.y, start + copy * heads.y[-1] + column), values)

        store_copy(Int32(0))
        repeat(1, heads.copies, 1, store_copy)
        if spec.save_rstd:
            saved = in_memory(heads.rstd[0], Float32, self._offset(heads.rstd, head), 1)
            store_if(is_stored & (self._lane == 0), saved, vector_of([rstd]))

    def _offset(self, tensor: Sequence[Int64], *head: Int32) -> Int64:
        return sum(Int64(index) * stride for index, stride in zip((*self._token, *head), tensor[1:], strict=False))

    def _vector(self, address: Int64, dtype: Any, offset: Any) -> cute.Tensor:
        return in_memory(address, ELEMENT_TYPES[dtype], offset, self._spec.vector)


def _divide(index: Uint32, size: Int32) -> tuple[Uint32, Uint32]:
    quotient = index // Uint32(size)
    return quotient, index - quotient * Uint32(size)


def _picked(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    if isinstance(chosen, Sequence):
        return [_picked(condition, *pair) for pair in zip(chosen, otherwise, strict=True)]
    return select(condition, chosen, otherwise)


Rope.kernel.set_name_prefix("fused_norm_rope", remove_cutlass_symbol=True, keep_mangled_name=False)
