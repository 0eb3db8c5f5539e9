"""The launch configs worth timing for a kernel: the heuristic's own first, then its neighbours that fit the chip."""

from dataclasses import replace
from functools import partial
from typing import Any

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.candidates import SPLITS, configs_for
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.backward_config import (
    BackwardConfig,
    choose_backward_config,
    exceeded_backward_limit,
)
from fused_norm.kernels.rows.config import MOST_THREADS, RowConfig, RowSpec, choose_config, exceeded_limit
from fused_norm.kernels.units import WARP, round_up
from fused_norm.ops.norm_backward import NormBackwardCall
from fused_norm.ops.rows import RowsCall
from fused_norm.planning.costs import Costs

_MOST_HELD = 32  # elements of a row in one thread's registers
_MOST_SKINNY_BLOCKS = 300
_LIKELIEST_STACKED = 4


def for_call(call: Any, chip: Chip) -> tuple[Any, list[tuple[int, ...]]]:
    """Of one of our ops that has no GEMM: what its kernel computes, and its configs."""
    if isinstance(call, RowsCall):
        return call.spec(), [each.to_numbers() for each in row_configs(call.spec(), chip)]
    if isinstance(call, NormBackwardCall):
        spec = call.plan().spec
        return spec, [each.to_numbers() for each in backward_configs(spec, chip)]
    return call.spec(), [()]


def row_configs(spec: RowSpec, chip: Chip) -> list[RowConfig]:
    usual = choose_config(spec, chip)
    configs = [usual, *_neighbours(usual, spec.width, chip)]
    if usual.steps(spec.width) * usual.vector >= _MOST_HELD // 2:
        configs.append(replace(usual, row_in_shared=not usual.row_in_shared))
    return [each for each in dict.fromkeys(configs) if _fits(each, spec, chip)]


def backward_configs(spec: RowSpec, chip: Chip) -> list[BackwardConfig]:
    usual = choose_backward_config(spec, chip)
    configs = [usual, *(BackwardConfig(row, usual.stages) for row in _neighbours(usual.row, spec.width, chip))]
    configs += [replace(usual, stages=count) for count in (usual.stages - 1, usual.stages + 1) if count >= 2]
    configs += [replace(usual, stages=count, uses_tma=True) for count in (usual.stages, usual.stages + 1)]
    return [each for each in dict.fromkeys(configs) if exceeded_backward_limit(spec, chip, each) is None]


def gemm_configs(spec: GemmSpec, rows: int) -> list[GemmConfig]:
    usual = configs_for(spec, rows)
    if not usual[0].is_skinny:
        large = [each for each in usual if not each.is_stacked]
        stacked = sorted((each for each in usual if each.is_stacked), key=partial(Costs().kernel, spec, rows=rows))
        return list(dict.fromkeys([*large, GemmConfig(128), *stacked[:_LIKELIEST_STACKED]]))
    splits = (replace(usual[0], cluster=count) for count in SPLITS if count <= spec.k_tiles)
    return list(dict.fromkeys([*usual, *(each for each in splits if each.skinny_blocks(spec) <= _MOST_SKINNY_BLOCKS)]))


def _neighbours(usual: RowConfig, width: int, chip: Chip) -> list[RowConfig]:
    """Half and twice the threads of a row, the rows of a block, and the cluster."""
    threads, rows, cluster = usual.threads_per_row, usual.rows_per_block, usual.cluster
    fewer = threads // 2 if threads <= WARP else round_up(threads // 2, WARP)
    changes = [
        (fewer, rows, cluster),
        (fewer, 2 * rows, cluster),
        (2 * threads, max(rows // 2, 1), cluster),
        (threads, rows // 2, cluster),
        (threads, 2 * rows, cluster),
        (fewer, rows, 2 * cluster),
        (2 * threads, rows, cluster // 2),
    ]
    configs = (replace(usual, threads_per_row=a, rows_per_block=b, cluster=c) for a, b, c in changes)
    busy = (each for each in configs if each.vector * each.threads_per_row * each.cluster < 2 * width)
    return [each for each in busy if _can_launch(each, chip, usual)]


def _can_launch(config: RowConfig, chip: Chip, usual: RowConfig) -> bool:
    threads, cluster = config.threads_per_row, config.cluster
    if not 0 < config.threads <= MOST_THREADS or config.threads % WARP or (threads % WARP and WARP % threads):
        return False
    is_a_cluster_size = cluster.bit_count() == 1 and cluster <= chip.max_cluster
    return cluster == 1 or (threads >= WARP and (is_a_cluster_size or cluster == usual.cluster))


def _fits(config: RowConfig, spec: RowSpec, chip: Chip) -> bool:
    is_held = config.row_in_shared or config.steps(spec.width) * config.vector <= _MOST_HELD
    return is_held and exceeded_limit(spec, chip, config) is None
