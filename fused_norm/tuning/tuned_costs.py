"""Costs from the GPU's tuning table. Under `max-autotune` and `fused-norm tune`, what it lacks is measured first."""

import contextlib
import contextvars
import logging
import math
import os
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.context_variables import bound
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.ops import building
from fused_norm.ops.shapes import Size, hint
from fused_norm.ops.target import Target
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

NEAR = 2  # a row kernel's entry holds for this factor of its rows
TIE = 1.02  # two timings of one kernel differ by as much
_UNTIMED = Cause.NOT_MEASURED("not known to be faster on this GPU: deterministic mode uses no timings")


def measuring(report: Callable[[str, int, int], None]) -> contextlib.AbstractContextManager[None]:
    return bound(progress, report)


class TunedCosts(Costs):
    def __init__(self, target: Target, measures: bool = False) -> None:
        self._target, self._measures = target, measures

    @cached_property
    def _table(self) -> Table:
        return Table(self._target.gpu)

    def best(self, stage: Stage, rows: int) -> tuple[GemmConfig, float]:
        if not (entry := self._tuned_gemm(stage, rows)):
            return super().best(stage, rows)
        if entry.config is None or entry.microseconds is None:
            return self.fastest(stage.spec, rows), -math.inf
        gain = entry.stock_microseconds - entry.microseconds - self.own_pass(stage, rows)
        return self._gemm_configs(stage, rows)[entry.config], gain

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        if self._has_timings and (rows := hint(call.rows)):
            spec, configs = spaces.for_call(call, self._target.chip)
            ours = partial(candidates.for_op, op, call, configs, self._target)
            if entry := self._entry(describe(spec), rows, NEAR, configs.__contains__, replaced, ours):
                return loss_in(entry) or entry.config or ()
        return self._untuned_config(op, call, replaced)

    def _untuned_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        return ()

    @property
    def _has_timings(self) -> bool:
        return self._measures or (os.path.isdir(table.folder()) and bool(self._table.entries))

    def _gemm_configs(self, stage: Stage, rows: int) -> dict[tuple[int, ...], GemmConfig]:
        return {each.to_numbers(): each for each in spaces.gemm_configs(stage.spec, rows)}

    def _tuned_gemm(self, stage: Stage, rows: int) -> Entry | None:
        if not self._has_timings:
            return None
        configs = self._gemm_configs(stage, rows)
        ours = partial(candidates.for_gemm, stage.spec, configs.values(), rows, self._target)
        return self._entry(describe(stage.for_the_table()), rows, 1, configs.__contains__, stage.replaced, ours)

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
        return self._new_entry(site, rows, replaced, ours) if self._measures else None

    def _new_entry(
        self, site: str, rows: int, replaced: Collection[Node], ours: Callable[[], Iterable[Candidate]]
    ) -> Entry | None:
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
            if (time := self._time(candidate)) is not None:
                times[candidate.config] = time * (TIE if times else 1), time  # the heuristic's keeps a tie
        report(site, steps - 1, steps)
        stock_time = self._time_stock(replaced)
        report(site, steps, steps)
        winner = min(times, key=times.__getitem__, default=None)
        return Entry(site, rows, winner, None if winner is None else times[winner][1], stock_time)

    def _time(self, candidate: Candidate) -> float | None:
        return candidates.microseconds(candidate, self._target)

    def _time_stock(self, replaced: Collection[Node]) -> float:
        return stock.microseconds(replaced, self._target.device)


class UntimedCosts(Costs):
    """For deterministic mode on a GPU that the rule was not fitted to. No bit may depend on what was measured."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip

    def doubt(self, rows: Size) -> str | None:
        return _UNTIMED

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        return self.refute(op, call, replaced) or ()

    def refute(self, op: Any, call: Any, replaced: Collection[Node]) -> str | None:
        return None if self._chip.is_measured else _UNTIMED


def loss_in(entry: Entry, tie: float = TIE) -> str | None:
    """Why stock should run instead."""
    if entry.microseconds is None:
        return Cause.NOT_MEASURED("none of its kernels ran and gave the right result on this GPU")
    if entry.microseconds <= tie * entry.stock_microseconds:
        return None
    times = f"{entry.microseconds:.1f} against Inductor's {entry.stock_microseconds:.1f} microseconds"
    return Cause.NOT_FASTER(f"not faster: at {entry.rows} rows it measured {times}")
