"""What a GEMM kernel computes (`GemmSpec`) and how it is tiled (`GemmConfig`)."""

from dataclasses import dataclass

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.row_config import FULL_ALIGNMENT

GEMM_DTYPES = (torch.float16, torch.bfloat16)
MOST_WEIGHTS = 3
MOST_ROWS = 2**30  # tile coordinates are 32-bit
MOST_FOLDED_PARTIALS = 32  # they wait in registers
VECTOR = FULL_ALIGNMENT  # divides every width, address and row stride

TILE_ROWS = 128
TILE_DEPTH = 64
WARP_ROWS = 16
MMA_WARPS = TILE_ROWS // WARP_ROWS
CHUNK = 64  # columns that the epilogue transposes at a time


@dataclass(frozen=True)
class GemmSpec:
    """All that is fixed when a GEMM kernel is compiled. `gemm_parts.py` has the algebra."""

    dtype: torch.dtype
    depth: int
    widths: tuple[int, ...]  # of each output
    depth_is_contiguous: bool = True  # in the weights, as in `nn.Linear`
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


@dataclass(frozen=True)
class GemmConfig:
    tile_width: int  # columns of accumulators
    cluster: int = 2  # blocks, one above the other, that share the loads of a weight tile

    @property
    def stage_bytes(self) -> int:
        return 2 * TILE_DEPTH * (TILE_ROWS + self.tile_width)

    @property
    def staged_chunks(self) -> int:
        return 2 if self.tile_width % (2 * CHUNK) == 0 else 1

    def stages(self, chip: Chip) -> int:
        barriers_and_padding = 2048
        staging = 2 * TILE_ROWS * CHUNK * self.staged_chunks
        return (chip.shared_memory - staging - barriers_and_padding) // self.stage_bytes

    def output_width(self, spec: GemmSpec) -> int:
        """Of one tile."""
        return self.tile_width // spec.weights_per_output

    def column_tiles(self, spec: GemmSpec) -> tuple[int, ...]:
        """For each output."""
        return tuple(-(-width // self.output_width(spec)) for width in spec.widths)


CONFIGS = GemmConfig(256), GemmConfig(192), GemmConfig(128, cluster=1)


def configs_for(spec: GemmSpec) -> list[GemmConfig]:
    """The widest tile leaves no registers for the loads of an activation's backward."""
    return [config for config in CONFIGS[bool(spec.gradient_of) :] if config.output_width(spec) % CHUNK == 0]
