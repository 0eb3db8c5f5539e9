"""The tilings that are worth weighing for a GEMM."""

import itertools

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import CHUNK, GemmSpec
from fused_norm.kernels.units import ceil_div

SKINNY_ROWS = 8, 16, 32, 64  # the tiles of the main loop for few rows
MOST_STACKED_ROWS = 512
SPLITS = 1, 2, 3, 4, 6, 8
_STACKED_ROWS = 64, 96, 128
_MOST_BLOCKS = 132, 108  # at once. Clusters of more than two leave some SMs out
_ENOUGH_BLOCKS = 96
_ENOUGH_DECODING_BLOCKS = 192, 128  # for `mma.sync`, and for WGMMA
_FEWEST_UNCROWDED_K_TILES = 32  # with fewer, the compiler runs an epilogue's steps into each other
_MOST_OWN_ROWS, _DEEPEST_OWN_ROWS = 4, 16384
_MOST_PRESSURE_WHEN_WIDEST = 6  # any more, and the compiler spills

CONFIGS = GemmConfig(256), GemmConfig(192), GemmConfig(128, cluster=1)
_PROMOTING = GemmConfig(128)  # has the registers for a second set of accumulators


def configs_for(spec: GemmSpec, rows: int) -> list[GemmConfig]:
    if rows <= SKINNY_ROWS[-1] and not spec.rank:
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
    if rows > MOST_STACKED_ROWS or spec.centers or spec.defers_mean or spec.rank:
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
