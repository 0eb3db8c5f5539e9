"""The GEMM for up to a few hundred rows, where streaming the weights counts and large tiles would be too few.

Some blocks split K for each 64 columns of one output, as a cluster on Hopper. As a kernel drains, the next one's blocks
start wherever there is room, and fill their rings with weights before their input is ready.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, FinishSums, Operands, block_scales
from fused_norm.kernels.gemm.arguments import GemmArguments, example_arguments, unpacked
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.decoding import WarpgroupMultiplier, WarpMultiplier
from fused_norm.kernels.gemm.epilogue import Epilogue
from fused_norm.kernels.gemm.exchange import Exchange, ExchangeInMemory
from fused_norm.kernels.gemm.mainloop import Loader, Multiplier, Ring, Source, describe_rows, describe_sources
from fused_norm.kernels.gemm.packed_ring import PackedLoader, PackedRing
from fused_norm.kernels.gemm.quantized_rows import QuantizedRows
from fused_norm.kernels.gemm.spec import VECTOR, GemmSpec
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import either, repeat, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP


class _Share(NamedTuple):
    """A block's part of the work."""

    tile: Tile
    rows: Int32
    rank: Int32  # in its cluster
    first: Int32  # k-tile
    end: Int32
    warp: Int32


class SkinnyGemm:
    def __init__(self, spec: GemmSpec, config: GemmConfig, chip: Chip) -> None:
        assert not spec.centers, "with few rows, folding a LayerNorm into the weights costs more than it saves"
        self.spec, self.config, self.chip = spec, config, chip
        self._uses_registers = spec.decodes or not chip.has_wgmma
        self._decodes_for_wgmma = spec.decodes and chip.has_wgmma and config.decodes_for_wgmma

    def example_arguments(self) -> tuple[Any, ...]:
        return *example_arguments(self.spec), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        spec, config, args = self.spec, self.config, unpacked(self.spec, arguments[:-1])
        row_tiles = (args.rows + config.tile_m - 1) // config.tile_m if config.is_stacked else 1
        self.kernel(arguments[:-1], self._sources(args)).launch(
            grid=[config.skinny_blocks(spec), row_tiles, 1],
            block=[(config.mma_warps + 1 + self._uses_registers) * WARP, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 and not config.meets_in_memory(self.chip) else None,
            min_blocks_per_mp=config.blocks_per_multiprocessor(spec, self.chip),
            preferred_smem_carveout=100,
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...], sources: tuple[Source, ...]) -> None:
        self._run(unpacked(self.spec, arguments), sources)

    def _sources(self, args: GemmArguments) -> tuple[Source, ...]:
        if not self._uses_registers:
            return describe_sources(self.spec, self.config, args)
        return (describe_rows(self.spec.dequantized(), self.config, args),) if self._decodes_for_wgmma else ()

    def _run(self, args: GemmArguments, sources: tuple[Source, ...]) -> None:
        spec, config = self.spec, self.config
        column_tile, rank = cute.arch.block_idx()[0] // config.cluster, cute.arch.block_idx()[0] % config.cluster
        first_row = cute.arch.block_idx()[1] * config.tile_m if config.is_stacked else Int32(0)
        tile, rows = Tile.at(spec, config, first_row, column_tile), cutlass.min(args.rows - first_row, config.tile_m)
        first, end = (each * spec.k_tiles // config.cluster for each in (rank, rank + 1))
        share = _Share(tile, rows, rank, first, end, cute.arch.make_warp_uniform(cute.arch.warp_idx()))
        (self._through_registers if self._uses_registers else self._multiply)(args, sources, share)

    def _multiply(self, args: GemmArguments, sources: tuple[Source, ...], share: _Share) -> None:
        """By TMA and WGMMA."""
        spec, config, shared, (tile, rows, rank, first, end, warp) = self.spec, self.config, SmemAllocator(), share
        ring = Ring(spec, config, config.stages(spec, self.chip), shared)
        loader, exchange = Loader(ring, sources, 0), Exchange(config, rows, rank, shared)
        own_scales = None
        if spec.quantizes_rows:
            own_scales = shared.allocate_array(Float32, config.own_scales(spec), byte_alignment=ACCESS_BYTES)
        operands = Operands(spec, config, args, Int32(0), own_scales)
        ring.barriers.initialise()

        def stream(weights: Sequence[Source]) -> None:
            early = cutlass.min(end - first, ring.barriers.stages)
            when(args.weights_are_settled == 0, wait_for_previous)
            repeat(first, first + early, 1, partial(loader.request_weights, weights, tile))
            exchange.wait_for_peers()
            wait_for_previous()
            repeat(0, early, 1, lambda stage: loader.request_rows(tile, first + stage, stage))
            repeat(first + early, end, 1, partial(loader.request, weights, tile))
            let_next_start()  # no sooner, or memory would idle between the two kernels

        def compute() -> None:
            multiplier = Multiplier(ring, warp)
            own = QuantizedRows(operands, Int32(ring.a.iterator.toint()), first, end) if spec.quantizes_rows else None
            scales = partial(block_scales, operands, tile, first, end)
            self._compute(operands, tile, exchange, lambda: multiplier.multiply(end - first, scales()), own)

        either(warp < config.mma_warps, compute, lambda: loader.with_weights(tile, stream))

    def _through_registers(self, args: GemmArguments, sources: tuple[Source, ...], share: _Share) -> None:
        """By `cp.async`: for quantized weights, and on every other chip."""
        spec, config, shared, (tile, rows, _, first, end, warp) = self.spec, self.config, SmemAllocator(), share
        operands = Operands(spec, config, args, Int32(0))
        ring = PackedRing(operands, tile, config.stages(spec, self.chip), self._decodes_for_wgmma, shared)
        loader, exchange = PackedLoader(ring, first, end), self._exchange(args, share, shared)
        ring.barriers.initialise()

        def stream_rows() -> None:
            wait_for_previous()
            loader.load_rows_by_tma(*sources) if sources else loader.load_rows(rows)
            let_next_start()

        def stream() -> None:
            exchange.wait_for_peers()
            when(args.weights_are_settled == 0, wait_for_previous)
            either(warp == config.mma_warps, loader.load_weights, stream_rows)
            cute.arch.cp_async_commit_group()
            cute.arch.cp_async_wait_group(0)

        def compute() -> None:
            multiplier = WarpgroupMultiplier if self._decodes_for_wgmma else WarpMultiplier
            self._compute(operands, tile, exchange, partial(multiplier(ring, warp).multiply, first, end))

        either(warp < config.mma_warps, compute, stream)

    def _exchange(self, args: GemmArguments, share: _Share, shared: SmemAllocator) -> Exchange:
        config = self.config
        if not config.meets_in_memory(self.chip):
            return Exchange(config, share.rows, share.rank, shared)
        assert not config.is_stacked, "each column tile has one place to meet"
        place = args.meeting + Int64(share.tile.column_tile) * config.meeting_bytes
        return ExchangeInMemory(config, share.rows, share.rank, shared, place)

    def _compute(
        self,
        operands: Operands,
        tile: Tile,
        exchange: Exchange,
        multiply: Callable[[], cute.Tensor],
        own_rows: QuantizedRows | None = None,
    ) -> None:
        column, end = tile.column + cute.arch.lane_idx() % LANES_PER_ROW * VECTOR, tile.row + exchange.rows
        places = [operands.place(tile, step, tile.row + exchange.row(step), column, end) for step in exchange.steps]
        (epilogue := Epilogue(operands)).warm(places[0])
        exchange.wait_for_peers()
        wait_for_previous()
        if own_rows:
            own_rows.store()
        finish = FinishSums(operands, places[0])
        fetched = [(finish.fetch(place), epilogue.fetch(place)) for place in places]
        exchange.open()

        def run_epilogue() -> None:
            for step, (place, (for_sums, for_epilogue)) in enumerate(zip(places, fetched, strict=True)):
                epilogue.run(finish.apply(exchange.sums(step), for_sums), place, for_epilogue)

        exchange.send(multiply(), run_epilogue)


SkinnyGemm.kernel.set_name_prefix("fused_norm_skinny_gemm", remove_cutlass_symbol=True, keep_mangled_name=False)
