"""Each stage of a ring has a barrier for when it is full, and one for when it is free."""

from typing import Self

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.chips import being_built_for
from fused_norm.kernels.tracing import Variable, ptx_in_order, select, when

_POLL = """{
    .reg .pred has_passed;
    poll: mbarrier.test_wait.parity.shared.b64 has_passed, [$0], $1;
    @!has_passed nanosleep.u32 20;
    @!has_passed bra poll;
}"""


class Barriers:
    def __init__(self, stages: int, fillers: int, readers: int, shared: SmemAllocator) -> None:
        self.stages, self._fillers, self._readers = stages, fillers, readers
        self.full, self.free = (shared.allocate_array(Int64, stages, byte_alignment=8) for _ in range(2))

    def initialise(self, for_the_cluster: bool = False) -> None:
        """All threads call this."""

        def initialise_each() -> None:
            for stage in range(self.stages):
                cute.arch.mbarrier_init(self.full + stage, self._fillers)
                cute.arch.mbarrier_init(self.free + stage, self._readers)
            if being_built_for.get().has_clusters:
                cute.arch.mbarrier_init_fence()

        when(cute.arch.thread_idx()[0] == 0, initialise_each)
        if for_the_cluster:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        cute.arch.sync_threads()


class Cursor:
    """A position in the ring, and the parity of the lap."""

    def __init__(self, awaited: cute.Pointer, stages: int, parity: int) -> None:
        self._awaited, self._stages = awaited, stages
        self._stage, self._parity = Variable(Int32(0)), Variable(Int32(parity))

    @classmethod
    def filling(cls, barriers: Barriers) -> Self:
        return cls(barriers.free, barriers.stages, parity=1)  # the first lap finds every stage free

    @classmethod
    def emptying(cls, barriers: Barriers) -> Self:
        return cls(barriers.full, barriers.stages, parity=0)

    def take(self) -> Int32:
        """Waits for the next stage."""
        stage, parity = self._stage.get(), self._parity.get()
        _wait(self._awaited + stage, parity)
        wraps = stage == self._stages - 1
        self._stage.set(select(wraps, Int32(0), stage + 1))
        self._parity.set(select(wraps, parity ^ 1, parity))
        return stage


def arrive(barrier: cute.Pointer) -> None:
    """The DSL's own spellings of this and the next ask for Hopper."""
    ptx_in_order("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [$0]; }", (), Int32(barrier.toint()))


def arrive_after_copies(barrier: cute.Pointer) -> None:
    ptx_in_order("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", (), Int32(barrier.toint()))


def _wait(barrier: cute.Pointer, parity: Int32) -> None:
    if being_built_for.get().has_clusters:
        cute.arch.mbarrier_wait(barrier, parity)
    else:
        ptx_in_order(_POLL, (), Int32(barrier.toint()), parity)
