"""Recognises cross-entropy after a product: a log-softmax of its rows, from which labels pick."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_op, is_pointwise, keeps_rows, operand, readers, value
from fused_norm.patterns.scalars import constant
from fused_norm.patterns.softmax import reduced_by

_FURTHEST = 12  # steps from the product, or to the labels


@dataclass(frozen=True)
class LogSoftmax:
    """`result = shifted - root`, where `shifted` is `scale * scores` less each row's maximum of that."""

    root: Node  # the logarithm of each row's sum of exp(shifted)
    product: Node
    scores: Node
    scale: float
    shifted: Node
    result: Node


def loss_at(root: Node) -> LogSoftmax | None:
    powers = reduced_by(operand(root), aten.sum.dim_IntList) if is_op(root, aten.log.default) else None
    if not is_op(powers, aten.exp.default) or not (scaled := _unshifted(shifted := operand(powers))):
        return None
    results = (each for each in readers(root) if is_op(each, aten.sub.Tensor) and each.args == (shifted, root))
    result, product = next(filter(_is_picked_from, results), None), _product_before(scaled[0])
    return LogSoftmax(root, product, *scaled, shifted, result) if result and product and not result.kwargs else None


def _unshifted(node: Any) -> tuple[Node, float] | None:
    """Inductor moves a last factor behind the maximum, and since torch 2.12 only in rows that are finite."""
    if is_op(node, aten.where.self):
        plain, moved = _unshifted(operand(node, 2)), _unshifted(operand(node, 1))
        return plain if plain and moved and _are_alike(plain[0], *moved) else None
    if is_op(node, aten.mul.Tensor, aten.div.Tensor) and not node.kwargs and (constant(operand(node, 1)) or 0) > 0:
        inner = _unshifted(operand(node)) if is_op(operand(node), aten.sub.Tensor) else None
        return inner and (inner[0], _factor(node))
    is_shifted = is_op(node, aten.sub.Tensor) and reduced_by(operand(node, 1), aten.amax.default) is operand(node)
    return (operand(node), 1.0) if is_shifted and not node.kwargs else None


def _are_alike(plain: Node, scores: Node, scale: float) -> bool:
    (source, factor), (other, sign) = _as_multiple(plain), _as_multiple(scores)
    return source is other and factor == scale * sign


def _as_multiple(node: Node) -> tuple[Node, float]:
    node = nodes.strip(node)
    is_scaled = is_op(node, aten.mul.Tensor, aten.div.Tensor) and not node.kwargs and constant(operand(node, 1))
    return (nodes.strip(operand(node)), _factor(node)) if is_scaled else (node, 1.0)


def _factor(node: Node) -> float:
    number = constant(operand(node, 1)) or 1.0
    return number if node.target is aten.mul.Tensor else 1 / number


def _is_picked_from(result: Node) -> bool:
    reached = {result}
    for _ in range(_FURTHEST):
        following = {each for node in reached for each in readers(node)}
        if any(is_op(each, aten.gather.default) for each in following):
            return True
        reached = {each for each in following if is_pointwise(each) or keeps_rows(each)}
    return False


def _product_before(node: Any) -> Node | None:
    for _ in range(_FURTHEST):
        if is_op(node, aten.mm.default, aten.addmm.default):
            return node if value(node).itemsize == 2 else None
        if not (keeps_rows(node) or (isinstance(node, Node) and is_pointwise(node))):
            break
        node = operand(node)
    return None
