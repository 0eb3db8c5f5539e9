"""Weighs our GEMM against what stock Inductor would run in its place, and picks its tiling."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_norm.kernels.gemm.candidates import SKINNY_ROWS, configs_for
from fused_norm.kernels.gemm.config import TILE_M, GemmConfig
from fused_norm.kernels.gemm.spec import MOST_ROWS, GemmSpec
from fused_norm.kernels.rows.config import moved_item_sizes
from fused_norm.ops.gemm.routes import GemmProblem
from fused_norm.ops.gemm.tilings import Tiling, Tilings, only
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.shapes import Size, hint, symbols
from fused_norm.planning import cost_rule
from fused_norm.reasons import Cause

_USUAL_ROWS = 8192  # a dynamic graph is tiled for at least this many
_DYNAMIC_SKINNY_ROWS = *SKINNY_ROWS[1:], 128, 256  # each is a kernel to build, and 16 rows take hardly longer than 8
_SETTLED_ROWS = 32768  # from here on, a last partial wave of tiles no longer decides

Configs = tuple[GemmConfig, ...]  # one a stage


@dataclass(frozen=True)
class Stage:
    """One launch of our GEMM. A pass is a kernel that only moves memory, given in bytes a row."""

    spec: GemmSpec
    library_widths: tuple[int, ...]  # of stock's cuBLAS calls
    stock_pass: int = 0
    own_pass: int = 0
    replaced: Collection[Node] = field(default=(), compare=False)
    side_passes: tuple[int, ...] = ()  # the bytes of those that come before it and do not grow with the rows
    rest: RowsCall | None = field(default=None, compare=False)  # the launch of the row kernel after it

    @classmethod
    def of(cls, problem: GemmProblem, replaced: Collection[Node], **changes: Any) -> Self:
        stock = problem.after_library and problem.after_library.program
        passes = (problem.ns[0] * sum(moved_item_sizes(each)) if each else 0 for each in (stock, problem.rest))
        stock_pass, own_pass = passes
        own_pass += 4 * (problem.partial_counts[0] + 1) if problem.rstd_output else 0
        return cls(replace(problem.spec, **changes), problem.weight_ns, stock_pass, own_pass, set(replaced))

    def for_the_table(self) -> "Stage":
        """Without what hardly changes its time."""
        return Stage(replace(self.spec, partials=min(self.spec.partials, 1)), self.library_widths, self.stock_pass)


class Costs:
    """Microseconds by the fitted rule. The large tiles' are padded, so that a near tie goes to stock."""

    def doubt(self, rows: Size) -> str | None:
        """Why it cannot tell whether a GEMM of that many rows would pay."""
        return None

    def refute_gemms(self, stages: Sequence[Stage], configs: Sequence[GemmConfig], rows: int) -> str | None:
        """Once they are picked: why they turn out to be wrong or slower on this GPU."""
        return None

    def refute(self, op: Any, call: Any, replaced: Collection[Node]) -> str | None:
        """The same for one of our other ops, in its usual config."""
        return None

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        """For one of our ops that has no GEMM: its `config`, or why it should not run."""
        return ()

    def best(self, stage: Stage, rows: int) -> tuple[GemmConfig, float]:
        """With its gain."""
        config = self.fastest(stage.spec, rows)
        return config, self.gain(stage, config, rows)

    def stock(self, stage: Stage, rows: int) -> float:
        products = sum(self.product(stage.spec, rows, width) for width in stage.library_widths)
        return products + _pass_time(stage.stock_pass, rows)

    def product(self, spec: GemmSpec, rows: int, width: int) -> float:
        """Stock's."""
        return cost_rule.stock_time(spec, rows, width)

    def kernel(self, spec: GemmSpec, config: GemmConfig, rows: int) -> float:
        if spec.decodes:
            if config.is_skinny:
                return cost_rule.decoding_time(spec, config, rows)
            written = sum(cost_rule.dequantizing_time(spec, n) for n in spec.weight_ns)
            return written + self.kernel(spec.dequantized(), config, rows)
        if config.is_stacked:
            return cost_rule.stacked_time(spec, config) * 1.03
        if config.is_skinny:
            return cost_rule.skinny_time(spec, config, rows)
        return cost_rule.kernel_time(spec, config, rows) * 1.03 + 2

    def fastest(self, spec: GemmSpec, rows: int) -> GemmConfig:
        return min(configs_for(spec, rows), key=lambda config: self.kernel(spec, config, rows))

    def gain(self, stage: Stage, config: GemmConfig, rows: int) -> float:
        return self.stock(stage, rows) - self.kernel(stage.spec, config, rows) - self.own_pass(stage, rows)

    def own_pass(self, stage: Stage, rows: int) -> float:
        return _pass_time(stage.own_pass, rows) + sum(_pass_time(each, 1) for each in stage.side_passes)


class _RouteCosts(Costs):
    """Against the other route of a dynamic graph, which for many rows of INT4 is far quicker than stock."""

    def product(self, spec: GemmSpec, rows: int, width: int) -> float:
        written_out = cost_rule.written_out_time(spec, rows, width) if spec.decodes else math.inf
        return min(super().product(spec, rows, width), written_out)


class Choice(NamedTuple):
    tilings: tuple[Tilings, ...]  # for each stage; all change at the same row counts
    gain: float  # microseconds, at the row counts that they were tiled for
    refute: Callable[[], str | None] = lambda: None  # for `Rule.build`

    def gain_at(self, rows: Size) -> float | str:
        """As `Rule.gain` gives it."""
        at = "" if symbols(rows) else f" at {hint(rows)} row{'s' * (hint(rows) != 1)}"
        return self.gain if self.gain > 0 else Cause.NOT_FASTER(f"not faster: our GEMM would not beat cuBLAS{at}")


def tiled_for(rows: Size) -> int:
    return max(hint(rows) or 0, _USUAL_ROWS) if symbols(rows) else int(hint(rows))


def choose(stages: Sequence[Stage], rows: Size, costs: Costs, forced: bool, batch_invariant: bool) -> Choice:
    """The stages run together or not at all."""

    def configs_at(count: int) -> Configs:
        configs = (costs.fastest(stage.spec, count) for stage in stages)
        # K that is summed in one run gives the same bits under any tiling.
        return tuple(replace(each, cluster=1) if batch_invariant and each.is_skinny else each for each in configs)

    configs = configs_at(tiled_for(rows))
    if not symbols(rows) and forced:
        return Choice(tuple(map(only, configs)), 0.0)
    if not symbols(rows):
        configs, own_gains = zip(*(costs.best(stage, tiled_for(rows)) for stage in stages), strict=True)
        refute = functools.partial(costs.refute_gemms, stages, configs, tiled_for(rows))
        return Choice(tuple(map(only, configs)), sum(own_gains), refute)

    forced = forced or any(each.spec.quantization and not each.spec.quantization.has_library for each in stages)
    starts = 0, *(count + 1 for count in _DYNAMIC_SKINNY_ROWS)
    taken: dict[int, Configs | None] = {}
    gains = [_gain(stages, configs, tiled_for(rows))]  # stock can be timed only at the sizes of this call
    for start, count in zip(starts, _DYNAMIC_SKINNY_ROWS, strict=False):
        is_reached = not (statically_known_true(rows > count) or statically_known_true(rows < start))
        judged = count if count <= SKINNY_ROWS[-1] else start  # stacked tiles take as long for their fewest rows
        gains.append(_gain(stages, configs_at(count), judged) if is_reached else 0.0)
        taken[start] = configs_at(count) if is_reached and (forced or gains[-1] > 0) else None
    without_nodes = tuple(
        replace(stage, replaced=(), rest=None) for stage in stages
    )  # the cache must not keep graphs alive
    changes = (starts[-1], MOST_ROWS) if forced else _winning_rows(without_nodes, configs)
    changes = tuple(each for each in changes if not statically_known_true(rows < each))
    taken |= {starts[-1]: None} | dict(zip(changes, itertools.cycle([configs, None])))
    tilings = (
        tuple(Tiling(at, each[index] if each else None) for at, each in taken.items()) for index in range(len(stages))
    )
    return Choice(tuple(tilings), max(gains[0], 0) + max(gains[1], 0))


def _gain(stages: Sequence[Stage], configs: Configs, rows: int) -> float:
    return sum(_RouteCosts().gain(stage, config, rows) for stage, config in zip(stages, configs, strict=True))


@functools.cache
def _winning_rows(stages: tuple[Stage, ...], configs: Configs) -> tuple[int, ...]:
    """The row counts at which the large tiles take over from cuBLAS and hand back, in turn.

    Our time steps up with each row of tiles and cuBLAS's is taken as smooth, so a step is judged at its start.
    """
    starts = range(1 + _DYNAMIC_SKINNY_ROWS[-1], _SETTLED_ROWS, TILE_M)
    wins = (_gain(stages, configs, rows) > 0 for rows in starts)
    changes = [rows for rows, (was, now) in zip(starts, itertools.pairwise([False, *wins]), strict=True) if was != now]
    return (*changes, MOST_ROWS) if len(changes) % 2 else tuple(changes)


def _pass_time(bytes_per_row: int, rows: int) -> float:
    return max(cost_rule.pass_time(bytes_per_row * rows), cost_rule.SHORTEST_PASS) if bytes_per_row else 0.0
