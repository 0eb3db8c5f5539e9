"""AITER's calls under the rule of first use: each is checked and timed against what would run in its place."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops import definition
from fused_norm.ops.aiter_launcher import call_aiter
from fused_norm.ops.shapes import hint
from fused_norm.ops.target import Target, summarize
from fused_norm.reasons import Cause
from fused_norm.tuning import candidates
from fused_norm.tuning.candidates import Candidate
from fused_norm.tuning.checked_costs import CheckedCosts
from fused_norm.tuning.stock import random_like
from fused_norm.tuning.table import describe
from fused_norm.tuning.tuned_costs import NEAR, loss_in

log = logging.getLogger(__name__)

_MOST_DIFFERING = 0.01  # of the values. A sum in another order moves far fewer, and truncation moves half
_SAMPLE_EPS = 0.25  # large enough to show in the result

Plain = Callable[[Tensor, Tensor | None, Tensor, float], Sequence[Tensor]]


class AiterCosts(CheckedCosts):
    """Against Inductor's code."""

    def refute(self, op: Any, call: Any, replaced: Collection[Node]) -> str | None:
        def prepare() -> tuple[Callable[[], Any], bool]:
            run = partial(definition.run, op, candidates.sample_of(call))
            launch = partial(run, self._target.chip_to_run)
            return launch, all(map(_rounds_alike, launch().values(), run(None).values()))

        if not (rows := hint(call.rows)):
            return Cause.NOT_MEASURED("not known to be faster: it has no row count to time")
        return self._verdict(describe(call.spec()), rows, replaced, prepare)

    def _verdict(self, site: str, rows: int, replaced: Collection[Node], prepare: Callable[[], Any]) -> str | None:
        entry = self._checked(site, rows, NEAR, f"AITER on {rows} rows", replaced, lambda: [Candidate((), (), prepare)])
        if entry and entry.microseconds is None:
            return Cause.NOT_MEASURED("on this GPU AITER failed, or its result or its rounding was not PyTorch's")
        return loss_in(entry) if entry else self._without_an_entry

    def _time(self, candidate: Candidate) -> float | None:
        try:
            launch, is_right = candidate.prepare()
            if is_right:
                return compat.microseconds(launch, self._target.device)
            log.warning("a call of AITER is dropped, because its result or its rounding is not PyTorch's")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # its first call runs a compiler
            log.warning("a call of AITER is dropped, because it fails (%s)", summarize(error))
        return None


class EagerAiterCosts(AiterCosts):
    """Against `plain` PyTorch, for calls with matrices like these."""

    def __init__(self, target: Target, terms: Sequence[Tensor], weight: Tensor, plain: Plain) -> None:
        super().__init__(target, measures=False, can_run=True)
        self._operands, self._plain = (*terms, weight), plain

    def refute_call(self) -> str | None:
        def prepare() -> tuple[Callable[[], Any], bool]:
            launch = partial(call_aiter, self._samples[:-1], self._samples[-1], _SAMPLE_EPS)
            return launch, all(map(_rounds_alike, launch(), self._run_plain()))

        x, *residual, _ = self._operands
        site = f"{'fused_add_rms_norm' if residual else 'rms_norm'}(width={x.shape[1]}, dtype={describe(x.dtype)})"
        return self._verdict(site, len(x), (), prepare)

    def _time_stock(self, replaced: Collection[Node]) -> float:
        return compat.microseconds(self._run_plain, self._target.device)

    def _run_plain(self) -> Sequence[Tensor]:
        x, *residual, weight = self._samples
        return self._plain(x, residual[0] if residual else None, weight, _SAMPLE_EPS)

    @cached_property
    def _samples(self) -> list[Tensor]:
        return list(map(random_like, self._operands))


def _rounds_alike(ours: Tensor, expected: Tensor) -> bool:
    """Some builds truncate to bfloat16, which doubles the error and shrinks the residual stream at every layer."""
    return candidates.agree(ours, expected) and bool((ours != expected).float().mean() <= _MOST_DIFFERING)
