"""Reductions over a row's threads: in a warp, across warps, across a cluster. The order is fixed, so the bits are."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.rows.tile import RowTile
from fused_norm.kernels.tracing import largest, over_lanes, scalars_of, select, when
from fused_norm.kernels.units import WARP

Combine = Callable[[Float32, Float32], Float32]


class RowReducer:
    """Each of the `rounds` has slots and a barrier of its own, so none has to wait for the last one's readers.

    Every thread of the block must take part in each; it gets its own row's result. A reducer that `repeats` does its
    rounds once in each iteration of a loop, on two sets of slots in turn.
    """

    def __init__(self, tile: RowTile, shared: SmemAllocator, rounds: int, repeats: bool = False) -> None:
        config = tile.config
        self._tile, self._rounds, self._peers_are_ready = tile, rounds, False
        self._round: Any = 0
        self._phase: Any = 0
        rounds *= 1 + repeats
        if rounds and config.partials_per_row > 1:
            layout = cute.make_layout((config.partials_per_row, config.rows_per_block, rounds))
            self._partials = shared.allocate_tensor(Float32, layout, 16)
        if rounds and config.cluster > 1:
            self._barriers = shared.allocate_array(Int64, rounds)
            when(
                tile.thread == 0, lambda: [cute.arch.mbarrier_init(self._barriers + each, 1) for each in range(rounds)]
            )
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def wait_for_peers(self) -> None:
        """Until they have set up their barriers. The first round does this, unless it is in a loop."""
        if self._tile.config.cluster > 1 and not self._peers_are_ready:
            cute.arch.cluster_wait()
        self._peers_are_ready = True

    def begin(self, iteration: Int32) -> None:
        self._round, self._phase = iteration % 2 * self._rounds, iteration // 2 % 2

    def sum(self, value: Float32) -> Float32:
        return self._reduce(operator.add, value)

    def largest(self, magnitude: Float32) -> Float32:
        return self._reduce(largest, magnitude)

    def _reduce(self, combine: Combine, value: Float32) -> Float32:
        tile, config = self._tile, self._tile.config
        value = over_lanes(combine, value, min(config.threads_per_row, WARP))
        if config.partials_per_row == 1:
            return value

        partials = self._partials[None, tile.row_in_block, self._round]
        slot = tile.block_in_cluster * (config.threads_per_row // WARP) + tile.thread_in_row // WARP
        if config.cluster == 1:
            when(tile.lane == 0, lambda: operator.setitem(partials, slot, value))
            cute.arch.sync_threads()
        else:
            self._exchange(partials.iterator + slot, value)
        self._round += 1
        return _reduce_slots(combine, partials, config.partials_per_row, tile.lane)

    def _exchange(self, slot: cute.Pointer, value: Float32) -> None:
        tile, config = self._tile, self._tile.config
        self.wait_for_peers()
        barrier, byte_count = self._barriers + self._round, 4 * config.partials_per_row * config.rows_per_block
        when(tile.thread == 0, lambda: cute.arch.mbarrier_arrive_and_expect_tx(barrier, byte_count))
        peer = tile.lane
        when(peer < config.cluster, lambda: cute.arch.store_async_dsmem(slot, value.bitcast(Int32), barrier, peer))
        cute.arch.mbarrier_wait(barrier, self._phase)


def _reduce_slots(combine: Combine, slots: cute.Tensor, count: int, lane: Int32) -> Float32:
    if count <= 16:  # a few broadcast reads are quicker than five shuffles
        return reduce(combine, scalars_of(slots.load()))
    indices = (start + lane for start in range(0, count, WARP))
    own = (select(index < count, slots[cutlass.min(index, count - 1)], Float32(0.0)) for index in indices)
    return over_lanes(combine, reduce(combine, own), WARP)
