"""A GEMM with no norm before it, which has an activation or an adapter, or is quantized."""

from dataclasses import dataclass
from typing import ClassVar

from torch.fx import Node

from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import keeps_rows, strip
from fused_norm.planning.gemm.after_norm import NextGemm
from fused_norm.planning.gemm.fused import FusedGemm
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.gemm.readers import Readers
from fused_norm.planning.rule import Context, Outcome, note_offered, was_offered


@dataclass(frozen=True)
class _GemmActivation(NextGemm):
    called: ClassVar[str] = "its GEMM"


def fuse_product(product: Node, context: Context) -> Outcome | None:
    """`None` where a product in 16 bits has no epilogue that computes all that follows it."""
    if (linear := Linear.starting_at(product)) is None or (was_offered(product) and not linear.quantization):
        return None
    found = Readers.of([strip(linear.a, keeps_rows)], context).launches
    found += Readers.alone(linear, context).launches if is_backward(product) else ()
    launches = [each for each in found if linear in each.linears and (each.activates or linear.gains_alone)]
    launches += [FusedGemm(context, (linear,))] * linear.gains_alone
    outcome = None
    for launch in launches:
        note_offered(each.steps[0] for each in launch.linears)
        plan = _GemmActivation(context, Readers((launch,)))
        if not (reason := context.problem_with(plan)):
            return Outcome("gemm", fused=True, absorbed=sorted({"gemm", *plan.rewrite()} - {"next_gemm"}))
        outcome = outcome or Outcome("gemm", reason=reason)
    return outcome
