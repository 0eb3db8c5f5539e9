"""Hands out tiles as clusters come free, so that SMs which a collective holds delay nothing.

A tile's bits do not depend on who computes it. The loader of a cluster's first block draws the next one from a counter,
and posts it to each block. Every tile makes one draw, and the last leaves the counter at zero for the next launch.
"""

from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.config import COUNTERS
from fused_norm.kernels.gemm.tiles import Schedule
from fused_norm.kernels.tracing import Variable, follow, ptx_in_order, when

_SLOTS = 16  # more tiles than a loader can be ahead, which is one for each stage and one more
_DRAW = f"""{{
    .global .align 4 .u32 fused_norm_tile_counters[{COUNTERS}];
    .reg .u64 first, own;
    mov.u64 first, fused_norm_tile_counters;
    mad.wide.u32 own, $1, 4, first;
    atom.relaxed.gpu.global.inc.u32 $0, [own], $2;
}}"""


class Claims:
    def __init__(self, schedule: Schedule, cluster: int, counter: Int32, shared: SmemAllocator) -> None:
        """All threads make one, before the barriers of the ring are set up."""
        self._schedule, self._cluster, self._counter = schedule, cluster, counter
        self._posted = shared.allocate_array(Int64, _SLOTS, byte_alignment=8)
        self._indices = shared.allocate_array(Int32, _SLOTS, byte_alignment=4)

        def initialise() -> None:
            for slot in range(_SLOTS):
                cute.arch.mbarrier_init(self._posted + slot, 1)

        when(cute.arch.thread_idx()[0] == 0, initialise)

    def for_each(self, body: Callable[[Int32], None], is_loader: bool = False) -> None:
        """Calls `body` with the index of each tile of this block. There is at least one."""
        done = Variable(Int32(0))

        def take(index: Int32) -> Int32:
            body(index)
            count = done.get()
            done.set(count + 1)
            slot = count & _SLOTS - 1
            if is_loader:
                is_first = (self._schedule.block_in_cluster == 0) & (cute.arch.lane_idx() == 0)
                when(is_first, lambda: self._post(self._after(index), slot))
            cute.arch.mbarrier_wait(self._posted + slot, count // _SLOTS & 1)
            return cute.arch.make_warp_uniform(cute.make_tensor(self._indices + slot, 1)[0])

        follow(self._schedule.first, self._schedule.length, take)

    def _after(self, index: Int32) -> Int32:
        """With one wave, or with no counter, clusters take turns."""
        schedule, taken = self._schedule, Variable(index)

        def draw() -> None:
            taken.set(*ptx_in_order(_DRAW, [Int32], self._counter, schedule.length - 1))

        when((self._counter >= 0) & (schedule.length > schedule.clusters), draw)
        return taken.get() + schedule.clusters

    def _post(self, index: Int32, slot: Int32) -> None:
        barrier, place = self._posted + slot, self._indices + slot
        cute.make_tensor(place, 1)[0] = index
        cute.arch.mbarrier_arrive(barrier)
        for peer in range(1, self._cluster):
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4, Int32(peer))
            cute.arch.store_async_dsmem(place, index, barrier, Int32(peer))
