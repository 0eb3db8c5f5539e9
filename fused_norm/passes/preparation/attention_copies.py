"""Drops the copies that some models make of queries, keys and values. PyTorch's attention reads them where they lie."""

import operator

from torch.fx import Graph, Node

from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.shapes import alignment, equal, is_row_major, symbols
from fused_norm.patterns.attention import ATTENTIONS
from fused_norm.patterns.nodes import aten, is_contiguous_copy, is_op, is_tensor, operand, readers, sole_reader, value
from fused_norm.planning import editing

_HEADS_FIRST = [0, 2, 1, 3]


def drop_attention_copies(graph: Graph) -> None:
    for attention in [node for node in graph.nodes if is_op(node, *ATTENTIONS)]:
        _drop_copies_for(attention)


def _drop_copies_for(attention: Node) -> None:
    """All three or none, since its result is laid out like them."""
    copies = attention.args[:3]
    if not all(_is_needless(copy, attention) for copy in copies) or not (merge := _merge_of_heads(attention)):
        return
    for copy in dict.fromkeys(copies):
        attention.replace_input_with(copy, operand(copy))  # type: ignore[arg-type]
    editing.erase_unused(copies)  # type: ignore[arg-type]
    editing.evaluate_again([attention, *attention.users])
    editing.take_view_of(merge, operand(merge))
    if is_contiguous_copy(copy := sole_reader(merge)) and is_row_major(value(merge)):
        editing.substitute([copy], merge)
        editing.erase_unused([copy])


def _is_needless(copy: object, attention: Node) -> bool:
    if not (is_contiguous_copy(copy) and sole_reader(copy) is attention and _swaps_heads_and_tokens(operand(copy))):
        return False
    tensor = value(operand(operand(copy)))
    steps = tensor.storage_offset(), *tensor.stride()[:-1]
    is_aligned = alignment(steps) == FULL_ALIGNMENT and not symbols(tensor.storage_offset())
    return is_aligned and equal(tensor.stride(-1), 1) and is_row_major(tensor)


def _merge_of_heads(attention: Node) -> Node | None:
    """The one reader of its result, if that puts the tokens first again and only a copy reads it."""
    results = [each for each in readers(attention) if readers(each)]
    if len(results) != 1 or not is_op(results[0], operator.getitem) or operand(results[0], 1) != 0:
        return None
    merge = sole_reader(results[0])
    if not _swaps_heads_and_tokens(merge) or not is_tensor(merge):
        return None
    return merge if is_row_major(value(merge)) or is_contiguous_copy(sole_reader(merge)) else None


def _swaps_heads_and_tokens(node: object) -> bool:
    return is_op(node, aten.permute.default) and list(operand(node, 1)) == _HEADS_FIRST
