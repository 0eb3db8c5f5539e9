"""A block's queries and the new keys and values, on their way into shared memory and into the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass.memory import SmemAllocator

from fused_norm.kernels.attention.arguments import Block
from fused_norm.kernels.attention.config import THREADS
from fused_norm.kernels.heads.lane import Halves, HeadLane
from fused_norm.kernels.overlap import prefetch
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    in_shared,
    load,
    picked,
    select,
    store,
    store_if,
    when,
    widened,
)
from fused_norm.kernels.units import ACCESS_BYTES


class StagedTokens:
    """Shared memory has a row for each query, then for each key, then for each value."""

    def __init__(self, block: Block, shared: SmemAllocator) -> None:
        spec = block.spec
        self._block, self._spec, self._args = block, spec, block.args
        self._count = spec.tokens * spec.writes
        self._rows = Int32(shared.allocate((spec.queries + 2 * self._count) * spec.pitch, ACCESS_BYTES).toint())
        self._lane = HeadLane(spec.heads, block.thread % spec.heads.lanes)
        self.positions: list[Int32] = []

    def query(self, number: Int32) -> Int32:
        """Its address."""
        return self._rows + cutlass.min(number, self._spec.queries - 1) * self._spec.pitch

    def key_and_value(self, token: Any) -> tuple[Int32, Int32]:
        key = self._rows + (self._spec.queries + token) * self._spec.pitch
        return key, key + self._count * self._spec.pitch

    def warm(self) -> None:
        """What no kernel of this step has touched would otherwise come from memory after the wait."""
        heads = self._spec.heads
        weights = self._args.weights if heads.weight else ()
        cold = [vector for address in weights for vector in self._lane.vectors(address, heads.weight, 0)]
        cold += [self._args.positions.stored(self._spec.positions, 0)] if self._spec.positions else []
        is_first = self._block.is_first & (self._block.sequence == 0) & (self._block.thread < heads.lanes)
        when(is_first, lambda: list(map(prefetch, cold)))

    def prepare(self) -> None:
        """All threads call this. The rows are ready when it returns."""
        spec, args, lanes = self._spec, self._args, self._spec.heads.lanes
        stored = [args.positions.stored(spec.positions, token)[0] for token in range(self._count) if spec.positions]
        firsts = range(0, spec.queries + self._count, THREADS // lanes)
        finishes = [self._fetch(first + self._block.thread // lanes) for first in firsts]
        given = [Int32(args.positions.of(token, each)) for token, each in enumerate(stored)]
        self.positions = given or [args.cached + token for token in range(self._count)]
        for finish in finishes:
            finish()
        cute.arch.sync_threads()

    def _fetch(self, row: Int32) -> Callable[[], None]:
        """Starts the loads for a query or a key with its value, and returns the rest of the work on it."""
        spec, args, block, lane = self._spec, self._args, self._block, self._lane
        heads, is_key = spec.heads, row >= spec.queries if spec.writes else Boolean(False)
        own_query = args.q, args.weights[0], *block.head_and_token(row)
        own_key = args.new[0], args.weights[1], block.kv_head, cutlass.min(row - spec.queries, spec.tokens - 1)
        x, weight, head, token = picked(is_key, own_key, own_query)

        loaded = list(map(load, lane.vectors(x[0], heads.x, block.offset(x, head, token))))
        tables = [lane.table(each[0], block.offset(each, token)) for each in args.tables if heads.rotation.columns]
        gammas = list(map(load, lane.vectors(weight, heads.weight, 0))) if heads.weight else []
        value = list(map(load, self._in(args.new[1], token))) if spec.writes else []

        def finish() -> None:
            halves, _ = lane.normalised(loaded, [widened(each) + args.weight_offset for each in gammas], args.eps)
            halves = lane.rotated(halves, *tables) if tables else halves
            is_inside = lane.has_columns & (row < spec.queries + self._count)
            self._stage(is_inside, self._rows + row * spec.pitch, halves)
            if spec.writes:
                self._stage(is_inside & is_key, self.key_and_value(token)[1], value)
            if spec.writes and not spec.copies:
                when(is_inside & is_key & block.is_first, partial(self._write, token, halves, value))

        return finish

    def _stage(self, condition: Boolean, address: Int32, halves: Halves) -> None:
        dtype, vector = self._spec.dtype, self._spec.heads.vector
        for column, values in zip(self._lane.columns, halves, strict=True):
            store_if(condition, in_shared(address + column * dtype.itemsize, ELEMENT_TYPES[dtype], vector), values)

    def _write(self, token: Int32, key: Halves, value: Halves) -> None:
        position = self.positions[0]
        for other, candidate in enumerate(self.positions):
            position = select(token == other, candidate, position)
        for cache, halves in zip(self._args.updated, (key, value), strict=True):
            for place, values in zip(self._in(cache, position), halves, strict=True):
                store(place, values)

    def _in(self, tensor: Any, token: Int32) -> list[cute.Tensor]:
        return self._lane.vectors(tensor[0], self._spec.dtype, self._block.offset(tensor, self._block.kv_head, token))
