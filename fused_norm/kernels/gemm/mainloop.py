"""The GEMM's main loop: one warp fills a ring of stages by TMA, and warpgroups multiply them with WGMMA."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.memory import SmemAllocator

from fused_norm.kernels.gemm.accumulators import BlockScales
from fused_norm.kernels.gemm.arguments import GemmArguments, Input
from fused_norm.kernels.gemm.barriers import Barriers, Cursor
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.instructions import EVICT_FIRST
from fused_norm.kernels.tracing import (
    CODE_TYPES,
    ELEMENT_TYPES,
    Variable,
    ptx_in_order,
    repeat,
    scalars_of,
    vector_of,
    when,
)
from fused_norm.kernels.units import ACCESS_BYTES

_MMA_M, _MMAS_PER_TILE = 64, 4
_SWIZZLE_SPAN = 1024  # bytes after which the 128-byte swizzle repeats


class Source(NamedTuple):
    """A matrix as TMA addresses it."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor

    def copy(
        self,
        at: tuple,
        destination: cute.Tensor,
        barrier: cute.Pointer,
        sharers: int = 1,
        share: Any = 0,
        **options: Any,
    ) -> None:
        """The tile with those numbers, or where blocks share it this block's part, to all of them."""
        sizes = cute.size(destination, [0]), cute.size(destination, [1])
        # As an offset, since CuTe gives a single k-tile a stride of 0, and one past the end must read zeros.
        box = cute.local_tile(cute.domain_offset((0, at[1] * sizes[1]), self.coordinates), sizes, (at[0], 0))
        whole = cute.group_modes(destination, 0, 2), cute.group_modes(box, 0, 2)
        destination, box = cpasync.tma_partition(self.atom, share, cute.make_layout(sharers), *whole)
        options |= {"mcast_mask": cutlass.Int16(2**sharers - 1)} if sharers > 1 else {}
        cute.copy(self.atom, box, destination, tma_bar_ptr=barrier, **options)


def _element_types(spec: GemmSpec) -> tuple[Any, Any]:
    """Of `a` and of the weights, as the tensor cores take them."""
    if spec.quantization and spec.quantization.a:
        return CODE_TYPES[spec.quantization.a], CODE_TYPES[spec.quantization.weights]
    return ELEMENT_TYPES[spec.dtype], ELEMENT_TYPES[spec.dtype]


def describe_sources(spec: GemmSpec, config: GemmConfig, args: GemmArguments) -> tuple[Source, ...]:
    """On the host: the weights, the two factors of each adapter, then `a` unless the kernel quantizes that."""

    def described(weight: Input, *sizes: int) -> Source:
        return _described(
            spec, _element_types(spec)[1], weight, sizes, config.output_n(spec), spec.k_major, config.sharers
        )

    sources = [described(weight, width, spec.k) for width, weight in zip(spec.weight_ns, args.weights, strict=True)]
    for width, (rows, weight) in zip(spec.weight_ns, args.adapters, strict=False):
        sources += (
            describe_rows(replace(spec, k=spec.rank), config, args._replace(a=rows)),
            described(weight, width, spec.rank),
        )
    return (*sources,) if spec.quantizes_rows else (*sources, describe_rows(spec, config, args))


def describe_rows(spec: GemmSpec, config: GemmConfig, args: GemmArguments) -> Source:
    return _described(spec, _element_types(spec)[0], args.a, (args.rows, spec.k), config.tile_m, True, 1)


def _described(spec: GemmSpec, dtype: Any, given: Input, sizes: tuple, box: int, k_major: bool, sharers: int) -> Source:
    address, stride = given[0], cute.assume(given[1], divby=8 * ACCESS_BYTES // dtype.width)
    layout = cute.make_layout(sizes, stride=(stride, 1) if k_major else (1, stride))
    matrix = cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=16), layout)
    op = cpasync.CopyBulkTensorTileG2SMulticastOp() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
    destination = cute.slice_(_staged_layout(dtype, (box, spec.tile_k, 1), k_major), (None, None, 0))
    return Source(*cpasync.make_tiled_tma_atom(op, matrix, destination, (box, spec.tile_k), sharers))


def _staged_layout(dtype: Any, shape: tuple[int, int, int], k_major: bool) -> cute.ComposedLayout:
    """K runs before the length in either layout, so the halves of a gated tile are laid out like tiles of their own."""
    kind = warpgroup.SmemLayoutAtomKind.K_SW128 if k_major else warpgroup.SmemLayoutAtomKind.MN_SW128
    return cute.tile_to_shape(warpgroup.make_smem_layout_atom(kind, dtype), shape, (1, 0, 2))


def allocate_tiles(shared: SmemAllocator, dtype: Any, shape: tuple[int, int, int], k_major: bool) -> cute.Tensor:
    layout = _staged_layout(dtype, shape, k_major)
    return shared.allocate_tensor(dtype, layout.outer, _SWIZZLE_SPAN, swizzle=layout.inner)


class Ring:
    """The stages in shared memory. Rows that the kernel quantizes itself have a tile for each k-tile instead."""

    def __init__(self, spec: GemmSpec, config: GemmConfig, stages: int, shared: SmemAllocator) -> None:
        self.spec, self.config, (a_type, weight_type) = spec, config, _element_types(spec)
        a_tiles = config.k_tiles_per_block(spec) if spec.quantizes_rows else stages
        self.a = allocate_tiles(shared, a_type, (config.tile_m, spec.tile_k, a_tiles), k_major=True)
        self.b = allocate_tiles(shared, weight_type, (config.tile_n, spec.tile_k, stages), spec.k_major)
        self.barriers = Barriers(stages, 1, config.mma_warps * config.sharers, shared)


class Loader:
    """The warp that fills the ring."""

    def __init__(self, ring: Ring, sources: Sequence[Source], block_in_cluster: Any) -> None:
        self._ring, self._sources, self._block_in_cluster = ring, sources, block_in_cluster
        self._cursor = Cursor.filling(ring.barriers)
        for source in sources:
            cpasync.prefetch_descriptor(source.atom)

    def load(self, tile: Tile, after_each: Callable[[Int32], None]) -> None:
        spec = self._ring.spec
        own_k_tiles = spec.k_tiles - spec.products * spec.adapter_k_tiles

        def load_one(weights: Sequence[Source], k_tile: Int32) -> None:
            self.request(weights, tile, k_tile)
            after_each(k_tile)

        def load_all(weights: Sequence[Source]) -> None:
            repeat(0, own_k_tiles, 1, partial(load_one, weights))
            for number in range(spec.products * spec.adapter_k_tiles):
                self._request_adapter(weights, tile, *divmod(number, spec.adapter_k_tiles))
                after_each(own_k_tiles + number)

        self.with_weights(tile, load_all)

    def with_weights(self, tile: Tile, body: Callable[[Sequence[Source]], None]) -> None:
        """Traces `body` for each output, since a descriptor cannot be selected at run time."""
        spec = self._ring.spec
        output = tile.pick([Int32(index) for index in range(len(spec.ns))])
        for index in range(len(spec.ns)):
            weights = self._sources[index * spec.products :][: spec.products]
            when(output == index, partial(body, weights))

    def _request_adapter(self, weights: Sequence[Source], tile: Tile, product: int, k_tile: int) -> None:
        """The other product's k-tile lies past the end of its adapter, where TMA gives zeros."""
        ring, spec = self._ring, self._ring.spec
        first = len(spec.weight_ns) + 2 * next(at for at, each in enumerate(self._sources) if each is weights[0])
        factors = self._sources[first:][: 2 * spec.products]
        k_tiles = [Int32(k_tile if each == product else spec.adapter_k_tiles) for each in range(spec.products)]
        stage = self._request_columns(factors[1::2], tile, k_tiles)
        factors[2 * product].copy(
            (tile.row // ring.config.tile_m, k_tile), ring.a[None, None, stage], ring.barriers.full + stage
        )

    def request(self, weights: Sequence[Source], tile: Tile, k_tile: Int32) -> None:
        self.request_rows(tile, k_tile, self.request_weights(weights, tile, k_tile))

    def request_weights(self, weights: Sequence[Source], tile: Tile, k_tile: Int32) -> Int32:
        """Into the next free stage, which is returned. It is full once its rows of `a` have arrived too."""
        return self._request_columns(weights, tile, [k_tile] * len(weights))

    def _request_columns(self, weights: Sequence[Source], tile: Tile, k_tiles: Sequence[Int32]) -> Int32:
        ring, config = self._ring, self._ring.config
        stage = self._cursor.take()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(ring.barriers.full + stage, config.stage_bytes(ring.spec))
        width = config.output_n(ring.spec)
        share = self._block_in_cluster if config.sharers > 1 else 0
        is_read_once = config.is_skinny and not config.is_stacked  # and so should not push anything out
        options = {"cache_policy": Int64(EVICT_FIRST)} if is_read_once else {}
        for index, (weight, k_tile) in enumerate(zip(weights, k_tiles, strict=True)):
            destination = cute.local_tile(ring.b[None, None, stage], (width, ring.spec.tile_k), (index, 0))
            at = tile.column // width, k_tile
            weight.copy(at, destination, ring.barriers.full + stage, config.sharers, share, **options)
        return stage

    def request_rows(self, tile: Tile, k_tile: Int32, stage: Int32) -> None:
        ring, at = self._ring, (tile.row // self._ring.config.tile_m, k_tile)
        if not ring.spec.quantizes_rows:
            self._sources[-1].copy(at, ring.a[None, None, stage], ring.barriers.full + stage)

    def wait_until_free(self) -> None:
        """A block must not exit while another may still signal its barriers."""
        if self._ring.config.sharers > 1:
            repeat(0, self._ring.barriers.stages, 1, lambda _: self._cursor.take())


class Multiplier:
    """A warpgroup that empties the ring into its 64 rows of accumulators.

    WGMMA's rows come in 64s and its columns in 8s, so a skinny tile is computed transposed.
    """

    def __init__(self, ring: Ring, warp: Int32) -> None:
        self._ring = ring
        self._cursor = Cursor.emptying(ring.barriers)
        self._in_use, self._consumed = Variable(Int32(0)), Variable(Int32(0))
        config = ring.config
        self._swap = slice(None, None, -1 if config.is_skinny else 1)
        self._shape: Any = (config.tile_m, config.tile_n)[self._swap]
        self._sum_type = Int32 if ring.a.element_type is cutlass.Int8 else Float32
        mma, (left, right) = self._mma(accumulates=False), (ring.a, ring.b)[self._swap]
        share = mma.get_slice(warp // 4 * 128)
        self._a, self._b = mma.make_fragment_A(share.partition_A(left)), mma.make_fragment_B(share.partition_B(right))
        self._accumulators = cute.make_rmem_tensor(mma.partition_shape_C(self._shape), self._sum_type)
        self._sums = cute.make_rmem_tensor(cute.size(self._accumulators), Float32)

    def multiply(
        self, k_tiles: Any, scales: BlockScales | None, chores: Sequence[Callable[[], None]] = ()
    ) -> cute.Tensor:
        """Computes one tile in fp32, and does `chores` in order while the tensor cores are busy.

        The chores are spread evenly: all blocks are at about the same k-tile, and a burst would starve the loads.
        """
        consume, done = partial(self._promote, scales) if self._ring.spec.promotes else self._accumulate, 1

        def consume_many(count: Any) -> None:
            if not isinstance(count, int) or count:
                repeat(0, count, 1, lambda _: consume(False))

        consume(True)
        for index, chore in enumerate(chores):
            due = 1 + index * k_tiles // len(chores)
            consume_many(due - done)
            chore()
            done = due
        consume_many(k_tiles - done)
        if self._ring.spec.promotes:
            return self._sums
        warpgroup.wait_group(0)
        self._release()
        if self._sum_type is Float32:
            return self._accumulators
        self._sums.store(vector_of(list(map(Float32, scalars_of(self._accumulators.load())))))
        return self._sums

    def _accumulate(self, is_first: bool) -> None:
        stage = self._start(is_first)
        if not is_first:
            warpgroup.wait_group(1)
            self._release()
        self._in_use.set(stage)

    def _promote(self, scales: BlockScales | None, is_first: bool) -> None:
        self._in_use.set(self._start(afresh=True))
        factors = scales.take() if scales else [Float32(1.0)] * cute.size(self._sums)
        warpgroup.wait_group(0)
        self._release()
        for index, factor in enumerate(factors):  # in place, or the compiler would put them off and copy the terms
            terms = Float32(self._accumulators[index]), factor, Float32(0.0) if is_first else self._sums[index]
            (self._sums[index],) = ptx_in_order("fma.rn.f32 $0, $1, $2, $3;", [Float32], *terms)

    def _start(self, afresh: bool) -> Int32:
        """The products of the next stage, which is returned."""
        a_tile = stage = self._cursor.take()
        if self._ring.spec.quantizes_rows:
            self._consumed.set((a_tile := self._consumed.get()) + 1)
        left, right = (a_tile, stage)[self._swap]
        warpgroup.fence()
        for step in range(_MMAS_PER_TILE):
            mma, sums = self._mma(accumulates=not afresh or step > 0), self._accumulators
            cute.gemm(mma, sums, self._a[None, None, step, left], self._b[None, None, step, right], sums)
        warpgroup.commit_group()
        return stage

    def _release(self) -> None:
        """Every block of the cluster writes to this block's stages, so each is told."""
        cluster, lane = self._ring.config.sharers, cute.arch.lane_idx()
        barrier = self._ring.barriers.free + self._in_use.get()
        when(lane < cluster, lambda: cute.arch.mbarrier_arrive(barrier, lane if cluster > 1 else None))

    def _mma(self, accumulates: bool) -> cute.TiledMma:
        ring = self._ring
        majors = OperandMajorMode.K, OperandMajorMode.K if ring.spec.k_major else OperandMajorMode.MN
        shape = _MMA_M, self._shape[1], ring.spec.tile_k // _MMAS_PER_TILE
        options = self._sum_type, shape, warpgroup.OperandSource.SMEM, *majors[self._swap]
        types = _element_types(ring.spec)[self._swap]
        if ring.spec.quantization:
            op = (warpgroup.MmaF8Op if self._sum_type is Float32 else warpgroup.MmaI8Op)(*types, *options)
        else:
            op = warpgroup.MmaF16BF16Op(types[0], *options)
        mma = cute.make_tiled_mma(cute.make_mma_atom(op), (ring.config.mma_warps // 4, 1, 1))
        mma.set(warpgroup.Field.ACCUMULATE, accumulates)
        return mma
