"""h = scale * x + residual; y = norm(h): one pass over the rows."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import (
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_view,
    is_widening,
    keeps_rows,
    operand,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context
from fused_norm.patterns.scalars import Scalar, constant, match_scaled


@dataclass(frozen=True)
class AddNorm(RowFusion):
    switches: ClassVar[tuple[str, ...]] = ("add_norm",)

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        reshape = norm.input if keeps_rows(norm.input, norm.dims) else None
        add = strip(operand(reshape)) if reshape else norm.input
        if not is_op(add, aten.add.Tensor, aten.sub.Tensor) or not all(map(is_tensor, add.args)):
            return None
        if (alpha := constant(add.kwargs.get("alpha", 1))) is None:
            return None
        alpha = -alpha if add.target is aten.sub.Tensor else alpha

        first, second = (strip(arg, is_widening) for arg in add.args)
        if alpha != 1 or not (branch := _match_branch(first)):
            residual, (x, scale) = first, _match_branch(second) or (second, Scalar(1.0))
            if alpha == 1 and x is second:
                x, residual = first, second
        else:
            residual, (x, scale) = second, branch
        repeats = [user for user in operand(add).users if user is not add and _repeats(user, add)]
        return cls(context, norm, x, residual, scale * alpha, sums=(add, *repeats), reshape=reshape)

    def check(self) -> str | None:
        # Where the add is broadcast, Inductor computes it and these in one kernel, with one rounding.
        sides = (strip(side, is_view) for side in (self.x, self.residual) if side)
        if self.context.batch_invariant and (self.x_scale != Scalar(1.0) or any(map(nodes.is_pointwise, sides))):
            return "under batch_invariant, an add of computed values stays apart: a batch of one would hide a broadcast"
        return super().check()

    def check_guards(self) -> str | None:
        assert self.residual is not None
        x, residual = value(self.x), value(self.residual)
        if not same_shape(x.shape, residual.shape) or not same_shape(x.shape, value(self.sums[0]).shape):
            return "one side of the add is broadcast"
        return super().check_guards()

    def all_options(self) -> dict[str, Any]:
        options, dtype = super().all_options(), value(self.sums[0]).dtype
        # A backward knows only the stored sum. So does a norm after a broadcast add, which a batch of one hides.
        if (self.context.may_be_recomputed or self.context.batch_invariant) and options["h_dtype"] in (None, dtype):
            return options | {"h_dtype": dtype, "rounds_sum": True}
        return options


def _repeats(node: Node, add: Node) -> bool:
    return not is_cast(node) and nodes.same_value(node, add) and value(node).dtype == value(add).dtype


def _match_branch(node: Node) -> tuple[Node, Scalar] | None:
    """A tensor times a scalar, which nothing but the add reads."""
    return match_scaled(node) if nodes.sole_reader(node) else None
