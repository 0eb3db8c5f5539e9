"""Replaces a gradient by one whose dimensions lie in another order, so that the copies after it fall away."""

import torch
from torch.fx import Graph, Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.nodes import aten, is_op, is_pointwise, is_tensor, is_view, op_name, operand, value
from fused_norm.planning import editing


def can_change_layouts(graph: Graph) -> bool:
    """Not where a node reads strides, or would invent new sizes if it ran again."""
    return not any("unbacked_bindings" in node.meta or "stride" in op_name(node) for node in _calls(graph))


def substitute_in_any_layout(old: Node, new: Node) -> None:
    pending = set(old.replace_all_uses_with(new))
    editing.delay(pending, until=new)
    while pending:
        pending.remove(node := min(pending))
        if not (is_pointwise(node) or is_view(node) or is_op(node, aten.slice_scatter.default, aten.cat.default)):
            continue
        if is_op(node, aten.view.default) and not _can_be_viewed(value(operand(node)), value(node).shape):
            with node.graph.inserting_before(node):
                node.update_arg(0, editing.contiguous(operand(node)))
        before = value(node)
        editing.evaluate_again([node])
        if is_view(node) or (is_tensor(node) and not same_shape(before.stride(), value(node).stride())):
            pending.update(node.users)


def _calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _can_be_viewed(tensor: torch.Tensor, shape: torch.Size) -> bool:
    with tensor.fake_mode:  # type: ignore[attr-defined]
        return tensor.reshape(shape).untyped_storage() is tensor.untyped_storage()
