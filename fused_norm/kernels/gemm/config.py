"""How a GEMM kernel is tiled."""

from dataclasses import dataclass

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.spec import CHUNK, QUANTIZED_TILE_K, TILE_K, GemmSpec
from fused_norm.kernels.units import ACCESS_BYTES, ceil_div, round_up

TILE_M = 128
WARP_ROWS = 16
MMA_WARPS = TILE_M // WARP_ROWS
PAIR_WORDS = 2 * CHUNK + 4  # two rows of fp32 sums in shared memory, padded to spread them over the banks
COUNTERS = 4096  # of each kernel with large tiles, in its own module
LINE = 128  # bytes of the caches

_MOST_STAGES = 32
_SMALL_SHARED_MEMORY = 100 * 1024
_RESERVED_BYTES = 1024  # of shared memory, by the system for each block


@dataclass(frozen=True)
class GemmConfig:
    """A cluster's blocks lie one above the other and share the loads of a weight tile. Skinny ones split K."""

    tile_n: int  # columns of accumulators
    cluster: int = 2
    tile_m: int = TILE_M
    is_stacked: bool = False  # skinny tiles, as many above one another as the rows need

    def to_numbers(self) -> tuple[int, ...]:
        """As a tuning table has them."""
        return self.tile_n, self.cluster, self.tile_m, *[1] * self.is_stacked

    @property
    def is_skinny(self) -> bool:
        """Unless they are stacked, one tile then holds all the rows."""
        return self.tile_m < TILE_M or self.is_stacked

    @property
    def sharers(self) -> int:
        return 1 if self.is_skinny else self.cluster

    @property
    def mma_warps(self) -> int:
        return 4 if self.is_skinny else MMA_WARPS

    @property
    def decodes_for_wgmma(self) -> bool:
        """On Hopper, where only the weights are quantized. With fewer rows, `mma.sync` keeps up with memory."""
        return self.tile_m > 16

    @property
    def most_partials(self) -> int:
        """That the kernel can reduce itself. They wait in registers."""
        return 256 if self.is_skinny and not self.is_stacked else 32

    def stage_bytes(self, spec: GemmSpec) -> int:
        row_bytes = 2 * QUANTIZED_TILE_K if spec.decodes else 0 if spec.quantizes_rows else 2 * TILE_K
        return self.tile_n // CHUNK * spec.packed_chunk_bytes + self.tile_m * row_bytes

    def k_tiles_per_block(self, spec: GemmSpec) -> int:
        """At most, of a skinny one."""
        return ceil_div(spec.k_tiles, self.cluster)

    def blocks_per_multiprocessor(self, spec: GemmSpec, chip: Chip) -> int:
        """One block's four warps are too few to take weights through their registers as fast as memory delivers."""
        has_room = self.tile_m * spec.products <= (64 if chip.shared_memory > _SMALL_SHARED_MEMORY else 16)
        return 2 if (spec.decodes or not chip.has_wgmma) and has_room else 1

    def meets_in_memory(self, chip: Chip) -> bool:
        """Whether the blocks that split K do. Only the main loops for Hopper form clusters."""
        return self.cluster > 1 and not chip.has_wgmma

    @property
    def meeting_bytes(self) -> int:
        """For one tile: a line with its ticket, and then each block's sums."""
        return LINE + round_up(4 * self.cluster * self.tile_n // CHUNK * self.tile_m // 2 * PAIR_WORDS, LINE)

    @property
    def staged_chunks(self) -> int:
        return 2 if self.tile_n % (2 * CHUNK) == 0 else 1

    @property
    def exchanged_words(self) -> int:
        """In the shared memory of one block of a skinny cluster."""
        return self.cluster * self.tile_n // CHUNK * ceil_div(self.tile_m // 2, self.cluster) * PAIR_WORDS

    def own_scales(self, spec: GemmSpec) -> int:
        """Of the rows that it quantizes itself: for each one scale a k-tile, and after those one maximum a warp."""
        return self.tile_m * (spec.k_tiles + self.mma_warps)

    def stages(self, spec: GemmSpec, chip: Chip) -> int:
        if not self.is_skinny:
            barriers_and_padding, staging = 2048, 2 * TILE_M * CHUNK * self.staged_chunks
            return (chip.shared_memory - staging - barriers_and_padding) // self.stage_bytes(spec)
        room = (chip.shared_memory + _RESERVED_BYTES) // self.blocks_per_multiprocessor(spec, chip) - _RESERVED_BYTES
        barriers, k_tiles = 16 * _MOST_STAGES, self.k_tiles_per_block(spec)
        own_rows = (self.tile_m * k_tiles * spec.tile_k + 4 * self.own_scales(spec)) * spec.quantizes_rows
        exchanged = ACCESS_BYTES if self.meets_in_memory(chip) else 4 * self.exchanged_words
        return min((room - exchanged - barriers - own_rows) // self.stage_bytes(spec), k_tiles, _MOST_STAGES)

    def output_n(self, spec: GemmSpec) -> int:
        """Of one tile."""
        return self.tile_n // spec.products

    def column_tiles(self, spec: GemmSpec) -> tuple[int, ...]:
        """For each output."""
        return tuple(ceil_div(width, self.output_n(spec)) for width in spec.ns)

    def tile_widths(self, spec: GemmSpec) -> tuple[int, ...]:
        """Across the first output."""
        return tuple(
            min(self.output_n(spec), spec.ns[0] - first) for first in range(0, spec.ns[0], self.output_n(spec))
        )

    def skinny_blocks(self, spec: GemmSpec) -> int:
        """For one row of tiles."""
        return sum(self.column_tiles(spec)) * self.cluster
