"""The GEMM for up to a few hundred rows, where streaming the weights counts and large tiles would be too few.

Each cluster has 64 columns of one output, and its blocks split K. As a kernel drains, the next one's blocks
start wherever there is room, and fill their rings with weights before their input is ready.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.accumulators import LANES_PER_ROW, FinishSums, Operands
from fused_norm.kernels.gemm.arguments import GemmArguments, example_arguments, unpacked
from fused_norm.kernels.gemm.config import VECTOR, GemmConfig, GemmSpec
from fused_norm.kernels.gemm.epilogue import Epilogue
from fused_norm.kernels.gemm.exchange import Exchange
from fused_norm.kernels.gemm.mainloop import Loader, Multiplier, Ring, Source, describe_sources
from fused_norm.kernels.gemm.tiles import Tile
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import either, repeat, when
from fused_norm.kernels.units import WARP


class SkinnyGemm:
    def __init__(self, spec: GemmSpec, config: GemmConfig, chip: Chip) -> None:
        assert not spec.centers, "with few rows, folding a LayerNorm into the weights costs more than it saves"
        self.spec, self.config, self.chip = spec, config, chip

    def example_arguments(self) -> tuple[Any, ...]:
        return *example_arguments(self.spec), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        config, args = self.config, unpacked(self.spec, arguments[:-1])
        row_tiles = (args.rows + config.tile_m - 1) // config.tile_m if config.is_stacked else 1
        self.kernel(arguments[:-1], describe_sources(self.spec, config, args)).launch(
            grid=[config.skinny_blocks(self.spec), row_tiles, 1],
            block=[(config.mma_warps + 1) * WARP, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 else None,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...], sources: tuple[Source, ...]) -> None:
        self._run(unpacked(self.spec, arguments), sources)

    def _run(self, args: GemmArguments, sources: tuple[Source, ...]) -> None:
        spec, config, shared = self.spec, self.config, SmemAllocator()
        column_tile, rank = cute.arch.block_idx()[0] // config.cluster, cute.arch.block_idx()[0] % config.cluster
        first_row = cute.arch.block_idx()[1] * config.tile_m if config.is_stacked else Int32(0)
        tile, rows = Tile.at(spec, config, first_row, column_tile), cutlass.min(args.rows - first_row, config.tile_m)
        first, end = (each * spec.k_tiles // config.cluster for each in (rank, rank + 1))
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        ring = Ring(spec, config, config.stages(spec, self.chip), shared)
        loader, exchange = Loader(ring, sources, 0), Exchange(config, rows, rank, shared)
        ring.initialise()

        def stream(weights: Sequence[Source]) -> None:
            early = cutlass.min(end - first, ring.stages)
            when(args.weights_are_settled == 0, wait_for_previous)
            repeat(first, first + early, 1, partial(loader.request_weights, weights, tile))
            exchange.wait_for_peers()
            wait_for_previous()
            repeat(0, early, 1, lambda stage: loader.request_rows(tile, first + stage, stage))
            repeat(first + early, end, 1, partial(loader.request, weights, tile))
            let_next_start()  # no sooner, or memory would idle between the two kernels

        def compute() -> None:
            self._compute(Operands(spec, config, args, Int32(0)), tile, Multiplier(ring, warp), end - first, exchange)

        either(warp < config.mma_warps, compute, lambda: loader.with_weights(tile, stream))

    def _compute(
        self, operands: Operands, tile: Tile, multiplier: Multiplier, k_tiles: Int32, exchange: Exchange
    ) -> None:
        finish, epilogue = FinishSums(operands), Epilogue(operands)
        column, end = tile.column + cute.arch.lane_idx() % LANES_PER_ROW * VECTOR, tile.row + exchange.rows
        places = [operands.place(tile, step, tile.row + exchange.row(step), column, end) for step in exchange.steps]
        epilogue.warm(places[0])
        exchange.wait_for_peers()
        wait_for_previous()
        fetched = [(finish.fetch(place), epilogue.fetch(place)) for place in places]
        multiplier.multiply(k_tiles)
        exchange.send(multiplier.accumulators)
        for step, (place, (for_sums, for_epilogue)) in enumerate(zip(places, fetched, strict=True)):
            epilogue.run(finish.apply(exchange.sums(step), for_sums), place, for_epilogue)


SkinnyGemm.kernel.set_name_prefix("fused_norm_skinny_gemm", remove_cutlass_symbol=True, keep_mangled_name=False)
