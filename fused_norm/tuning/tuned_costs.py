"""Costs from the GPU's tuning table. Under `max-autotune` and `fused-norm tune`, what it lacks is measured first."""

import contextlib
import contextvars
import logging
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.ops import building
from fused_norm.ops.building import Kernel
from fused_norm.ops.norm_backward import NormBackwardCall
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.shapes import hint
from fused_norm.ops.target import Target
from fused_norm.planning import cost_rule
from fused_norm.planning.costs import Costs, Stage
from fused_norm.reasons import Cause
from fused_norm.tuning import candidates, spaces, stock, table
from fused_norm.tuning.candidates import Candidate
from fused_norm.tuning.table import Entry, Table, describe

log = logging.getLogger(__name__)

# While it is set, every compile measures. It is told the site, and how many of its candidates are done of how many.
progress: contextvars.ContextVar[Callable[[str, int, int], None] | None] = contextvars.ContextVar(
    "progress", default=None
)

_NEAR = 2  # a row kernel's entry holds for this factor of its rows
_TIE = 1.02  # two timings of one kernel differ by as much


@contextlib.contextmanager
def measuring(report: Callable[[str, int, int], None]) -> Iterator[None]:
    token = progress.set(report)
    try:
        yield
    finally:
        progress.reset(token)


class TunedCosts(Costs):
    def __init__(self, target: Target, measures: bool = False) -> None:
        self._target, self._measures = target, measures

    @cached_property
    def _table(self) -> Table:
        return Table(self._target.gpu)

    @property
    def has_timings(self) -> bool:
        return self._measures or (os.path.isdir(table.folder()) and bool(self._table.entries))

    def best(self, stage: Stage, rows: int) -> tuple[GemmConfig, float]:
        spec, target = stage.spec, self._target
        if self.has_timings:
            site = describe(
                Stage(replace(spec, partials=min(spec.partials, 1)), stage.library_widths, stage.stock_pass)
            )
            configs = {each.to_numbers(): each for each in spaces.gemm_configs(spec, rows)}
            ours = partial(candidates.for_gemm, spec, rows, target)
            if entry := self._entry(site, rows, 1, configs.__contains__, stage.replaced, ours):
                if entry.config is None or entry.microseconds is None:
                    return self.fastest(spec, rows), -math.inf
                gain = entry.stock_microseconds - entry.microseconds - self.own_pass(stage, rows)
                return configs[entry.config], gain
        config, gain = super().best(stage, rows)
        return config, gain if target.multiprocessors == cost_rule.MULTIPROCESSORS else -math.inf

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        target, rows = self._target, hint(call.rows)
        if self.has_timings and rows:
            spec, configs = _space(call, target.chip)
            ours = partial(candidates.for_op, op, call, configs, target)
            if entry := self._entry(describe(spec), rows, _NEAR, configs.__contains__, replaced, ours):
                if entry.config is None or entry.microseconds is None:
                    return Cause.NOT_MEASURED("none of its kernels ran and gave the right result on this GPU")
                if entry.microseconds <= _TIE * entry.stock_microseconds:
                    return entry.config
                times = f"{entry.microseconds:.1f} against Inductor's {entry.stock_microseconds:.1f} microseconds"
                return Cause.NOT_FASTER(f"not faster: at {entry.rows} rows it measured {times}")
        if target.chip.is_measured:
            return ()
        return Cause.NOT_MEASURED(
            f'not known to be faster on {target.chip.name}: `fused-norm tune` or mode="max-autotune" measures it'
        )

    def _entry(
        self,
        site: str,
        rows: int,
        within: float,
        can_run: Callable[[tuple[int, ...]], bool],
        replaced: Collection[Node],
        ours: Callable[[], Iterable[Candidate]],
    ) -> Entry | None:
        """Where nothing worked last time, measuring tries again."""
        entry = self._table.find(site, rows, within)
        if entry and (not self._measures if entry.config is None else can_run(entry.config)):
            return entry
        if not self._measures:
            return None
        try:
            with compat.outside_of_compilation():
                measured = self._measure(site, rows, replaced, tried := list(ours()))
        except torch.OutOfMemoryError:
            log.warning("the GPU has too little free memory to tune %s at %d rows", site, rows)
            return None
        if not any(kernel in building.failures for candidate in tried for kernel in candidate.kernels):
            self._table.add(measured)  # or a full disk would decide for good
        return measured

    def _measure(self, site: str, rows: int, replaced: Collection[Node], ours: list[Candidate]) -> Entry:
        report, steps = progress.get() or (lambda *_: None), len(ours) + 1
        times: dict[tuple[int, ...], tuple[float, float]] = {}
        for done, candidate in enumerate(ours):
            report(site, done, steps)
            if (time := candidates.microseconds(candidate, self._target)) is not None:
                times[candidate.config] = time * (_TIE if times else 1), time  # the heuristic's keeps a tie
        report(site, steps - 1, steps)
        stock_time = stock.microseconds(replaced, self._target.device)
        report(site, steps, steps)
        winner = min(times, key=times.__getitem__, default=None)
        return Entry(site, rows, winner, None if winner is None else times[winner][1], stock_time)


class UntimedCosts(TunedCosts):
    """For deterministic mode, in which the bits must not depend on what an earlier process happened to measure."""

    @property
    def has_timings(self) -> bool:
        return False

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        chip = self._target.chip
        return (
            ()
            if chip.is_measured
            else Cause.NOT_MEASURED(f"not known to be faster on {chip.name}: deterministic mode uses no timings")
        )


@dataclass(frozen=True)
class EveryCandidate(Costs):
    """For building ahead on a chip that fuses only once it is tuned, where any config may turn out to win."""

    chip: Chip
    note_kernels: Callable[[Iterable[Kernel]], None]

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...]:
        for config in filter(None, _space(call, self.chip)[1]):
            self.note_kernels(call._replace(config=config).kernels(self.chip))
        return ()


def _space(call: Any, chip: Chip) -> tuple[Any, list[tuple[int, ...]]]:
    if isinstance(call, RowsCall):
        return call.spec(), [each.to_numbers() for each in spaces.row_configs(call.spec(), chip)]
    if isinstance(call, NormBackwardCall):
        spec = call.plan().spec
        return spec, [each.to_numbers() for each in spaces.backward_configs(spec, chip)]
    return call.spec(), [()]
