"""Adds up the accumulators of the blocks that split a GEMM's K, in a fixed order, and turns them into vectors."""

import operator
from collections.abc import Callable
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, QUAD
from fused_norm.kernels.gemm.config import LINE, PAIR_WORDS, GemmConfig
from fused_norm.kernels.gemm.spec import CHUNK, VECTOR
from fused_norm.kernels.tracing import in_memory, ptx_in_order, store_if, vector_of, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div

_THREADS = 4 * WARP
_ROWS_AT_ONCE = _THREADS // LANES_PER_ROW
_TAG = 0xFFB5_7FA3_FF9D_7FD0  # NaNs in 16 and in 32 bits, of kinds that no arithmetic gives
_TAG_UNLESS_TAGGED = f"""{{
    .reg .b64 seen, tag;
    .reg .pred lacks_it;
    ld.relaxed.gpu.global.b64 seen, [$0];
    and.b64 tag, seen, -16;
    setp.ne.b64 lacks_it, tag, {_TAG:#x};
    @lacks_it atom.relaxed.gpu.global.cas.b64 seen, [$0], seen, {_TAG:#x};
}}"""
_TAKE_TICKET = """{
    .reg .b64 seen;
    .reg .b32 count;
    .reg .pred is_last;
    fence.acq_rel.gpu;
    atom.relaxed.gpu.global.add.u64 seen, [$1], 1;
    cvt.u32.u64 count, seen;
    and.b32 count, count, 15;
    setp.eq.b32 is_last, count, $2;
    @is_last st.relaxed.gpu.global.b64 [$1], 0;
    @is_last fence.acq_rel.gpu;
    mov.b32 $0, count;
}"""


class Exchange:
    """Within a cluster. Pairs of rows are dealt out among its blocks, and each block sends its sums to the shared
    memory of their owner, which does the epilogue for them.

    A thread's four accumulators are a pair of rows in column c, then in c + 8. They travel and lie together.
    """

    def __init__(self, config: GemmConfig, rows: Int32, rank: Int32, shared: SmemAllocator) -> None:
        words = shared.allocate_array(Float32, config.exchanged_words, byte_alignment=ACCESS_BYTES)
        self._lay_out(config, rows, rank, config.cluster, words)
        if config.cluster > 1:
            self._arrived = shared.allocate_array(Int64, 1, byte_alignment=8)
            when(self._thread == 0, self._expect)
            cute.arch.cluster_arrive_relaxed()

    def _lay_out(self, config: GemmConfig, rows: Int32, rank: Int32, owners: int, words: cute.Pointer) -> None:
        self._config, self.rows, self._rank, self._sides = config, rows, rank, config.tile_n // CHUNK
        self._owners, self._own_pairs, self._words = owners, ceil_div(config.tile_m // 2, owners), words
        self._thread = cute.arch.thread_idx()[0]
        self.steps = range(ceil_div(2 * self._own_pairs, _ROWS_AT_ONCE))

    def wait_for_peers(self) -> None:
        """Until they have set up their barriers. Every warp calls this: racecheck lets none pass before all do."""
        if self._owners > 1:
            cute.arch.cluster_wait()

    def open(self) -> None:
        """Once the kernel before has ended."""

    def row(self, step: int) -> Int32:
        """Whose vector this thread has at `step`."""
        own = self._own_row(step)
        return (own // 2 * self._owners + self._rank) * 2 + own % 2 if self._owners > 1 else own

    def send(self, accumulators: cute.Tensor, finish: Callable[[], None]) -> None:
        """Then calls `finish` for this block's own rows, once they have arrived."""
        owners, blocks = self._owners, self._config.tile_m // 8
        warp, lane = self._thread // WARP, self._thread % WARP
        for side in range(self._sides):
            for block in range(blocks):
                pair = block * QUAD + lane % QUAD
                values = [accumulators[4 * (side * blocks + block) + index] for index in range(4)]
                slot = (self._pair(self._rank, side, pair // owners) + (lane // QUAD * 4 + warp) * 4).align(16)
                if owners == 1:
                    store_if(2 * pair < self.rows, cute.make_tensor(slot, 4), vector_of(values))
                else:
                    words = tuple(value.bitcast(Int32) for value in values)
                    send = partial(cute.arch.store_async_dsmem, slot, words, self._arrived, pair % owners)
                    when(2 * pair < self.rows, send)
        self._after_arrival(finish)

    def sums(self, step: int) -> list[cute.TensorSSA]:
        """One vector for each weight. Past the last row they hold anything."""
        own = cutlass.min(self._own_row(step), 2 * self._own_pairs - 1)
        within = self._thread % LANES_PER_ROW * 2 + own % 2

        def sent_by(sender: int, side: int) -> cute.TensorSSA:
            layout = cute.make_layout(VECTOR, stride=2 * LANES_PER_ROW)
            return cute.make_tensor(self._pair(sender, side, own // 2) + within, layout).load()

        senders = range(self._config.cluster)
        return [reduce(operator.add, (sent_by(each, side) for each in senders)) for side in range(self._sides)]

    def _after_arrival(self, finish: Callable[[], None]) -> None:
        _wait_for_all() if self._owners == 1 else cute.arch.mbarrier_wait(self._arrived, 0)
        finish()

    def _expect(self) -> None:
        cluster = self._config.cluster
        own_pairs = ((self.rows + 1) // 2 + (cluster - 1) - self._rank) // cluster
        cute.arch.mbarrier_init(self._arrived, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(self._arrived, own_pairs * (cluster * self._sides * 2 * CHUNK * 4))
        cute.arch.mbarrier_init_fence()

    def _own_row(self, step: int) -> Int32:
        return step * _ROWS_AT_ONCE + self._thread // LANES_PER_ROW

    def _pair(self, sender: Int32 | int, side: int, own_pair: Int32) -> cute.Pointer:
        return self._words + ((sender * self._sides + side) * self._own_pairs + own_pair) * PAIR_WORDS


class ExchangeInMemory(Exchange):
    """With no cluster. Each block leaves its sums in global memory and takes a ticket, and the last does the epilogue.

    The memory is not cleared beforehand, which would take a launch. So a ticket's count holds only beside a tag of 60
    bits, which the first block writes and the last removes.
    """

    def __init__(self, config: GemmConfig, rows: Int32, rank: Int32, shared: SmemAllocator, place: Int64) -> None:
        self._ticket, self._count = place, cute.make_tensor(shared.allocate_array(Int32, 1), 1)
        self._lay_out(config, rows, rank, 1, in_memory(place + LINE, Float32, 0, 4).iterator)

    def open(self) -> None:
        when(self._thread == 0, lambda: ptx_in_order(_TAG_UNLESS_TAGGED, (), self._ticket))

    def _after_arrival(self, finish: Callable[[], None]) -> None:
        last = self._config.cluster - 1

        def take_ticket() -> None:
            (self._count[0],) = ptx_in_order(_TAKE_TICKET, [Int32], self._ticket, Int32(last))

        _wait_for_all()
        when(self._thread == 0, take_ticket)
        _wait_for_all()
        when(self._count[0] == last, finish)


def _wait_for_all() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=_THREADS)
