"""Merges the warps' partial results, and then the blocks', in a fixed order.

A query's output is cut into pieces of four columns, which are dealt out among the cluster's blocks. Each block sends
its share of a piece to the shared memory of the piece's owner, which stores it.
Where several clusters share a head, the owners leave shares in global memory, and a second launch merges those.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.attention.arguments import Block
from fused_norm.kernels.attention.config import MMA_N, PARTS, PIECE, SPLIT_BITS, STAGES, THREADS, AttentionSpec
from fused_norm.kernels.chips import being_built_for
from fused_norm.kernels.instructions import exp, larger
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    either,
    in_memory,
    in_shared,
    load,
    repeat,
    scalars_of,
    select,
    store,
    vector_of,
    when,
)
from fused_norm.kernels.units import ACCESS_BYTES, WARP, round_up

_SENT_BYTES = 4 * (PIECE + 2)


class _Share(NamedTuple):
    """Of one piece, from some of the positions. Its sums are of exp(score - maximum)."""

    outputs: cute.TensorSSA
    maximum: Float32
    total: Float32


def shift_for(maximum: Float32) -> Float32:
    """What to subtract from scores. Where all are ruled out, their own maximum would leave NaN."""
    return select(maximum == -math.inf, Float32(0.0), maximum)


def _merged(shares: Sequence[_Share]) -> _Share:
    maximum = reduce(larger, (each.maximum for each in shares))
    weighted = [(exp(each.maximum - shift_for(maximum)), each) for each in shares]
    outputs = sum(each.outputs * weight for weight, each in weighted)
    return _Share(outputs, maximum, sum(each.total * weight for weight, each in weighted))


class Partials:
    """One warp's results, in the ring that it is done with. A row has a query's outputs, its maximum and its total."""

    def __init__(self, spec: AttentionSpec, ring: Int32) -> None:
        self._ring, self._width = ring, spec.width
        assert 4 * spec.query_tiles * MMA_N * (spec.width + PIECE) <= STAGES * spec.stage_bytes

    def set_output(self, query: Int32, column: Int32, output: Float32) -> None:
        self._at(query, column, 1)[0] = output

    def set_statistics(self, query: Int32, maximum: Float32, total: Float32) -> None:
        store(self._at(query, self._width, 2), vector_of([maximum, total]))

    def share(self, query: Int32, column: Int32) -> _Share:
        return _read([self._at(query, column, PIECE), self._at(query, self._width, 2)])

    def _at(self, query: Int32, column: Any, count: int) -> cute.Tensor:
        return in_shared(self._ring + 4 * (query * (self._width + PIECE) + column), Float32, count)


class Merge:
    """A block has a slot for each share of each piece that it owns. A piece's slots are neighbours."""

    def __init__(self, block: Block, shared: SmemAllocator) -> None:
        self._block, self._bits = block, block.args.split_bits
        self._pieces = block.spec.pieces
        self._slots = (self._pieces + block.splits - 1 - block.split) >> self._bits << self._bits
        most_slots = round_up(self._pieces, WARP)
        self._outputs = Int32(shared.allocate(4 * PIECE * most_slots, ACCESS_BYTES).toint())
        self._statistics = Int32(shared.allocate(8 * most_slots, 8).toint())
        self._has_clusters = being_built_for.get().has_clusters
        if self._has_clusters:
            self._arrived = shared.allocate_array(Int64, 1, byte_alignment=8)
            when(block.thread == 0, lambda: cute.arch.mbarrier_init(self._arrived, 1))
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def run(self, partials: Sequence[Partials]) -> None:
        """All threads call this, once their warp has left its own."""
        block = self._block
        if self._has_clusters:
            cute.arch.cluster_wait()
        cute.arch.sync_threads()
        keep_all = partial(self._keep_all, partials)
        either(self._bits == 0, keep_all, partial(self._exchange, partials)) if self._has_clusters else keep_all()
        repeat(block.warp * WARP, self._slots, THREADS, lambda first: self._finish(first + block.lane))

    def _keep_all(self, partials: Sequence[Partials]) -> None:
        """`st.async` needs a cluster of two or more."""

        def keep(piece: Int32) -> None:
            _write(self._places(piece), self._share(partials, piece))

        repeat(self._block.thread, self._pieces, THREADS, keep)
        cute.arch.sync_threads()

    def _exchange(self, partials: Sequence[Partials]) -> None:
        thread, byte_count = self._block.thread, self._slots * _SENT_BYTES
        when(thread == 0, lambda: cute.arch.mbarrier_arrive_and_expect_tx(self._arrived, byte_count))
        repeat(thread, self._pieces, THREADS, partial(self._send, partials))
        cute.arch.mbarrier_wait(self._arrived, 0)

    def _share(self, partials: Sequence[Partials], piece: Int32) -> _Share:
        return _merged([each.share(*_query_and_column(self._block, piece)) for each in partials])

    def _send(self, partials: Sequence[Partials], piece: Int32) -> None:
        outputs, *statistics = self._share(partials, piece)
        owner = piece & (self._block.splits - 1)
        places = self._places(piece - owner + self._block.split)
        for place, numbers in zip(places, (scalars_of(outputs), statistics), strict=True):
            words = tuple(number.bitcast(Int32) for number in numbers)
            cute.arch.store_async_dsmem(place.iterator, words, self._arrived, owner)

    def _finish(self, slot: Int32) -> None:
        """A whole warp calls this. Past the last slot it computes on anything."""
        block, piece = self._block, slot + self._block.split
        share = _merged_over_lanes(_read(self._places(slot)), self._bits)

        def leave() -> None:
            _write(_places_of_part(block, piece, block.part), share)

        is_owner = (slot < self._slots) & (slot & (block.splits - 1) == 0)
        when(is_owner, lambda: either(block.args.partials == 0, partial(_store, block, piece, share), leave))

    def _places(self, slot: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        outputs = in_shared(self._outputs + 4 * PIECE * slot, Float32, PIECE)
        return outputs, in_shared(self._statistics + 8 * slot, Float32, 2)


def merge_parts(block: Block, first_piece: Int32) -> None:
    """For the second launch: each of the block's threads takes one cluster's share of one piece."""
    piece, part = first_piece + block.thread // PARTS, block.thread % PARTS
    share = _read(_places_of_part(block, cutlass.min(piece, block.spec.pieces - 1), part))
    share = _merged_over_lanes(share, SPLIT_BITS)
    when((piece < block.spec.pieces) & (part == 0), partial(_store, block, piece, share))


def _read(places: Sequence[cute.Tensor]) -> _Share:
    outputs, statistics = map(load, places)
    return _Share(outputs, *scalars_of(statistics))


def _write(places: Sequence[cute.Tensor], share: _Share) -> None:
    store(places[0], share.outputs)
    store(places[1], vector_of(share[1:]))


def _merged_over_lanes(share: _Share, bits: Int32 | int) -> _Share:
    """Within each group of 2 ** bits neighbours."""

    def over_lanes(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
        for bit in range(SPLIT_BITS):
            value = select(Boolean(bit < bits), combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit)), value)
        return value

    maximum = over_lanes(larger, share.maximum)
    weight = exp(share.maximum - shift_for(maximum))
    *sums, total = (over_lanes(operator.add, each * weight) for each in (*scalars_of(share.outputs), share.total))
    return _Share(vector_of(sums), maximum, total)


def _store(block: Block, piece: Int32, share: _Share) -> None:
    out, (query, column) = block.args.out, _query_and_column(block, piece)
    factor = select(share.total == 0, block.args.when_empty, cute.arch.rcp_approx(share.total))
    start = block.offset(out, *block.head_and_token(query)) + column
    store(in_memory(out[0], ELEMENT_TYPES[block.spec.dtype], start, PIECE), share.outputs * factor)


def _places_of_part(block: Block, piece: Int32, part: Int32) -> tuple[cute.Tensor, cute.Tensor]:
    spec, args = block.spec, block.args
    head = (Int64(block.sequence) * spec.chunks + block.chunk) * args.kv_heads + block.kv_head
    start = ((head * spec.pieces + piece) * PARTS + part) * 2 * PIECE
    return in_memory(args.partials, Float32, start, PIECE), in_memory(args.partials, Float32, start + PIECE, 2)


def _query_and_column(block: Block, piece: Int32) -> tuple[Int32, Int32]:
    per_query = block.spec.width // PIECE
    return piece // per_query, piece % per_query * PIECE
