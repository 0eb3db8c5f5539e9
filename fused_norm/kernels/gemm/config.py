"""What a GEMM kernel computes (`GemmSpec`) and how it is tiled (`GemmConfig`)."""

from dataclasses import dataclass

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.units import FULL_ALIGNMENT, ceil_div

GEMM_DTYPES = (torch.float16, torch.bfloat16)
MOST_WEIGHTS = 3
MOST_ROWS = 2**30  # tile coordinates are 32-bit
VECTOR = FULL_ALIGNMENT  # divides every width, address and row stride

TILE_M = 128
TILE_K = 64
WARP_ROWS = 16
MMA_WARPS = TILE_M // WARP_ROWS
CHUNK = 64  # columns that the epilogue transposes at a time

SKINNY_ROWS = 8, 16, 32, 64  # the tiles of the main loop for few rows
PAIR_WORDS = 2 * CHUNK + 4  # two rows of fp32 sums in shared memory, padded to spread them over the banks
SPLITS = 1, 2, 3, 4, 6, 8
_ENOUGH_BLOCKS = 96


@dataclass(frozen=True)
class GemmSpec:
    """All that is fixed when a GEMM kernel is compiled. `gemm_parts.py` has the algebra."""

    dtype: torch.dtype
    k: int
    ns: tuple[int, ...]  # of each output
    k_major: bool = True  # in the weights, as in `nn.Linear`
    partials: int = 0  # sums of squares a row, from which the rows' scale is computed
    reads_rstd: bool = False  # the rows' scale is given instead
    eps_is_floor: bool = False
    has_alpha: bool = False
    bias: bool = False
    addend: bool = False  # a matrix in the place of the bias
    activation: str | None = None
    gated: bool = False  # two weights make one output
    gradient_of: str | None = None  # an activation, whose backward makes an output for each of `products`
    products: int = 0  # matrices that an activation reads: stored before it, or loaded for its backward
    residual: torch.dtype | None = None
    output: torch.dtype | None = None
    sums_squares: bool = False
    gamma: torch.dtype | None = None
    stores_scaled: bool = False

    @property
    def weights_per_output(self) -> int:
        return 2 if self.gated else 1

    @property
    def scales_rows(self) -> bool:
        return bool(self.partials or self.reads_rstd)

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, TILE_K)


@dataclass(frozen=True)
class GemmConfig:
    """A cluster's blocks lie one above the other and share the loads of a weight tile. Skinny ones split K."""

    tile_n: int  # columns of accumulators
    cluster: int = 2
    tile_m: int = TILE_M

    @property
    def is_skinny(self) -> bool:
        """One tile then holds all the rows."""
        return self.tile_m < TILE_M

    @property
    def sharers(self) -> int:
        return 1 if self.is_skinny else self.cluster

    @property
    def mma_warps(self) -> int:
        return 4 if self.is_skinny else MMA_WARPS

    @property
    def most_partials(self) -> int:
        """That the kernel can reduce itself. They wait in registers."""
        return 256 if self.is_skinny else 32

    @property
    def stage_bytes(self) -> int:
        return 2 * TILE_K * (self.tile_m + self.tile_n)

    @property
    def staged_chunks(self) -> int:
        return 2 if self.tile_n % (2 * CHUNK) == 0 else 1

    @property
    def pairs_per_block(self) -> int:
        """Of rows, whose epilogue one block of a skinny cluster does."""
        return ceil_div(self.tile_m // 2, self.cluster)

    @property
    def exchanged_words(self) -> int:
        return self.cluster * self.tile_n // CHUNK * self.pairs_per_block * PAIR_WORDS

    def stages(self, spec: GemmSpec, chip: Chip) -> int:
        if not self.is_skinny:
            barriers_and_padding, staging = 2048, 2 * TILE_M * CHUNK * self.staged_chunks
            return (chip.shared_memory - staging - barriers_and_padding) // self.stage_bytes
        barriers = 512
        fitting = (chip.shared_memory - 4 * self.exchanged_words - barriers) // self.stage_bytes
        return min(fitting, ceil_div(spec.k_tiles, self.cluster))

    def output_n(self, spec: GemmSpec) -> int:
        """Of one tile."""
        return self.tile_n // spec.weights_per_output

    def column_tiles(self, spec: GemmSpec) -> tuple[int, ...]:
        """For each output."""
        return tuple(ceil_div(width, self.output_n(spec)) for width in spec.ns)

    def skinny_blocks(self, spec: GemmSpec) -> int:
        return sum(self.column_tiles(spec)) * self.cluster


CONFIGS = GemmConfig(256), GemmConfig(192), GemmConfig(128, cluster=1)


def configs_for(spec: GemmSpec, rows: int) -> list[GemmConfig]:
    if rows <= SKINNY_ROWS[-1]:
        return [skinny_config(spec, rows)]
    wide = CONFIGS[bool(spec.gradient_of) :]  # the widest leaves no registers for the loads of an activation's backward
    return [config for config in wide if config.output_n(spec) % CHUNK == 0]


def skinny_config(spec: GemmSpec, rows: int) -> GemmConfig:
    """K is split no further than it takes to keep memory busy."""
    tile_m = next(each for each in SKINNY_ROWS if each >= rows)
    configs = [GemmConfig(CHUNK * spec.weights_per_output, each, tile_m) for each in SPLITS if each <= spec.k_tiles]
    return next((each for each in configs if each.skinny_blocks(spec) >= _ENOUGH_BLOCKS), configs[-1])
