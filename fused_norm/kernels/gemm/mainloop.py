"""The GEMM's main loop: one warp fills a ring of stages by TMA, and warpgroups multiply them with WGMMA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.arguments import GemmArguments
from fused_norm.kernels.gemm.config import TILE_K, VECTOR, GemmConfig, GemmSpec
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.tracing import ELEMENT_TYPES, Variable, repeat, select, when

_MMA_M, _MMA_K = 64, 16
_EVICT_FIRST = 0x12F0 << 48  # as `createpolicy` encodes it
_SWIZZLE_SPAN = 1024  # bytes after which the 128-byte swizzle repeats


class Source(NamedTuple):
    """A matrix as TMA addresses it."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor


def describe_sources(spec: GemmSpec, config: GemmConfig, args: GemmArguments) -> tuple[Source, ...]:
    """On the host: `a`, then the weights."""
    dtype = ELEMENT_TYPES[spec.dtype]

    def describe(address: Int64, length: Any, stride: Int64, box: int, k_major: bool, sharers: int) -> Source:
        stride = cute.assume(stride, divby=VECTOR)
        layout = cute.make_layout((length, spec.k), stride=(stride, 1) if k_major else (1, stride))
        matrix = cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16), layout)
        op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        destination = cute.slice_(_staged_layout(dtype, box, k_major, 1), (None, None, 0))
        return Source(*cpasync.make_tiled_tma_atom(op, matrix, destination, (box, TILE_K), sharers))

    weights = (
        describe(address, width, stride, config.output_n(spec), spec.k_major, config.sharers)
        for width, (address, stride) in zip(spec.weight_ns, args.weights, strict=True)
    )
    return describe(args.a[0], args.rows, args.a[1], config.tile_m, True, 1), *weights


def _staged_layout(dtype: Any, length: int, k_major: bool, stages: int) -> cute.ComposedLayout:
    """K runs before the length in either layout, so the halves of a gated tile are laid out like tiles of their own."""
    kind = warpgroup.SmemLayoutAtomKind.K_SW128 if k_major else warpgroup.SmemLayoutAtomKind.MN_SW128
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), (length, TILE_K, stages), (1, 0, 2))


class _Cursor:
    """A position in the ring, and the parity of the lap."""

    def __init__(self, stages: int, parity: int) -> None:
        self._stages = stages
        self._stage, self._parity = Variable(Int32(0)), Variable(Int32(parity))

    def take(self, barriers: cute.Pointer) -> Int32:
        """Waits for the next stage."""
        stage, parity = self._stage.get(), self._parity.get()
        cute.arch.mbarrier_wait(barriers + stage, parity)
        wraps = stage == self._stages - 1
        self._stage.set(select(wraps, Int32(0), stage + 1))
        self._parity.set(select(wraps, parity ^ 1, parity))
        return stage


class Ring:
    """The stages in shared memory. Each has a barrier for when it is full, and one for when it is free."""

    def __init__(self, spec: GemmSpec, config: GemmConfig, stages: int, shared: SmemAllocator) -> None:
        self.spec, self.config, self.stages = spec, config, stages
        self.dtype = ELEMENT_TYPES[spec.dtype]
        self.a = self._allocate(shared, config.tile_m, True)
        self.b = self._allocate(shared, config.tile_n, spec.k_major)
        self.full, self.free = (shared.allocate_array(Int64, stages, byte_alignment=8) for _ in range(2))

    def _allocate(self, shared: SmemAllocator, length: int, k_major: bool) -> cute.Tensor:
        layout = _staged_layout(self.dtype, length, k_major, self.stages)
        return shared.allocate_tensor(self.dtype, layout.outer, _SWIZZLE_SPAN, swizzle=layout.inner)

    def initialise(self) -> None:
        """All threads call this."""

        def initialise_barriers() -> None:
            for stage in range(self.stages):
                cute.arch.mbarrier_init(self.full + stage, 1)
                cute.arch.mbarrier_init(self.free + stage, self.config.mma_warps * self.config.sharers)
            cute.arch.mbarrier_init_fence()

        when(cute.arch.thread_idx()[0] == 0, initialise_barriers)
        if self.config.sharers > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        cute.arch.sync_threads()


class Loader:
    """The warp that fills the ring."""

    def __init__(self, ring: Ring, sources: Sequence[Source], block_in_cluster: Any) -> None:
        self._ring, self._sources, self._block_in_cluster = ring, sources, block_in_cluster
        self._cursor = _Cursor(ring.stages, parity=1)  # the first lap finds every stage free
        for source in sources:
            cpasync.prefetch_descriptor(source.atom)

    def load(self, tile: Tile, after_each: Callable[[Int32], None]) -> None:
        def load_one(weights: Sequence[Source], k_tile: Int32) -> None:
            self.request(weights, tile, k_tile)
            after_each(k_tile)

        self.with_weights(tile, lambda weights: repeat(0, self._ring.spec.k_tiles, 1, partial(load_one, weights)))

    def with_weights(self, tile: Tile, body: Callable[[Sequence[Source]], None]) -> None:
        """Traces `body` for each output, since a descriptor cannot be selected at run time."""
        spec = self._ring.spec
        output = tile.pick([Int32(index) for index in range(len(spec.ns))])
        for index in range(len(spec.ns)):
            weights = self._sources[1 + index * spec.products :][: spec.products]
            when(output == index, partial(body, weights))

    def request(self, weights: Sequence[Source], tile: Tile, k_tile: Int32) -> None:
        self.request_rows(tile, k_tile, self.request_weights(weights, tile, k_tile))

    def request_weights(self, weights: Sequence[Source], tile: Tile, k_tile: Int32) -> Int32:
        """Into the next free stage, which is returned. It is full once its rows of `a` have arrived too."""
        ring, config = self._ring, self._ring.config
        stage = self._cursor.take(ring.free)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(ring.full + stage, config.stage_bytes)
        width = config.output_n(ring.spec)
        for index, weight in enumerate(weights):
            destination = cute.local_tile(ring.b[None, None, stage], (width, TILE_K), (index, 0))
            self._copy(weight, (tile.column // width, k_tile), destination, ring.full + stage, config.sharers)
        return stage

    def request_rows(self, tile: Tile, k_tile: Int32, stage: Int32) -> None:
        ring, at = self._ring, (tile.row // self._ring.config.tile_m, k_tile)
        self._copy(self._sources[0], at, ring.a[None, None, stage], ring.full + stage, 1)

    def wait_until_free(self) -> None:
        """A block must not exit while another may still signal its barriers."""
        if self._ring.config.sharers > 1:
            repeat(0, self._ring.stages, 1, lambda _: self._cursor.take(self._ring.free))

    def _copy(self, source: Source, at: tuple, destination: cute.Tensor, barrier: cute.Pointer, sharers: int) -> None:
        box = cute.local_tile(source.coordinates, (cute.size(destination, [0]), TILE_K), at)
        share = self._block_in_cluster if sharers > 1 else 0
        whole = cute.group_modes(destination, 0, 2), cute.group_modes(box, 0, 2)
        destination, box = cpasync.tma_partition(source.atom, share, cute.make_layout(sharers), *whole)
        options: dict[str, Any] = {"mcast_mask": cutlass.Int16(2**sharers - 1)} if sharers > 1 else {}
        config = self._ring.config
        if config.is_skinny and not config.is_stacked and source is not self._sources[0]:
            options["cache_policy"] = Int64(_EVICT_FIRST)  # a weight is read once, and should not push anything out
        cute.copy(source.atom, box, destination, tma_bar_ptr=barrier, **options)


class Multiplier:
    """A warpgroup that empties the ring into its 64 rows of accumulators.

    WGMMA's rows come in 64s and its columns in 8s, so a skinny tile is computed transposed.
    """

    def __init__(self, ring: Ring, warp: Int32) -> None:
        self._ring = ring
        self._cursor = _Cursor(ring.stages, parity=0)
        self._in_use = Variable(Int32(0))
        config = ring.config
        self._swap = slice(None, None, -1 if config.is_skinny else 1)
        self._shape: Any = (config.tile_m, config.tile_n)[self._swap]
        mma, (left, right) = self._mma(accumulates=False), (ring.a, ring.b)[self._swap]
        share = mma.get_slice(warp // 4 * 128)
        self._a, self._b = mma.make_fragment_A(share.partition_A(left)), mma.make_fragment_B(share.partition_B(right))
        self.accumulators = cute.make_rmem_tensor(mma.partition_shape_C(self._shape), Float32)

    def multiply(self, k_tiles: Any, chores: Sequence[Callable[[], None]] = ()) -> None:
        """Computes one tile, and does `chores` in order while the tensor cores are busy.

        The chores are spread evenly: all blocks are at about the same k-tile, and a burst would starve the loads.
        """
        done = 1
        self._consume(is_first=True)
        for index, chore in enumerate(chores):
            due = 1 + index * k_tiles // len(chores)
            self._consume_many(due - done)
            chore()
            done = due
        self._consume_many(k_tiles - done)
        warpgroup.wait_group(0)
        self._release()

    def _consume_many(self, count: Any) -> None:
        if not isinstance(count, int) or count:
            repeat(0, count, 1, lambda _: self._consume(is_first=False))

    def _consume(self, is_first: bool) -> None:
        stage = self._cursor.take(self._ring.full)
        warpgroup.fence()
        for step in range(TILE_K // _MMA_K):
            at = None, None, step, stage
            mma = self._mma(accumulates=not is_first or step > 0)
            cute.gemm(mma, self.accumulators, self._a[at], self._b[at], self.accumulators)
        warpgroup.commit_group()
        if not is_first:
            warpgroup.wait_group(1)
            self._release()
        self._in_use.set(stage)

    def _release(self) -> None:
        """Every block of the cluster writes to this block's stages, so each is told."""
        cluster, lane = self._ring.config.sharers, cute.arch.lane_idx()
        barrier = self._ring.free + self._in_use.get()
        when(lane < cluster, lambda: cute.arch.mbarrier_arrive(barrier, lane if cluster > 1 else None))

    def _mma(self, accumulates: bool) -> cute.TiledMma:
        ring = self._ring
        majors = OperandMajorMode.K, OperandMajorMode.K if ring.spec.k_major else OperandMajorMode.MN
        shape = _MMA_M, self._shape[1], _MMA_K
        op = warpgroup.MmaF16BF16Op(ring.dtype, Float32, shape, warpgroup.OperandSource.SMEM, *majors[self._swap])
        mma = cute.make_tiled_mma(cute.make_mma_atom(op), (ring.config.mma_warps // 4, 1, 1))
        mma.set(warpgroup.Field.ACCUMULATE, accumulates)
        return mma
