"""Weighs our GEMM against what stock Inductor would run in its place, and picks its tiling."""

import functools
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from torch.fx import Node

from fused_norm.kernels.gemm_config import MOST_ROWS, TILE_ROWS, GemmConfig, GemmSpec, configs_for
from fused_norm.ops.gemm_launcher import ALWAYS
from fused_norm.ops.shapes import Size, hint, symbols
from fused_norm.patterns import cost_rule

_USUAL_ROWS = 8192  # a dynamic graph is tiled for at least this many
_SETTLED_ROWS = 32768  # from here on, a last partial wave of tiles no longer decides


@dataclass(frozen=True)
class Stage:
    """One launch of our GEMM. A pass is a kernel that only moves memory, given in bytes a row."""

    spec: GemmSpec
    library_widths: tuple[int, ...]  # of stock's cuBLAS calls
    stock_pass: int = 0
    own_pass: int = 0
    replaced: Collection[Node] = field(default=(), compare=False)


class Costs:
    """Microseconds by the fitted rule. Ours are padded, so that a near tie goes to stock."""

    are_measured: ClassVar[bool] = False

    def stock(self, stage: Stage, rows: int) -> float:
        products = sum(cost_rule.library_time(rows, stage.spec.depth, width) for width in stage.library_widths)
        return products + _pass_time(stage.stock_pass, rows)

    def kernel(self, spec: GemmSpec, config: GemmConfig, rows: int) -> float:
        return cost_rule.kernel_time(spec, config, rows) * 1.03 + 2 if rows >= cost_rule.FEWEST_ROWS else float("inf")

    def fastest(self, spec: GemmSpec, rows: int) -> GemmConfig:
        return min(configs_for(spec), key=lambda config: self.kernel(spec, config, rows))

    def gain(self, stage: Stage, config: GemmConfig, rows: int) -> float:
        return self.stock(stage, rows) - self.kernel(stage.spec, config, rows) - _pass_time(stage.own_pass, rows)


class Choice(NamedTuple):
    configs: tuple[GemmConfig, ...]  # one a stage
    gain: float  # microseconds, at the row count that they were tiled for
    kernel_rows: tuple[int, ...]


def tiled_for(rows: Size) -> int:
    return max(hint(rows) or 0, _USUAL_ROWS) if symbols(rows) else int(hint(rows))


def choose(stages: Sequence[Stage], rows: Size, costs: Costs, forced: bool) -> Choice:
    """The stages run together or not at all."""
    configs = tuple(costs.fastest(stage.spec, tiled_for(rows)) for stage in stages)
    costs = Costs() if symbols(rows) else costs  # stock can be timed only at the sizes of this call
    gain = sum(costs.gain(stage, config, tiled_for(rows)) for stage, config in zip(stages, configs, strict=True))
    if not symbols(rows):
        return Choice(configs, gain, ALWAYS)
    without_nodes = tuple(replace(stage, replaced=()) for stage in stages)  # the cache must not keep graphs alive
    return Choice(configs, gain, (0, MOST_ROWS) if forced else _winning_rows(without_nodes, configs))


def not_faster(rows: Size) -> str:
    at = "" if symbols(rows) else f" at {hint(rows)} row{'s' * (hint(rows) != 1)}"
    return f"not faster: our GEMM would not beat cuBLAS{at}"


@functools.cache
def _winning_rows(stages: tuple[Stage, ...], configs: tuple[GemmConfig, ...]) -> tuple[int, ...]:
    """Our time steps up with each row of tiles and cuBLAS's is taken as smooth, so a step is judged at its start."""
    costs, starts = Costs(), range(1, _SETTLED_ROWS, TILE_ROWS)
    wins = (sum(costs.gain(*pair, rows) for pair in zip(stages, configs, strict=True)) > 0 for rows in starts)
    changes = [rows for rows, (was, now) in zip(starts, itertools.pairwise([False, *wins]), strict=True) if was != now]
    return (*changes, MOST_ROWS) if len(changes) % 2 else tuple(changes)


def _pass_time(bytes_per_row: int, rows: int) -> float:
    return cost_rule.pass_time(bytes_per_row * rows) if bytes_per_row else 0.0
