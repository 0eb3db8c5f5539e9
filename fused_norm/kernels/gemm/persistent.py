"""The Hopper GEMM: persistent, warp-specialised, with each tile's epilogue hidden in the next tile's main loop."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.accumulators import Operands, accumulator_parts, block_scales
from fused_norm.kernels.gemm.arguments import GemmArguments, example_arguments, unpacked
from fused_norm.kernels.gemm.claims import Claims
from fused_norm.kernels.gemm.config import MMA_WARPS, TILE_M, WARP_ROWS, GemmConfig
from fused_norm.kernels.gemm.drain import Drain, HeldTile
from fused_norm.kernels.gemm.mainloop import Loader, Multiplier, Ring, Source, describe_sources
from fused_norm.kernels.gemm.spec import CHUNK, VECTOR, GemmSpec
from fused_norm.kernels.gemm.tiles import Schedule, Tile
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import ELEMENT_TYPES, Variable, either, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP
from fused_norm.program.recipe import dtype_named

# Registers move between whole warpgroups, so the loading warp brings three idle ones.
_THREADS = (MMA_WARPS + 4) * WARP
_LOADER_REGISTERS, _MMA_REGISTERS = 24, 240
_LOOKAHEAD = 2  # steps; one does not cover a trip to memory, and three gain nothing
_LONG_LOOKAHEAD = 4  # for an activation's backward, whose steps are shorter than a trip to memory
_LAST_TILES_REGISTERS = 96  # for loads, in the accumulators' place
_PREFETCHED_ROWS = 8  # for each k-tile


class Gemm:
    def __init__(self, spec: GemmSpec, config: GemmConfig, chip: Chip) -> None:
        self.spec, self.config, self.chip = spec, config, chip

    def example_arguments(self) -> tuple[Any, ...]:
        return *example_arguments(self.spec), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        config, args = self.config, unpacked(self.spec, arguments[:-1])
        clusters = cutlass.min(Schedule(self.spec, config, args.rows).length, args.multiprocessors // config.cluster)
        self.kernel(arguments[:-1], describe_sources(self.spec, config, args)).launch(
            grid=[clusters * config.cluster, 1, 1],
            block=[_THREADS, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 else None,
            min_blocks_per_mp=1,
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...], sources: tuple[Source, ...]) -> None:
        self._run(unpacked(self.spec, arguments), sources)

    def _run(self, args: GemmArguments, sources: tuple[Source, ...]) -> None:
        shared = SmemAllocator()
        ring = Ring(self.spec, self.config, self.config.stages(self.spec, self.chip), shared)
        staged = TILE_M * CHUNK * self.config.staged_chunks
        staging = shared.allocate_array(ELEMENT_TYPES[self.spec.dtype], staged, byte_alignment=128)
        schedule = Schedule(self.spec, self.config, args.rows)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        claims = Claims(schedule, self.config.cluster, args.counter, shared)
        ring.barriers.initialise(for_the_cluster=self.config.sharers > 1)

        def load() -> None:
            cute.arch.setmaxregister_decrease(_LOADER_REGISTERS)
            when(warp == MMA_WARPS, lambda: self._load(args, ring, sources, schedule, claims))

        def compute() -> None:
            cute.arch.setmaxregister_increase(_MMA_REGISTERS)
            held = HeldTile(Operands(self.spec, self.config, args, warp * WARP_ROWS), staging)
            self._compute(Multiplier(ring, warp), held, schedule, claims)

        either(warp < MMA_WARPS, compute, load)

    def _load(
        self, args: GemmArguments, ring: Ring, sources: tuple[Source, ...], schedule: Schedule, claims: Claims
    ) -> None:
        loader = Loader(ring, sources, schedule.block_in_cluster)
        wait_for_previous()

        def load_tile(index: Int32) -> None:
            tile = schedule.tile(index)
            is_last = schedule.is_in_last_wave(index)
            loader.load(tile, lambda k_tile: self._prefetch_inputs(is_last, args, tile, self.spec.k_tiles - 1 - k_tile))

        claims.for_each(load_tile, is_loader=True)
        loader.wait_until_free()

    def _prefetch_inputs(self, is_last: Boolean, args: GemmArguments, tile: Tile, remaining: Int32) -> None:
        """Nothing hides the last tile's epilogue, so what that reads comes into L2 during the last k-tiles."""
        spec, lane = self.spec, cute.arch.lane_idx()
        matrices = [
            (*place, dtype_named(operand.dtype).itemsize)
            for operand, place in zip(spec.loaded, args.loaded, strict=True)
            if operand.has_columns and operand.rows == "each"
        ]
        row = tile.row + remaining * _PREFETCHED_ROWS + lane

        def prefetch() -> None:
            for start, stride, item_size in matrices:
                address = start + (Int64(row) * stride + tile.column) * item_size
                size = cutlass.min(spec.ns[0] - tile.column, self.config.tile_n) * item_size
                if item_size * VECTOR < ACCESS_BYTES:  # a mask's rows are aligned to less than the instruction needs
                    before = Int32(address) & ACCESS_BYTES - 1
                    address, size = address - before, (before + size + ACCESS_BYTES - 1) & -ACCESS_BYTES
                cute.arch.inline_ptx("cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};", read_only_args=[address, size])

        if matrices:
            when(is_last & (lane < _PREFETCHED_ROWS) & (row < cutlass.min(args.rows, tile.row + TILE_M)), prefetch)

    def _compute(self, multiplier: Multiplier, held: HeldTile, schedule: Schedule, claims: Claims) -> None:
        rows = held.operands.args.rows
        lookahead = _LONG_LOOKAHEAD if self.spec.computes_on_loads else _LOOKAHEAD
        # Nothing is held during the first tile, so its chores get no rows to store.
        held_index, held_rows = Variable(schedule.first), Variable(Int32(0))

        def compute_tile(index: Int32) -> None:
            drain = Drain(held, schedule.tile(held_index.get()), held_rows.get(), lookahead)
            parts = accumulator_parts(held.operands, tile := schedule.tile(index))
            scales = block_scales(held.operands, tile, Int32(0), Int32(self.spec.k_tiles))
            held.take(multiplier.multiply(self.spec.k_tiles, scales, drain.chores(parts)), parts)
            held_index.set(index)
            held_rows.set(rows)

        wait_for_previous()
        claims.for_each(compute_tile)
        let_next_start()
        lookahead = max(lookahead, _LAST_TILES_REGISTERS // max(self.spec.registers_per_step, 1))
        for chore in Drain(held, schedule.tile(held_index.get()), rows, lookahead).chores():
            chore()


Gemm.kernel.set_name_prefix("fused_norm_gemm", remove_cutlass_symbol=True, keep_mangled_name=False)
