"""A GEMM with an activation, and no norm before it."""

from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Node

from fused_norm.patterns.nodes import keeps_rows, strip
from fused_norm.planning.gemm.after_norm import NextGemm
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.gemm.readers import Readers
from fused_norm.planning.rule import Context, Outcome, note_offered


@dataclass(frozen=True)
class _GemmActivation(NextGemm):
    called: ClassVar[str] = "its GEMM"


def fuse_activation(product: Node, context: Context) -> Outcome | None:
    """`None` where no epilogue computes all that follows it."""
    if (linear := Linear.starting_at(product)) is None:
        return None
    launches = Readers.of([strip(linear.a, keeps_rows)], context).launches
    if not (launch := next((each for each in launches if linear in each.linears and each.activates), None)):
        return None
    note_offered(each.steps[0] for each in launch.linears)
    plan = _GemmActivation(context, Readers((launch,)))
    if reason := context.problem_with(plan):
        return Outcome("gemm", reason=reason)
    plan.rewrite()
    return Outcome("gemm", fused=True, absorbed=["activation", "gemm"])
