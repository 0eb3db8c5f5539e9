"""Drops the copies of keys and values for each query head, where PyTorch's attention can do without them.

Its backward then sums their gradients itself.
"""

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import GROUPING_ATTENTIONS, backwards_of, unrepeated
from fused_norm.patterns.nodes import CAST, RESHAPE, aten, is_cast, is_op, operand, sole_reader, value
from fused_norm.planning import editing
from fused_norm.planning.heads import is_in_vectors
from fused_norm.planning.layouts import can_change_layouts, substitute_in_any_layout

_KEYS_AND_VALUES = 1, 2  # among attention's operands, and among its backward's results
_COPIES = 2  # their dimension


def drop_repeated_heads(graph: Graph) -> None:
    takes_backwards = can_change_layouts(graph)
    for attention in [node for node in graph.nodes if is_op(node, *GROUPING_ATTENTIONS)]:
        repeated = [operand(attention, index) for index in _KEYS_AND_VALUES]
        keys, values = sources = list(map(_source_of, repeated))
        if not (keys and values and equal(value(keys).shape[1], value(values).shape[1])):
            continue
        backwards = backwards_of(attention)
        results = (each for call in backwards for each in call.users if operand(each, 1) in _KEYS_AND_VALUES)
        sums = {each: _summed(each, value(sources[operand(each, 1) - 1])) for each in results if each.users}
        are_alike = all(call.args[2:4] == tuple(repeated) for call in backwards)
        if all(sums.values()) and are_alike and (takes_backwards or not backwards):
            _drop(attention, repeated, sources, backwards, sums)


def _source_of(copy: Node) -> Node | None:
    """Autocast narrows keys only after it has repeated them."""
    wide = operand(copy) if is_cast(copy) and not nodes.is_widening(copy) else copy
    source = unrepeated(wide)
    is_plain = source is not wide and value(source).dtype == value(wide).dtype
    return source if is_plain and is_in_vectors(value(source), FULL_ALIGNMENT) else None


def _summed(gradient: Node, heads: torch.Tensor) -> Node | None:
    """Its sum over the copies, if nothing else reads it."""

    def next_step(node: Node | None) -> Node | None:
        while node and is_cast(following := sole_reader(node)):
            node = following
        return node and sole_reader(node)

    split = next_step(gradient)
    total = next_step(split) if is_op(split, *RESHAPE) and value(split).ndim == 5 else None
    if not is_op(total, aten.sum.dim_IntList) or list(operand(total, 1)) != [_COPIES]:
        return None
    result = next_step(total) if value(total).ndim == 5 else total
    is_merged = result is total or is_op(result, *nodes.RESHAPE_LIKE)
    shape = value(split).shape  # type: ignore[arg-type]
    fits = is_merged and all(same_shape(each, heads.shape) for each in (value(result).shape, shape[:2] + shape[3:]))  # type: ignore
    return result if fits else None


def _drop(attention: Node, repeated: list[Node], sources: list, backwards: list[Node], sums: dict) -> None:
    steps = nodes.between(sources, repeated)
    with attention.graph.inserting_before(attention):
        narrow = [_cast(source, like=copy) for source, copy in zip(sources, repeated, strict=True)]
    attention.args = (attention.args[0], *narrow, *attention.args[3:])
    for call in backwards:
        call.args = (*call.args[:2], *narrow, *call.args[4:])
        editing.evaluate_again([call, *call.users])
    for gradient, total in sums.items():
        steps |= nodes.ancestors([total], lambda node: node in sums or not nodes.holds_data(node))
        with total.graph.inserting_before(total):
            substitute_in_any_layout(total, _cast(gradient, like=total))
    editing.erase_unused(steps)


def _cast(source: Node, like: Node) -> Node:
    dtype = value(like).dtype
    return source if value(source).dtype == dtype else editing.call(CAST, source, dtype, like=like)
