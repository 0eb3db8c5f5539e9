"""The plans that start from an attention: ours over a cache for a few tokens, and RoPE before PyTorch's for many."""

import logging
from collections.abc import Iterable

from torch.fx import Node

from fused_norm.patterns.attention import ATTENTIONS, is_short_attention, recognise_attention
from fused_norm.patterns.nodes import is_op
from fused_norm.patterns.norm import NearMiss
from fused_norm.planning.attention.decode import FusedAttention
from fused_norm.planning.attention.mask_spans import MaskSpans
from fused_norm.planning.attention.prefill import RopeBeforeAttention
from fused_norm.planning.rule import Context, Outcome, Rule
from fused_norm.reasons import Cause

__all__ = ["MaskSpans", "fuse_attention"]

log = logging.getLogger(__name__)


def fuse_attention(root: Node, context: Context | str, masks: MaskSpans) -> Outcome | None:
    """By the widest plan that passes. Only that of a few tokens is a site. A `context` that is text is a veto."""
    is_short = is_short_attention(root)
    if isinstance(context, str):
        return Outcome("attention", reason=context) if is_short else None
    ours = None
    if is_short and isinstance(found := recognise_attention(root), NearMiss):
        ours = Outcome("attention", reason=Cause.KERNEL_LIMIT(found.difference))
    elif is_short:
        ours = _by_the_first(FusedAttention.widest_first(found, context, masks), context)  # type: ignore[arg-type]
    if (ours and ours.fused) or not is_op(root, *ATTENTIONS):
        return ours
    for plan in RopeBeforeAttention.widest_first(root, context):
        if (reason := context.problem_with(plan)) is None:
            absorbed = plan.rewrite()
            return ours and ours._replace(absorbed=sorted(absorbed))
        log.info("the RoPE before %s stays with Inductor: %s", root.name, reason)
    return ours


def _by_the_first(plans: Iterable[Rule], context: Context) -> Outcome:
    reasons: list[str] = []
    for plan in plans:
        if not (reason := context.problem_with(plan)):
            remark = next(iter(reasons), plan.remark)
            return Outcome("attention", True, sorted(plan.rewrite()), remark)
        reasons.append(reason)
    return Outcome("attention", reason=reasons[-1])
