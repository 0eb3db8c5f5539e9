"""The plans that start from a cross-entropy: without whole logits, or else with them."""

from fused_norm.patterns.loss import LogSoftmax
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.loss.chunked import ChunkedLoss
from fused_norm.planning.loss.head import KeptLogits
from fused_norm.planning.rule import Context, Outcome
from fused_norm.reasons import Cause


def fuse_loss(found: LogSoftmax, context: Context | str) -> Outcome:
    """A `context` that is text is a veto."""
    linear, reasons = Linear.starting_at(found.product), list[str]()
    if isinstance(context, str) or linear is None:
        return Outcome(
            "loss", reason=context if isinstance(context, str) else Cause.KERNEL_LIMIT("its product is skipped")
        )
    for plan in ChunkedLoss(context, linear, found), KeptLogits(context, linear, found):
        if not (reason := context.problem_with(plan)):
            return Outcome(
                "loss", True, sorted(plan.rewrite()), next((f"its logits are kept: {each}" for each in reasons), None)
            )
        reasons.append(reason)
    return Outcome("loss", reason=reasons[-1])
