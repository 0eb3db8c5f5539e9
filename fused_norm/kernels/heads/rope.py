"""RMSNorm of each head, then RoPE. In fp32, rounding only what it stores:

n = x * rsqrt(mean(x^2) + eps) * (weight + weight_offset)
y = n * cos + turned(n) * sin, where turned takes each pair (a, b) to (-b, a); columns past the rotation stay n

Tokens have two dimensions. Every stride is free, and a head may be stored several times, for grouped-query attention.
Keys may go to a cache instead, and then the values go there too, as they are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32

from fused_norm.kernels.heads.config import HEADS_PER_THREAD, RopeSpec
from fused_norm.kernels.heads.lane import Halves, HeadLane
from fused_norm.kernels.heads.positions import Positions
from fused_norm.kernels.overlap import can_overlap, let_next_start, prefetch, wait_for_previous
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    in_memory,
    load,
    picked,
    repeat,
    scalars_of,
    select,
    store_if,
    vector_of,
    when,
    widened,
    zeros_of,
)

_THREADS = 128
_VALUES = 2  # their place among the tensors


class HeadArguments(NamedTuple):
    """One tensor. Each tuple is an address, then strides: of the tokens' dimensions, of the heads and of the copies."""

    x: tuple[Int64, Int64, Int64, Int64]
    y: tuple[Int64, Int64, Int64, Int64, Int64]
    rstd: tuple[Int64, Int64, Int64, Int64]
    weight: Int64
    count: Int32
    copies: Int32


class RopeArguments(NamedTuple):
    tensors: tuple[HeadArguments, HeadArguments, HeadArguments]
    cos: tuple[Int64, Int64, Int64]
    sin: tuple[Int64, Int64, Int64]
    positions: Positions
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
        thread = cute.arch.thread_idx()[0]
        own_unit = Int64(cute.arch.block_idx()[0]) * (_THREADS // spec.lanes) + thread // spec.lanes
        token, unit = _divide(Uint32(cutlass.min(own_unit, args.units - 1)), args.units_per_token)
        self._token = tuple(map(Int64, _divide(token, args.inner_tokens)))

        self._heads, self._first_head = args.tensors[0], Int32(unit) * HEADS_PER_THREAD
        self._number = Int32(0)  # of the tensor
        for number in range(1, spec.count):
            taken = (self._heads.count + HEADS_PER_THREAD - 1) // HEADS_PER_THREAD * HEADS_PER_THREAD
            is_later = self._first_head >= taken
            self._heads = HeadArguments(*picked(is_later, args.tensors[number], self._heads))
            self._first_head -= select(is_later, taken, Int32(0))
            self._number += Int32(is_later)

        self._lane = HeadLane(spec, thread % spec.lanes)
        self._is_inside = (own_unit < args.units) & self._lane.has_columns

    def run(self) -> None:
        spec, args, heads, lane = self._spec, self._args, self._heads, self._lane
        weights = lane.vectors(heads.weight, spec.weight, 0) if spec.weight else []
        # If every token's threads asked, they would queue at one slice of L2.
        when(self._token[0] + self._token[1] == 0, lambda: list(map(prefetch, weights)))
        wait_for_previous()
        let_next_start()

        own_heads = [self._first_head + index for index in range(HEADS_PER_THREAD)]
        starts = [_offset(heads.x, *self._token, cutlass.min(head, heads.count - 1)) for head in own_heads]
        loaded = [list(map(load, lane.vectors(heads.x[0], spec.x, start))) for start in starts]
        cos, sin = (lane.table(table[0], _offset(table, *self._token)) for table in (args.cos, args.sin))
        gammas = [widened(load(weight)) + args.weight_offset for weight in weights]
        outer, inner = self._token
        if spec.positions:
            position = args.positions.of(inner, args.positions.stored(spec.positions, inner)[0])
            inner = select(self._number > 0, position, inner)

        for head, vectors in zip(own_heads, loaded, strict=True):
            normalised, rstd = lane.normalised(vectors, gammas, args.eps)
            halves = lane.rotated(normalised, cos, sin)
            if spec.positions:
                pairs = zip(map(widened, vectors), halves, strict=True)
                halves = [vector_of(picked(self._number == _VALUES, *map(scalars_of, pair))) for pair in pairs]
            self._store(head, _offset(heads.y, outer, inner, head), halves, rstd)

    def _store(self, head: Int32, start: Int64, halves: Halves, rstd: Float32) -> None:
        spec, heads = self._spec, self._heads
        is_stored = self._is_inside & (head < heads.count)
        rounded = [values.to(ELEMENT_TYPES[spec.y]) for values in halves]

        def store_copy(copy: Int32) -> None:
            places = self._lane.vectors(heads.y[0], spec.y, start + copy * heads.y[-1])
            for place, values in zip(places, rounded, strict=True):
                store_if(is_stored, place, values)

        store_copy(Int32(0))
        repeat(1, heads.copies, 1, store_copy)
        if spec.save_rstd:
            saved = in_memory(heads.rstd[0], Float32, _offset(heads.rstd, *self._token, head), 1)
            store_if(is_stored & (self._lane.index == 0), saved, vector_of([rstd]))


def _offset(tensor: Sequence[Int64], *indices: Any) -> Int64:
    return sum(Int64(index) * stride for index, stride in zip(indices, tensor[1:], strict=False))


def _divide(index: Uint32, size: Int32) -> tuple[Uint32, Uint32]:
    quotient = index // Uint32(size)
    return quotient, index - quotient * Uint32(size)


Rope.kernel.set_name_prefix("fused_norm_rope", remove_cutlass_symbol=True, keep_mangled_name=False)
