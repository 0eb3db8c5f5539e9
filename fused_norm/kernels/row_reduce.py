"""Sums over a row's threads: within a warp, across warps, across a cluster. The order is fixed, so the bits are."""

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.row_config import WARP
from fused_norm.kernels.row_tile import RowTile


class RowReducer:
    """Each of the `rounds` sums has slots and a barrier of its own, so none has to wait for the last one's readers."""

    def __init__(self, tile: RowTile, shared: SmemAllocator, rounds: int) -> None:
        config = tile.config
        self._tile = tile
        self._round = 0
        if config.partials_per_row > 1:
            layout = cute.make_layout((config.partials_per_row, config.rows_per_block, rounds))
            self._partials = shared.allocate_tensor(Float32, layout, 16)
        if config.cluster > 1:
            self._barriers = shared.allocate_array(Int64, rounds)
            _init_barriers(tile.thread, self._barriers, rounds)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()

    def sum(self, value: Float32) -> Float32:
        """Every thread of the block must call this; each gets its own row's total."""
        tile, config = self._tile, self._tile.config
        value = _butterfly_sum(value, min(config.threads_per_row, WARP))
        if config.partials_per_row == 1:
            return value

        partials = self._partials[None, tile.row_in_block, self._round]
        lane = tile.thread % WARP
        slot = tile.block_in_cluster * (config.threads_per_row // WARP) + tile.thread_in_row // WARP
        if config.cluster == 1:
            _write_if(lane == 0, partials, slot, value)
            cute.arch.sync_threads()
        else:
            if self._round == 0:
                cute.arch.cluster_wait()  # every peer has started and set up its barriers
            barrier = self._barriers + self._round
            _expect_if(tile.thread == 0, barrier, 4 * config.partials_per_row * config.rows_per_block)
            _send_to_peers(lane, config.cluster, partials.iterator + slot, value, barrier)
            cute.arch.mbarrier_wait(barrier, 0)
        self._round += 1
        return _sum_slots(partials, config.partials_per_row, lane)


def _butterfly_sum(value: Float32, lanes: int) -> Float32:
    for level in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << level)
    return value


def _sum_slots(slots: cute.Tensor, count: int, lane: Int32) -> Float32:
    if count <= 16:  # a few broadcast reads are quicker than five shuffles
        return Float32(slots.load().reduce(cute.ReductionOp.ADD, 0.0, 0))
    total = Float32(0.0)
    for start in range(0, count, WARP):
        value = slots[cutlass.min(start + lane, count - 1)]
        total += Float32(cutlass.select_(start + lane < count, value, Float32(0.0)))
    return _butterfly_sum(total, WARP)


@cute.jit
def _write_if(condition: Boolean, slots: cute.Tensor, slot: Int32, value: Float32) -> None:
    if condition:
        slots[slot] = value


@cute.jit
def _init_barriers(thread: Int32, barriers: cute.Pointer, count: cutlass.Constexpr) -> None:
    if thread < count:
        cute.arch.mbarrier_init(barriers + thread, 1)


@cute.jit
def _expect_if(condition: Boolean, barrier: cute.Pointer, byte_count: cutlass.Constexpr) -> None:
    if condition:
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, byte_count)


@cute.jit
def _send_to_peers(
    lane: Int32, peers: cutlass.Constexpr, slot: cute.Pointer, value: Float32, barrier: cute.Pointer
) -> None:
    if lane < peers:
        cute.arch.store_async_dsmem(slot, value.bitcast(Int32), barrier, lane)
