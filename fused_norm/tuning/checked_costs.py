"""Costs on a GPU that the rule was not fitted to. The rule still proposes, and each plan that is picked is checked and
timed against stock before it is used. The table keeps the outcome."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.fx import Node

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.ops.shapes import Size, hint, symbols
from fused_norm.ops.target import Target
from fused_norm.planning.costs import Stage
from fused_norm.reasons import Cause
from fused_norm.tuning import candidates, spaces
from fused_norm.tuning.candidates import Candidate
from fused_norm.tuning.table import Entry, describe
from fused_norm.tuning.tuned_costs import NEAR, TIE, TunedCosts, loss_in

_NO_ROOM = Cause.NOT_MEASURED("not known to be faster on this GPU, which had too little free memory to time it")


class CheckedCosts(TunedCosts):
    def __init__(self, target: Target, measures: bool, can_run: bool) -> None:
        """Where nothing `can_run`, as in a dry run, a plan that the table lacks is taken to pass."""
        super().__init__(target, measures)
        self._can_run = can_run

    def doubt(self, rows: Size) -> str | None:
        if symbols(rows):
            return Cause.NOT_MEASURED(
                "not known to be faster: on this GPU a GEMM is timed first, at a static row count"
            )
        return None

    def refute_gemms(self, stages: Sequence[Stage], configs: Sequence[GemmConfig], rows: int) -> str | None:
        ours = stock = 0.0
        for stage, config in zip(stages, configs, strict=True):
            site, spec = f"{describe(stage.for_the_table())} in {describe(config)}", stage.spec
            site += f" before {describe(stage.rest.spec())}" if stage.rest else ""
            if tuned := self._tuned_gemm(stage, rows):
                entry, unmeasured = tuned, stage
            else:
                called = f"a GEMM of {rows} x {spec.k} x {sum(spec.weight_ns)}"
                tried = partial(candidates.for_gemm, spec, [config], rows, self._target, stage.rest)
                if not (checked := self._checked(site, rows, 1, called, stage.replaced, tried)):
                    return self._without_an_entry
                entry, unmeasured = checked, replace(stage, own_pass=0) if stage.rest else stage
            if entry.microseconds is None:
                return loss_in(entry)
            ours += entry.microseconds + self.own_pass(unmeasured, rows)
            stock += entry.stock_microseconds
        # Timed alone, few rows lack what they gain by starting early.
        return loss_in(Entry("", rows, (), ours, stock), TIE if configs[0].is_skinny else 1)

    def refute(self, op: Any, call: Any, replaced: Collection[Node]) -> str | None:
        if not (rows := hint(call.rows)):
            is_trusted = self._target.chip.is_measured or not self._can_run
            return None if is_trusted else Cause.NOT_MEASURED("not known to be faster: it has no row count to time")
        spec, (usual, *_) = spaces.for_call(call, self._target.chip)
        site, tried = f"{describe(spec)} in {usual}", partial(candidates.for_op, op, call, [usual], self._target)
        entry = self._checked(
            site, rows, NEAR, f"{op.overloadpacket.__name__.strip('_')} on {rows} rows", replaced, tried
        )
        return loss_in(entry) if entry else self._without_an_entry

    @property
    def _without_an_entry(self) -> str | None:
        return _NO_ROOM if self._can_run else None

    def _untuned_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        return self.refute(op, call, replaced) or ()

    def _checked(
        self,
        site: str,
        rows: int,
        within: float,
        called: str,
        replaced: Collection[Node],
        ours: Callable[[], Iterable[Candidate]],
    ) -> Entry | None:
        if (entry := self._table.find(site, rows, within)) or not self._can_run:
            return entry
        print(f"fused-norm: first use on {self._target.gpu}: timing {called}", end="", file=sys.stderr, flush=True)
        try:
            entry = self._new_entry(site, rows, replaced, ours)
        finally:
            outcome = "dropped"
            if entry and entry.microseconds:
                outcome = f"{entry.microseconds:.1f} microseconds, and stock {entry.stock_microseconds:.1f}"
            print(f": {outcome}", file=sys.stderr)
        return entry
