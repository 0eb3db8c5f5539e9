"""What a GEMM kernel computes (`GemmSpec`) and how it is tiled (`GemmConfig`)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.quantization import Quantization, scale_operand
from fused_norm.kernels.units import FULL_ALIGNMENT, ceil_div, round_up
from fused_norm.program.ir import PARTIALS, Operand, Program
from fused_norm.program.recipe import dtype_named, name_of

GEMM_DTYPES = (torch.float16, torch.bfloat16)
MOST_WEIGHTS = 3
MOST_ROWS = 2**30  # tile coordinates are 32-bit
VECTOR = FULL_ALIGNMENT  # divides every width, address and row stride

TILE_M = 128
TILE_K = 64
QUANTIZED_TILE_K = 128
WARP_ROWS = 16
MMA_WARPS = TILE_M // WARP_ROWS
CHUNK = 64  # columns that the epilogue transposes at a time

SKINNY_ROWS = 8, 16, 32, 64  # the tiles of the main loop for few rows
MOST_STACKED_ROWS = 512
_STACKED_ROWS = 64, 96, 128
_MOST_BLOCKS = 132, 108  # at once. Clusters of more than two leave some SMs out
PAIR_WORDS = 2 * CHUNK + 4  # two rows of fp32 sums in shared memory, padded to spread them over the banks
SPLITS = 1, 2, 3, 4, 6, 8
_ENOUGH_BLOCKS = 96
_ENOUGH_DECODING_BLOCKS = 192, 128  # for `mma.sync`, and for WGMMA
_MOST_STAGES = 32
_FEWEST_UNCROWDED_K_TILES = 32  # with fewer, the compiler runs an epilogue's steps into each other
_MOST_OWN_ROWS, _DEEPEST_OWN_ROWS = 4, 16384
_RESERVED_BYTES = 1024  # of shared memory, by the system for each block
_FEW_INSTRUCTIONS = 8  # for an element
_MOST_PRESSURE_WHEN_WIDEST = 6  # any more, and the compiler spills


class Inputs(NamedTuple):
    """Of a launch, in this order."""

    a: Any
    weights: Sequence[Any]
    scales: Sequence[Any]  # of quantized weights
    a_scales: Any  # of its codes
    biases: Sequence[Any]  # or the addend. Where it centers, the weights' sums follow
    statistics: Any  # rstd, or partial sums of squares
    loaded: Sequence[Any]  # by the epilogue


@dataclass(frozen=True)
class GemmSpec:
    """All that is fixed when a GEMM kernel is compiled. For each output, `epilogue` runs on its rounded `products`:

        round(alpha * rstd * (a @ weight) + beta * bias)

    rstd is given, or is rsqrt(moment_scale * sum(partials[row]) + eps) from an earlier GEMM's partials. One that
    `centers` is given each row's rstd and mean, and in fp32 each weight's bias and the sums of its columns:

        round(rstd * (a @ weight - mean * sums) + bias)

    Quantized operands stand for their values. A recipe is applied to round(rstd * a).
    """

    dtype: torch.dtype
    k: int
    ns: tuple[int, ...]  # of each output. With several, the epilogue has no other operand, and one store
    epilogue: Program  # pointwise
    products: int = 1  # the epilogue's first operands, each from a weight of its own
    k_major: bool = True  # the weights, as in `nn.Linear`
    partials: int = 0  # sums of squares a row, from which the rows' scale is computed
    reads_rstd: bool = False  # the rows' scale is given instead
    eps_is_floor: bool = False
    has_alpha: bool = False
    bias: bool = False
    addend: bool = False  # a matrix in the place of the bias
    centers: bool = False  # with none of the other options above
    output_stride: int = 0  # of the rows of its one store, where those lie in a `cat`
    quantization: Quantization | None = None  # with weights that are K-major, and no alpha, addend or centering

    @property
    def scales_rows(self) -> bool:
        return bool(self.partials or self.reads_rstd or self.centers)

    @property
    def defers_mean(self) -> bool:
        return any(step.op == "moments" for step in self.epilogue.steps)

    @property
    def tile_k(self) -> int:
        return QUANTIZED_TILE_K if self.quantization else TILE_K

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, self.tile_k)

    @property
    def decodes(self) -> bool:
        """Only its weights are quantized, so they are multiplied in 16 bits."""
        return bool(self.quantization and not self.quantization.a)

    @property
    def quantizes_rows(self) -> bool:
        return bool(self.quantization and self.quantization.recipe)

    @property
    def promotes(self) -> bool:
        return bool(self.quantization and self.quantization.promotes)

    @property
    def scales_sums(self) -> bool:
        """Its quantization's scales are the same all along K."""
        return bool(self.quantization and not self.quantization.group)

    @property
    def groups_per_tile(self) -> int:
        """Whose scales lie in the ring."""
        return ceil_div(self.tile_k, self.quantization.group) if self.quantization and self.quantization.is_int4 else 0

    @property
    def packed_chunk_bytes(self) -> int:
        """Of one k-tile of 64 columns, with their scales."""
        bits = self.quantization.bits if self.quantization else 16
        return CHUNK * (self.tile_k * bits // 8 + 4 * self.groups_per_tile)

    def dequantized(self) -> Self:
        return replace(self, quantization=None)

    @property
    def weight_ns(self) -> list[int]:
        return [n for n in self.ns for _ in range(self.products)]

    @property
    def loaded(self) -> tuple[Operand, ...]:
        """The epilogue's operands that lie in memory."""
        return self.epilogue.operands[self.products :]

    @property
    def inputs(self) -> list[Operand]:
        """In the order of `Inputs`."""
        matrix, count, quantization = Operand(name_of(self.dtype)), len(self.weight_ns), self.quantization
        factors = [matrix] * (1 + count)
        if quantization:
            factors[1:] = [each for each in quantization.weight_operands() for _ in range(count)]
        if quantization and quantization.a and quantization.takes_codes:
            factors = [Operand(quantization.a), *factors[1:], scale_operand(quantization.a_scale_dtype)]
        biases = [matrix] if self.addend else [matrix._replace(rows="none")] * count * self.bias
        biases += [Operand("float32", "none")] * 2 * count * self.centers
        statistics = [Operand("float32", "none", has_columns=False)] * self.scales_rows
        return [*factors, *biases, *statistics, *self.loaded]

    def input_sizes(self, m: int) -> list[tuple[int, int]]:
        """For each of `inputs`, how many rows it stands for, and how many columns."""
        weights = [(n, self.k) if self.k_major else (self.k, n) for n in self.weight_ns]
        if quantization := self.quantization:
            stored, scales = zip(*(packed_sizes(quantization, self.k, n) for n in self.weight_ns), strict=True)
            weights = [*stored, *scales, *[(m, scales[0][0])] * quantization.takes_codes]
        biases = [(m, n) for n in self.weight_ns if self.bias or self.addend or self.centers] * (1 + self.centers)
        return [(m, self.k), *weights, *biases, *[(m, 1)] * self.scales_rows, *[(m, self.ns[0])] * len(self.loaded)]

    def sorted_inputs(self, inputs: Sequence[Any]) -> Inputs:
        """From one thing for each of `inputs`."""
        rest, count, quantization = list(inputs), len(self.weight_ns), self.quantization
        a, weights = rest.pop(0), [rest.pop(0) for _ in range(count)]
        scales = [rest.pop(0) for _ in range(count) if quantization]
        a_scales = rest.pop(0) if quantization and quantization.takes_codes else None
        loaded = [rest.pop() for _ in self.loaded][::-1]
        statistics = rest.pop() if self.scales_rows else None
        return Inputs(a, weights, scales, a_scales, rest, statistics, loaded)

    @property
    def statistics_per_row(self) -> int:
        return 2 if self.centers else self.partials or 1

    @property
    def partials_per_tile(self) -> int:
        """That its epilogue stores."""
        return sum(PARTIALS.get(step.op, 0) for step in self.epilogue.steps)

    @property
    def output_count(self) -> int:
        return len(self.ns) * len(self.epilogue.stores)

    @property
    def registers_per_step(self) -> int:
        """That the epilogue's loads for one vector of a row take while they are on their way."""
        sizes = (dtype_named(each.dtype).itemsize * VECTOR // 4 if each.has_columns else 1 for each in self.loaded)
        return sum(size for size, each in zip(sizes, self.loaded, strict=True) if each.rows != "none")

    @property
    def computes_on_loads(self) -> bool:
        """As an activation's backward does. Its steps then need many registers, and stall the tensor cores."""
        return self.registers_per_step > 0 and self.epilogue.instructions > _FEW_INSTRUCTIONS


def packed_sizes(quantization: Quantization, k: int, n: int) -> list[tuple[int, int]]:
    """Of what is read of a weight, and of its scales. INT4 is padded to whole k-tiles."""
    depth = round_up(k, QUANTIZED_TILE_K) if quantization.is_int4 else k
    spans = 2 * n if quantization.is_int4 else ceil_div(n, quantization.span or n)
    return [(n // quantization.columns_per_row, depth), (ceil_div(depth, quantization.group or depth), spans)]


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
        """Where only the weights are quantized. With fewer rows, `mma.sync` keeps up with memory."""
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

    def blocks_per_multiprocessor(self, spec: GemmSpec) -> int:
        """One block's four warps are too few to decode as fast as memory delivers."""
        return 2 if spec.decodes and self.tile_m * spec.products <= 64 else 1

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
            return (chip.shared_memory - staging - barriers_and_padding) // self.stage_bytes(spec)
        room = (chip.shared_memory + _RESERVED_BYTES) // self.blocks_per_multiprocessor(spec) - _RESERVED_BYTES
        barriers, k_tiles = 16 * _MOST_STAGES, self.k_tiles_per_block(spec)
        own_rows = self.tile_m * (k_tiles * spec.tile_k + 4 * spec.k_tiles + 16) * spec.quantizes_rows
        return min(
            (room - 4 * self.exchanged_words - barriers - own_rows) // self.stage_bytes(spec), k_tiles, _MOST_STAGES
        )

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


CONFIGS = GemmConfig(256), GemmConfig(192), GemmConfig(128, cluster=1)
_PROMOTING = GemmConfig(128)  # has the registers for a second set of accumulators


def configs_for(spec: GemmSpec, rows: int) -> list[GemmConfig]:
    if rows <= SKINNY_ROWS[-1]:
        return [skinny_config(spec, rows)]
    spills_when_widest = spec.computes_on_loads or _pressure(spec, CONFIGS[0]) > _MOST_PRESSURE_WHEN_WIDEST
    large = [config for config in CONFIGS[spills_when_widest:] if config.output_n(spec) % CHUNK == 0]
    return [*([_PROMOTING] if spec.promotes else large), *stacked_configs(spec, rows)]


def _pressure(spec: GemmSpec, config: GemmConfig) -> int:
    """On the registers that the accumulators leave, most of which hold addresses. The weights come from cubins."""
    loads = sum({"none": 1, "each": 2}.get(operand.rows, 3) for operand in spec.loaded)
    is_ragged = any(n % config.output_n(spec) for n in spec.ns)
    stores = len(spec.epilogue.whole_stores) + spec.partials_per_tile**2
    scales = (3 + (spec.k_tiles < _FEWEST_UNCROWDED_K_TILES)) * bool(spec.quantization and not spec.decodes)
    return loads + stores + spec.bias + 3 * spec.addend + spec.scales_rows + is_ragged + scales


def skinny_config(spec: GemmSpec, rows: int) -> GemmConfig:
    """K is split no further than it takes to keep memory busy."""
    tile_m = next(each for each in SKINNY_ROWS if each >= rows)
    configs = [GemmConfig(CHUNK * spec.products, each, tile_m) for each in SPLITS if each <= spec.k_tiles]
    enough = _ENOUGH_DECODING_BLOCKS[configs[0].decodes_for_wgmma] if spec.decodes else _ENOUGH_BLOCKS
    return next((each for each in configs if each.skinny_blocks(spec) >= enough), configs[-1])


def stacked_configs(spec: GemmSpec, rows: int) -> list[GemmConfig]:
    """Those whose blocks all run at once, or that spare writing quantized weights out.

    A gated tile has the registers for the lowest alone, and so has one with scales for its rows.
    """
    if rows > MOST_STACKED_ROWS or spec.centers or spec.defers_mean:
        return []
    is_low = spec.products > 1 or (spec.quantization and not spec.decodes)
    shapes = itertools.product(SPLITS, _STACKED_ROWS[:1] if is_low else _STACKED_ROWS)
    configs = (GemmConfig(CHUNK * spec.products, *shape, is_stacked=True) for shape in shapes)

    def fits(config: GemmConfig) -> bool:
        blocks = config.skinny_blocks(spec) * ceil_div(rows, config.tile_m)
        return blocks <= _MOST_BLOCKS[config.cluster > 2] or (spec.decodes and config.cluster == 1)

    return [each for each in configs if each.cluster <= spec.k_tiles and fits(each)]


def quantizes_on_the_way_in(rows: int, k: int) -> bool:
    """Every block does it again, so for more rows a launch of its own is as quick. Deeper ones crowd the ring."""
    return 0 < rows <= _MOST_OWN_ROWS and k <= _DEEPEST_OWN_ROWS
