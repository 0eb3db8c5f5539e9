"""Lists the ways to rewrite a site, guards them, weighs them against stock, and carries one out."""

from fused_norm.planning.gemm.after_norm import NextGemm
from fused_norm.planning.gemm.before_norm import GemmNorm, with_gemms
from fused_norm.planning.gemm.chain import GemmChain
from fused_norm.planning.gemm.scaled_statistic import ScaledStatistic
from fused_norm.planning.norm_rope import NormRope
from fused_norm.planning.rotated_rows import RotatedRows
from fused_norm.planning.row_plans import quantized_rows, rows_up_to, rows_with_followers
from fused_norm.planning.rule import Plans

# From the widest plans to the narrowest. These take `Norm.moment_scale`.
L2_RULES: tuple[Plans, ...] = (
    RotatedRows.plans,
    NextGemm.plans,
    with_gemms(rows_with_followers),
    with_gemms(rows_up_to),
)
RULES: tuple[Plans, ...] = (
    NextGemm.plans_for_codes,
    with_gemms(quantized_rows),
    NormRope.plans,
    GemmChain.plans,
    *L2_RULES,
)
# For an inverse root of a sum of squares that is part of no norm.
STATISTIC_RULES: tuple[Plans, ...] = (ScaledStatistic.plans, GemmNorm.plans)
ACTIVATION_RULES: tuple[Plans, ...] = (quantized_rows,)
