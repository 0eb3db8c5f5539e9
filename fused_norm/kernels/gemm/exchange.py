"""Adds up the accumulators of the blocks that split a GEMM's K, in a fixed order, and turns them into vectors.

Pairs of rows are dealt out among a cluster's blocks. Each block sends its sums to the shared memory of their owner,
which does the epilogue for them.
"""

import operator
from functools import partial, reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, QUAD
from fused_norm.kernels.gemm.config import PAIR_WORDS, GemmConfig
from fused_norm.kernels.gemm.spec import CHUNK, VECTOR
from fused_norm.kernels.tracing import store_if, vector_of, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div

_THREADS = 4 * WARP
_ROWS_AT_ONCE = _THREADS // LANES_PER_ROW


class Exchange:
    """A thread's four accumulators are a pair of rows in column c, then in c + 8. They travel and lie together."""

    def __init__(self, config: GemmConfig, rows: Int32, rank: Int32, shared: SmemAllocator) -> None:
        self._config, self.rows, self._rank, self._sides = config, rows, rank, config.tile_n // CHUNK
        self._thread = cute.arch.thread_idx()[0]
        self._words = shared.allocate_array(Float32, config.exchanged_words, byte_alignment=ACCESS_BYTES)
        self.steps = range(ceil_div(2 * config.pairs_per_block, _ROWS_AT_ONCE))
        if config.cluster > 1:
            self._arrived = shared.allocate_array(Int64, 1, byte_alignment=8)
            when(self._thread == 0, self._expect)
            cute.arch.cluster_arrive_relaxed()

    def wait_for_peers(self) -> None:
        """Until they have set up their barriers. Every warp calls this: racecheck lets none pass before all do."""
        if self._config.cluster > 1:
            cute.arch.cluster_wait()

    def row(self, step: int) -> Int32:
        """Whose vector this thread has at `step`."""
        own = self._own_row(step)
        return (own // 2 * self._config.cluster + self._rank) * 2 + own % 2

    def send(self, accumulators: cute.Tensor) -> None:
        """Returns once this block's own rows have arrived."""
        cluster, blocks = self._config.cluster, self._config.tile_m // 8
        warp, lane = self._thread // WARP, self._thread % WARP
        for side in range(self._sides):
            for block in range(blocks):
                pair = block * QUAD + lane % QUAD
                values = [accumulators[4 * (side * blocks + block) + index] for index in range(4)]
                slot = (self._pair(self._rank, side, pair // cluster) + (lane // QUAD * 4 + warp) * 4).align(16)
                if cluster == 1:
                    store_if(2 * pair < self.rows, cute.make_tensor(slot, 4), vector_of(values))
                else:
                    words = tuple(value.bitcast(Int32) for value in values)
                    send = partial(cute.arch.store_async_dsmem, slot, words, self._arrived, pair % cluster)
                    when(2 * pair < self.rows, send)
        if cluster == 1:
            cute.arch.barrier(barrier_id=1, number_of_threads=_THREADS)
        else:
            cute.arch.mbarrier_wait(self._arrived, 0)

    def sums(self, step: int) -> list[cute.TensorSSA]:
        """One vector for each weight. Past the last row they hold anything."""
        own = cutlass.min(self._own_row(step), 2 * self._config.pairs_per_block - 1)
        within = self._thread % LANES_PER_ROW * 2 + own % 2

        def sent_by(sender: int, side: int) -> cute.TensorSSA:
            layout = cute.make_layout(VECTOR, stride=2 * LANES_PER_ROW)
            return cute.make_tensor(self._pair(sender, side, own // 2) + within, layout).load()

        senders = range(self._config.cluster)
        return [reduce(operator.add, (sent_by(each, side) for each in senders)) for side in range(self._sides)]

    def _expect(self) -> None:
        cluster = self._config.cluster
        own_pairs = ((self.rows + 1) // 2 + (cluster - 1) - self._rank) // cluster
        cute.arch.mbarrier_init(self._arrived, 1)
        cute.arch.mbarrier_arrive_and_expect_tx(self._arrived, own_pairs * (cluster * self._sides * 2 * CHUNK * 4))
        cute.arch.mbarrier_init_fence()

    def _own_row(self, step: int) -> Int32:
        return step * _ROWS_AT_ONCE + self._thread // LANES_PER_ROW

    def _pair(self, sender: Int32 | int, side: int, own_pair: Int32) -> cute.Pointer:
        return self._words + ((sender * self._sides + side) * self._config.pairs_per_block + own_pair) * PAIR_WORDS
