"""A softmax over the last dimension, as Inductor decomposes it."""

import math
from typing import Any, NamedTuple

from torch.fx import Node

from fused_norm.patterns.masks import fill_of
from fused_norm.patterns.nodes import argument, aten, is_cast, is_op, operand, strip, value


class Softmax(NamedTuple):
    scores: Node
    is_safe: bool  # a row of -inf gives zeros, and not NaN


def softmax_input(node: Node) -> Softmax | None:
    node = strip(node, lambda each: is_cast(each) or is_op(each, aten.clone.default))
    if is_op(node, aten.where.self):
        inner = softmax_input(operand(node, 2)) if fill_of(operand(node, 1)) == 0 else None
        return inner._replace(is_safe=True) if inner and _is_all_ruled_out(operand(node), inner.scores) else None
    if not is_op(node, aten.div.Tensor) or not is_op(powers := operand(node), aten.exp.default):
        return None
    if reduced_by(operand(node, 1), aten.sum.dim_IntList) is not powers:
        return None
    if not is_op(shifted := operand(powers), aten.sub.Tensor) or shifted.kwargs:
        return None
    is_shifted = reduced_by(operand(shifted, 1), aten.amax.default) is operand(shifted)
    return Softmax(operand(shifted), is_safe=False) if is_shifted else None


def _is_all_ruled_out(condition: Any, scores: Node) -> bool:
    """`not any(not (scores == -inf))`."""
    some = is_op(condition, aten.logical_not.default) and reduced_by(operand(condition), aten.any.dim, aten.any.dims)
    if not is_op(some, aten.logical_not.default) or not is_op(test := operand(some), aten.eq.Scalar):
        return False
    return strip(operand(test)) is strip(scores) and operand(test, 1) == -math.inf


def reduced_by(node: Any, *reductions: Any) -> Node | None:
    """Its operand, if it reduces the last dimension and keeps it."""
    if not is_op(node, *reductions) or not argument(node, 2, "keepdim"):
        return None
    dims, rank = argument(node, 1, "dim"), value(node).ndim
    return operand(node) if dims in (-1, rank - 1, [-1], [rank - 1]) else None
