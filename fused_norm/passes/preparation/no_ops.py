"""Drops steps that change nothing but would end a region, as where a model splits its stream and joins it again."""

from typing import Any

from torch.fx import Graph, Node

from fused_norm.ops.shapes import equal, hint, is_row_major, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, aten, is_op, is_pointwise, is_tensor, is_view, operand, value
from fused_norm.planning import editing
from fused_norm.planning.joins import places_in


def drop_no_ops(graph: Graph) -> None:
    for node in (each for each in list(graph.nodes) if each.users):
        source = _joined_again(node) if is_op(node, aten.cat.default) else _viewed_as_it_is(node)
        if source and not nodes.is_returned_through_views(node):
            parts = [each for each in node.all_input_nodes if is_view(each)]
            editing.substitute([node], source)
            editing.erase_unused([node, *parts])


def _viewed_as_it_is(node: Node) -> Node | None:
    if not (is_tensor(node) and is_view(node)) or is_op(node, *RESHAPE):
        return None
    source = nodes.strip(node, is_view)
    return source if is_pointwise(source) and _is_same_view(value(node), value(source)) else None


def _joined_again(cat: Node) -> Node | None:
    """A computed tensor of which the parts are the very pieces that they fill. No input, which may be written to."""
    source = nodes.strip(operand(cat)[0], is_view)
    if not is_pointwise(source) or not is_row_major(value(cat)) or not _is_same_view(value(cat), value(source)):
        return None
    parts = list(map(value, operand(cat)))
    if not all(part.ndim == value(cat).ndim and None not in map(hint, part.shape) for part in parts):
        return None
    are_pieces = all(nodes.strip(part, is_view) is source for part in operand(cat))
    return source if are_pieces and all(map(_is_same_view, parts, places_in(cat))) else None


def _is_same_view(a: Any, b: Any) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=False)
    has_same_steps = same_shape(a.shape, b.shape) and all(equal(size, 1) or equal(*pair) for size, *pair in steps)
    is_plain = not a.is_complex() and a.dtype == b.dtype and a.is_neg() == b.is_neg()
    return is_plain and has_same_steps and equal(a.storage_offset(), b.storage_offset())
