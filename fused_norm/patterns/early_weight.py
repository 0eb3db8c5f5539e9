"""norm(weight * x): a weight that comes before the statistic, as in Muse Spark. An add before it is taken in too."""

from dataclasses import dataclass, replace
from typing import Any, Self

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.moment import Moment
from fused_norm.patterns.nodes import MUL, is_op, is_tensor, strip, value
from fused_norm.patterns.norm import Norm, match_weight
from fused_norm.patterns.plain_norm import PlainNorm
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context


class _EarlyWeight(RowFusion):
    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        return super().match(whole, context) if (whole := _with_early_weight(norm)) else None

    def all_options(self) -> dict[str, Any]:
        return super().all_options() | {"weight_is_early": True}


@dataclass(frozen=True)
class AddWeightNorm(_EarlyWeight, AddNorm):
    pass


@dataclass(frozen=True)
class WeightNorm(_EarlyWeight, PlainNorm):  # type: ignore[misc]
    pass


def _with_early_weight(norm: Norm) -> Norm | None:
    product = norm.input
    if norm.weight or not is_op(product, *MUL):
        return None
    rank = value(product).ndim
    rows = Moment(product, tuple(range(rank - norm.dims, rank)), 1.0)
    for x, factor in product.args, product.args[::-1]:
        if is_tensor(x) and same_shape(value(x).shape, value(product).shape) and (weight := match_weight(factor, rows)):
            return replace(norm, input=strip(x), weight=weight[0], weight_offset=weight[1])
    return None
