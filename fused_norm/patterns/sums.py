"""Recognises the residual add in front of a norm: `scale * x + residual`."""

from typing import NamedTuple, Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.nodes import (
    aten,
    is_op,
    is_tensor,
    is_widening,
    keeps_rows,
    operand,
    sole_reader,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.scalars import Scalar, constant, match_scaled


class Sum(NamedTuple):
    add: Node
    x: Node
    residual: Node
    scale: Scalar

    @classmethod
    def before(cls, norm: Norm) -> Self | None:
        add = strip(operand(norm.input)) if keeps_rows(norm.input, norm.dims) else norm.input
        if not is_op(add, aten.add.Tensor, aten.sub.Tensor) or not all(map(is_tensor, add.args)):
            return None
        if (alpha := constant(add.kwargs.get("alpha", 1))) is None:
            return None
        alpha = -alpha if add.target is aten.sub.Tensor else alpha
        first, second = (strip(arg, is_widening) for arg in add.args)
        if alpha == 1 and (branch := _scaled_branch(first)):
            return cls(add, branch[0], second, branch[1])
        if branch := _scaled_branch(second):
            return cls(add, branch[0], first, branch[1] * alpha)
        return cls(add, first, second, Scalar(1.0)) if alpha == 1 else cls(add, second, first, Scalar(alpha))

    @property
    def is_broadcast(self) -> bool:
        return not all(same_shape(value(side).shape, value(self.add).shape) for side in (self.x, self.residual))


def add_after(norm: Norm) -> Node | None:
    """Of two tensors, if nothing else reads the norm's output."""
    add = sole_reader(norm.outputs[0]) if len(norm.outputs) == 1 else None
    return add if is_op(add, aten.add.Tensor) and len(add.all_input_nodes) == 2 else None


def _scaled_branch(node: Node) -> tuple[Node, Scalar] | None:
    """A tensor times a scalar, which nothing but the add reads."""
    return match_scaled(node) if sole_reader(node) else None
