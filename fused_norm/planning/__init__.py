"""Lists the ways to rewrite a site, guards them, weighs them against stock, and carries one out."""

from collections.abc import Iterator
from dataclasses import replace

from fused_norm.patterns.norm import Norm
from fused_norm.planning.gemm_chain import GemmChain
from fused_norm.planning.gemm_norm import GemmNorm
from fused_norm.planning.next_gemm import NextGemm
from fused_norm.planning.norm_rope import NormRope
from fused_norm.planning.row_plans import quantized_rows, rows_up_to, rows_with_followers
from fused_norm.planning.rule import Context, Plans, Rule
from fused_norm.planning.scaled_statistic import ScaledStatistic


def _gemms_after_followers(norm: Norm, context: Context) -> Iterator[Rule]:
    if widest := next(rows_with_followers(norm, context), None):
        region = widest.region
        for result in [node for node in region.results if node not in region.leading and node not in norm.outputs]:
            yield from NextGemm.plans(replace(norm, outputs=(result,)), context)


def _rows_with_an_add_or_a_gate_after(norm: Norm, context: Context) -> Iterator[Rule]:
    """Under `force`, these save more than the GEMM before the norm would."""
    return (plan for plan in rows_with_followers(norm, context) if plan.absorbs_a_follower)


# Tried in order, so a site that fails one plan's guards falls back one step.
RULES: tuple[Plans, ...] = (
    quantized_rows,
    NormRope.plans,
    GemmChain.plans,
    NextGemm.plans,
    _gemms_after_followers,
    _rows_with_an_add_or_a_gate_after,
    GemmNorm.plans,
    rows_with_followers,
    rows_up_to,
)
# Those that take `Norm.moment_scale`.
L2_RULES: tuple[Plans, ...] = (GemmNorm.plans, rows_with_followers, rows_up_to)
# For an inverse root of a sum of squares that is part of no norm.
STATISTIC_RULES: tuple[Plans, ...] = (ScaledStatistic.plans, GemmNorm.plans)
ACTIVATION_RULES: tuple[Plans, ...] = (quantized_rows,)
