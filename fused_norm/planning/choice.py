"""Picks among a site's plans and stock, by the microseconds that each plan saves."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fused_norm.patterns.norm import Norm
from fused_norm.planning.rule import Context, Outcome, Plans, Rule
from fused_norm.reasons import Cause

log = logging.getLogger(__name__)

_BETTER_APART = Cause.NOT_FASTER("not faster: storing its output is quicker than joining the GEMMs on both sides")


@dataclass(eq=False)
class _Option:
    rule: int  # its place in the list of rules
    plan: Rule
    gain: float = 0.0
    reason: str | None = None  # why it is out


def apply(rules: Sequence[Plans], norm: Norm, context: Context) -> Outcome:
    """Rewrites by the best plan. After one that leaves the norm in place, the rest are listed again."""
    absorbed: set[str] = set()
    declined: list[_Option] = []
    while True:
        options, best = _choose(_weighed(rules, norm, context))
        declined += (each for each in options[: options.index(best) if best else None] if each.reason)
        if best is None:
            # What kept even the row kernel away says more than what kept a GEMM away.
            telling = min(declined, key=lambda each: each.plan.has_gemm, default=None)
            return Outcome(norm.kind, False, sorted(absorbed), telling.reason if telling else None)
        remark = best.plan.remark
        absorbed |= best.plan.rewrite()
        if best.plan.replaces_norm:
            return Outcome(norm.kind, True, sorted(absorbed), declined[0].reason if declined else remark)
        rules, norm = rules[best.rule :], norm.still_read()


def best_plan(rules: Sequence[Plans], norm: Norm, context: Context) -> Rule | None:
    _, best = _choose(_weighed(rules, norm, context))
    return best.plan if best else None


def _weighed(rules: Sequence[Plans], norm: Norm, context: Context) -> Iterator[_Option]:
    for number, plans in enumerate(rules):
        for plan in plans(norm, context):
            verdict = context.weigh(plan)
            option = (
                _Option(number, plan, reason=verdict) if isinstance(verdict, str) else _Option(number, plan, verdict)
            )
            log.debug("%s at %s: %s", type(plan).__name__, norm.root.name, option.reason or f"saves {verdict:.1f} µs")
            yield option


def _choose(weighed: Iterator[_Option]) -> tuple[list[_Option], _Option | None]:
    """Lists no further than a plan without a GEMM, since those after it are narrower and can only save less."""
    options: list[_Option] = []
    for option in weighed:
        options.append(option)
        has_no_rival = not option.plan.replaces_norm and all(each.reason for each in options[:-1])
        if not option.reason and (has_no_rival or not option.plan.has_gemm) and (best := _best_that_builds(options)):
            return options, best
    return options, _best_that_builds(options)


def _best_that_builds(options: list[_Option]) -> _Option | None:
    while viable := [each for each in options if not each.reason]:
        best = max(viable, key=lambda each: _total_gain(each, viable))  # a tie goes to the first, which is widest
        best.reason = best.plan.build()
        if not best.reason:
            for beaten in viable[: viable.index(best)]:
                beaten.reason = _BETTER_APART if beaten.plan.takes_readers else None
            return best
    return None


def _total_gain(option: _Option, viable: list[_Option]) -> float:
    """With that of the plans that can still follow it."""
    if option.plan.replaces_norm:
        return option.gain
    of_readers = (each.gain for each in viable if not each.plan.replaces_norm)
    return sum(of_readers) + max((each.gain for each in viable if not each.plan.takes_readers), default=0.0)
