"""What a rule is, and what it may ask."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch.fx import Node

from fused_norm.ops.building import Kernel
from fused_norm.ops.shapes import Size
from fused_norm.ops.target import Target
from fused_norm.patterns.norm import Norm
from fused_norm.planning.costs import Choice, Costs, Stage, choose
from fused_norm.planning.traffic import Traffic
from fused_norm.reasons import Cause

log = logging.getLogger(__name__)

_TAKEN_ALONG = "fused_norm_taken_along"
_OFFERED = "fused_norm_offered"
_BACKWARD = "fused_norm_backward"

DYNAMIC_WIDTH = Cause.DYNAMIC_SIZE(
    "a kernel has one width, and this one is marked dynamic or Dynamo is close to its recompile_limit"
)
FROZEN_FLOAT = "a dynamic float, which a CUDA graph would freeze: set torch._dynamo.config.specialize_float = True"


@dataclass(frozen=True)
class Context:
    target: Target
    stages: Traffic
    checks_profit: bool
    costs: Costs
    dynamic_symbols: frozenset[str]  # sizes that must not be specialised
    changing_symbols: frozenset[str]  # sizes that have differed between calls
    switches_off: frozenset[str]
    cuda_graphs: bool
    batch_invariant: bool
    may_be_recomputed: bool  # by a backward, from the tensors that were stored
    gemm_veto: str | None  # why every GEMM stays with cuBLAS
    build_problem: Callable[[Iterable[Kernel]], str | None]  # builds them, or says why it cannot

    @property
    def traffic(self) -> Traffic | None:
        return self.stages if self.checks_profit else None

    def check(self, match: "Rule") -> str | None:
        off = [switch for switch in match.switches if switch in self.switches_off]
        return Cause.SETTING(f"fused_norm.config.{off[0]} is off") if off else match.check()

    def choose(self, stages: Sequence[Stage], rows: Size) -> Choice:
        return choose(stages, rows, self.costs, self.traffic is None, self.batch_invariant)

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        return () if self.traffic is None else self.costs.launch_config(op, call, replaced)


class Rule:
    """One way to rewrite a site."""

    has_gemm: ClassVar[bool] = False
    replaces_norm: ClassVar[bool] = True

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        """Looks at the shape of the graph."""
        raise NotImplementedError

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        return filter(None, [cls.match(norm, context)])

    @property
    def remark(self) -> str | None:
        """Why no more was absorbed, when no earlier plan matched."""
        return None

    @property
    def switches(self) -> tuple[str, ...]:
        """In `fused_norm.config`. The rewrite needs all of them on."""
        return ()

    def check(self) -> str | None:
        """The reason not to rewrite, worded for the user."""
        raise NotImplementedError

    def rewrite(self) -> set[str]:
        """Cannot fail, and returns what it absorbed."""
        raise NotImplementedError


Plans = Callable[[Norm, Context], Iterable[Rule]]


class Outcome(NamedTuple):
    kind: str
    fused: bool = False  # the norm itself
    absorbed: Sequence[str] = ()
    reason: str | None = None


def take_along(norm: Norm, absorbed: Iterable[str]) -> None:
    """For a rewrite that replaces a second norm too."""
    norm.root.meta[_TAKEN_ALONG] = Outcome(norm.kind, True, sorted(absorbed))


def taken_along(root: Node) -> Outcome | None:
    return root.meta.pop(_TAKEN_ALONG, None)


def note_offered(products: Iterable[Node]) -> None:
    """So that they are no sites of their own."""
    for product in products:
        product.meta[_OFFERED] = True


def was_offered(product: Node) -> bool:
    return _OFFERED in product.meta


def note_backward(root: Node, outcome: Outcome) -> None:
    root.meta[_BACKWARD] = outcome


def with_backward(forward: Outcome, root: Node) -> Outcome:
    if (backward := root.meta.get(_BACKWARD)) is None:
        return forward
    reasons = forward.reason, backward.reason and f"in its backward, {backward.reason}"
    reason = "; ".join(filter(None, reasons)) or None
    return forward._replace(absorbed=sorted({*forward.absorbed, *backward.absorbed}), reason=reason)


def apply(rules: Iterable[Plans], norm: Norm, context: Context) -> Outcome:
    """Rewrites by the first rule that passes. One that leaves the norm in place lets the next try too."""
    absorbed: set[str] = set()
    reasons = []
    for plans in rules:
        for plan in plans(norm, context):
            reason = context.check(plan)
            log.debug("%s at %s: %s", type(plan).__name__, norm.root.name, reason or "rewriting")
            if reason:
                reasons.append((reason, plan.has_gemm))
                continue
            remark = plan.remark
            absorbed |= plan.rewrite()
            if plan.replaces_norm:
                return Outcome(norm.kind, True, sorted(absorbed), reasons[0][0] if reasons else remark)
            norm = norm.still_read()
    # What kept even the row kernel away says more than what kept a GEMM away.
    reason, _ = min(reasons, key=lambda pair: pair[1], default=(None, False))
    return Outcome(norm.kind, False, sorted(absorbed), reason)
