"""Moves a number from a gradient to its thin products, as LoRA has them. The gradient is then not stored twice."""

import torch
from torch.fx import Graph, Node

from fused_norm.ops.shapes import example_count
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import MUL, aten, is_op, is_tensor, operand, readers_through_views, value
from fused_norm.patterns.scalars import constant
from fused_norm.planning import editing

_LEAST_SAVING = 4  # times fewer elements to scale


def scale_after_products(graph: Graph) -> None:
    for scaled in [node for node in graph.nodes if is_backward(node) and _is_scaled_for_products(node)]:
        for product in list(readers_through_views(scaled)):
            users = list(product.users)
            with graph.inserting_after(product):
                result = editing.call(aten.mul.Tensor, product, constant(operand(scaled, 1)))
            for user in users:
                user.replace_input_with(product, result)
        editing.substitute([scaled], operand(scaled))
        editing.erase_unused([scaled])


def _is_scaled_for_products(node: Node) -> bool:
    """Not in float16, where the number may be what keeps the products in range."""
    if not is_op(node, *MUL) or not is_tensor(operand(node)) or not constant(operand(node, 1)):
        return False
    result, source = value(node), value(operand(node))
    if result.dtype not in (torch.bfloat16, torch.float32) or source.dtype != result.dtype:
        return False
    products = list(readers_through_views(node))
    if not all(is_op(each, aten.mm.default) for each in products) or len(set(products)) < len(products):
        return False
    is_alike = str(source.stride()) == str(result.stride())
    return is_alike and 0 < _LEAST_SAVING * sum(example_count(value(each)) for each in products) <= example_count(
        result
    )
