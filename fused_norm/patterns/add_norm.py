"""h = scale * x + residual; y = norm(h): one pass over the rows."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import DIV, MUL, aten, is_cast, is_op, is_tensor, is_widening, operand, strip, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context
from fused_norm.patterns.scalars import Scalar, constant, scalar


@dataclass(frozen=True)
class AddNorm(RowFusion):
    name: ClassVar[str] = "add_norm"
    absorbed: ClassVar[frozenset[str]] = frozenset({"add"})
    remark: ClassVar[str | None] = None

    @classmethod
    def match(cls, norm: Norm) -> Self | None:
        reshape = norm.input if _keeps_rows(norm.input, norm.dims) else None
        add = strip(operand(reshape)) if reshape else norm.input
        if not is_op(add, aten.add.Tensor, aten.sub.Tensor) or not all(map(is_tensor, add.args)):
            return None
        if (alpha := constant(add.kwargs.get("alpha", 1))) is None:
            return None
        alpha = -alpha if add.target is aten.sub.Tensor else alpha

        first, second = (strip(arg, is_widening) for arg in add.args)
        if alpha != 1 or not (branch := _match_scaled(first)):
            residual, (x, scale) = first, _match_scaled(second) or (second, Scalar(1.0))
            if alpha == 1 and x is second:
                x, residual = first, second
        else:
            residual, (x, scale) = second, branch
        repeats = [user for user in operand(add).users if user is not add and _repeats(user, add)]
        return cls(norm, x, residual, scale * alpha, sums=(add, *repeats), reshape=reshape)

    def check(self, context: Context) -> str | None:
        assert self.residual is not None
        x, residual = value(self.x), value(self.residual)
        if not same_shape(x.shape, residual.shape) or not same_shape(x.shape, value(self.sums[0]).shape):
            return "one side of the add is broadcast"
        return super().check(context)


def _keeps_rows(node: Node, dims: int) -> bool:
    return is_op(node, *nodes.RESHAPE) and same_shape(value(node).shape[-dims:], value(operand(node)).shape[-dims:])


def _repeats(node: Node, add: Node) -> bool:
    return not is_cast(node) and nodes.same_value(node, add) and value(node).dtype == value(add).dtype


def _match_scaled(node: Any) -> tuple[Node, Scalar] | None:
    """A branch times a scalar, which nothing but the add reads."""
    if not is_op(node, *MUL, *DIV) or node.kwargs or len(nodes.readers(node)) > 1:
        return None
    if is_op(node, *DIV):
        divisor = constant(operand(node, 1))
        return (
            (strip(operand(node), is_widening), Scalar(1 / divisor)) if divisor and is_tensor(operand(node)) else None
        )
    for branch, other in (node.args, node.args[::-1]):
        if is_tensor(branch) and value(branch).ndim and (scale := scalar(other)) is not None:
            return strip(branch, is_widening), scale
    return None
