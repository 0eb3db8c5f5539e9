"""What a rule is, and what it may ask."""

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

_TAKEN_ALONG = "fused_norm_taken_along"
_CREDITED = "fused_norm_credited"
_OFFERED = "fused_norm_offered"
_BACKWARD = "fused_norm_backward"

DYNAMIC_WIDTH = Cause.DYNAMIC_SIZE(
    "a kernel has one width, and this one is marked dynamic or Dynamo is close to its recompile_limit"
)
NEEDS_PYTHON = "has launches that cpp_wrapper and AOTInductor cannot make"
FROZEN_FLOAT = "a dynamic float, which a CUDA graph would freeze: set torch._dynamo.config.specialize_float = True"


@dataclass(frozen=True)
class Context:
    target: Target
    traffic: Traffic
    checks_profit: bool
    costs: Costs
    dynamic_symbols: frozenset[str]  # sizes that must not be specialised
    changing_symbols: frozenset[str]  # sizes that have differed between calls
    switches_off: frozenset[str]
    cuda_graphs: bool
    batch_invariant: bool
    may_be_recomputed: bool  # by a backward, from the tensors that were stored
    gemm_veto: str | None  # why every GEMM stays with cuBLAS
    is_for_cpp: bool  # where a launcher has our kernels, products and copies, but none of PyTorch's other ops
    build_problem: Callable[[Iterable[Kernel]], str | None]  # builds them, or says why it cannot

    def weigh(self, plan: "Rule") -> float | str:
        """The microseconds that it saves over stock, or why it is out. Where nothing is weighed, all plans tie."""
        if off := [switch for switch in plan.switches if switch in self.switches_off]:
            return Cause.SETTING(f"fused_norm.config.{off[0]} is off")
        return plan.check() or (plan.gain() if self.checks_profit else 0.0)

    def problem_with(self, plan: "Rule") -> str | None:
        """For a plan that has no rival but stock."""
        return verdict if isinstance(verdict := self.weigh(plan), str) else plan.build()

    def choose(self, stages: Sequence[Stage], rows: Size) -> Choice:
        return choose(stages, rows, self.costs, not self.checks_profit, self.batch_invariant)

    def launch_config(self, op: Any, call: Any, replaced: Collection[Node]) -> tuple[int, ...] | str:
        return self.costs.launch_config(op, call, replaced) if self.checks_profit else ()

    def build_and_refute(self, op: Any, call: Any, replaced: Collection[Node]) -> str | None:
        """Why the call's kernels cannot be built, or else why they should not replace those nodes after all."""
        problem = self.build_problem(call.kernels(self.target.chip))
        return problem or (self.costs.refute(op, call, replaced) if self.checks_profit else None)


class Rule:
    """One way to rewrite a site."""

    has_gemm: ClassVar[bool] = False
    replaces_norm: ClassVar[bool] = True
    takes_readers: ClassVar[bool] = False  # the GEMMs after the norm

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        """Those that the shape of the graph allows."""
        raise NotImplementedError

    @property
    def remark(self) -> str | None:
        """Why no more was absorbed, when no earlier plan matched."""
        return None

    @property
    def switches(self) -> tuple[str, ...]:
        """In `fused_norm.config`. The rewrite needs all of them on."""
        return ()

    def check(self) -> str | None:
        """Why it cannot be carried out, worded for the user."""
        raise NotImplementedError

    def gain(self) -> float | str:
        """The microseconds that it saves over stock, or why it would lose. One pass over memory ties with another."""
        return 0.0

    def build(self) -> str | None:
        """Builds its kernels once it is picked, or says why it cannot."""
        return None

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


def credit(norm: Norm, absorbed: Iterable[str]) -> None:
    """With work after it that is no site of its own."""
    norm.root.meta[_CREDITED] = {*norm.root.meta.get(_CREDITED, ()), *absorbed}


def with_credits(outcome: Outcome, root: Node) -> Outcome:
    return outcome._replace(absorbed=sorted({*outcome.absorbed, *root.meta.get(_CREDITED, ())}))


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
