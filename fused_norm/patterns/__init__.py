"""What is recognised, and the rules that rewrite it."""

from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.early_weight import AddWeightNorm, WeightNorm
from fused_norm.patterns.gated_norm import GatedNorm
from fused_norm.patterns.gemm_chain import GemmChain
from fused_norm.patterns.gemm_norm import GemmNorm
from fused_norm.patterns.next_gemm import NextGemm
from fused_norm.patterns.norm_add import NormAdd, NormAddNorm
from fused_norm.patterns.norm_rope import NormRope
from fused_norm.patterns.plain_norm import PlainNorm
from fused_norm.patterns.row_quant import AddNormQuant, NormQuant
from fused_norm.patterns.rule import Rule
from fused_norm.patterns.scaled_statistic import ScaledStatistic

# Tried in order, so a site that fails one rule's guards falls back one step.
RULES: tuple[type[Rule], ...] = (
    AddNormQuant,
    NormQuant,
    NormRope,
    GemmChain,
    NextGemm,
    NormAddNorm,
    NormAdd,
    GatedNorm,
    AddWeightNorm,
    WeightNorm,
    GemmNorm,
    AddNorm,
    PlainNorm,
)
# Those that take `Norm.moment_scale`.
L2_RULES: tuple[type[Rule], ...] = (GemmNorm, AddNorm, PlainNorm)
# For an inverse root of a sum of squares that is part of no norm.
STATISTIC_RULES: tuple[type[Rule], ...] = (ScaledStatistic, GemmNorm)
