"""Moves RoPE ahead of a `cat` of normalised heads, as of a prompt's and an image's, so that it follows each norm."""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.ops.shapes import equal, hint, is_row_major, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, argument, aten, is_cast, is_op, is_tensor, operand, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.rotation import Rotated, rotation_after
from fused_norm.planning import editing
from fused_norm.planning.traffic import needs_memory


def rotate_before_joining(norms: Iterable[Norm], dynamic_symbols: frozenset[str]) -> None:
    heads = {_last_form(norm.outputs[0]): None for norm in norms if _could_take_rope(norm)}
    for cat in dict.fromkeys(map(sole_reader, heads)):
        if is_op(cat, aten.cat.default) and _joins_tokens_of_two(cat, heads) and (rotated := rotation_after(cat)):
            is_stored = any(map(needs_memory, nodes.readers_through_views(rotated.output)))
            has_one_width = not any(symbols(size) & dynamic_symbols for size in rotated.sizes)
            if is_stored and has_one_width and is_row_major(value(rotated.output)) and is_row_major(value(cat)):
                _rotate_each_part(cat, rotated)


def _could_take_rope(norm: Norm) -> bool:
    return norm.dims == len(norm.outputs) == 1 and not (norm.centered or norm.bias)


def _last_form(node: Node) -> Node:
    while is_cast(reader := sole_reader(node)) or is_op(reader, aten.permute.default):
        node = reader
    return node


def _dim_from_end(cat: Node) -> int:
    return argument(cat, 1, "dim", 0) % value(cat).ndim - value(cat).ndim


def _joins_tokens_of_two(cat: Node, heads: dict[Node, None]) -> bool:
    parts = operand(cat)
    are_alike = all(part in heads and value(part).dtype == value(cat).dtype for part in parts)
    has_sizes = are_alike and all(hint(size) for part in parts for size in value(part).shape)
    return len(parts) == len(set(parts)) == 2 and has_sizes and _dim_from_end(cat) != -1


def _rotate_each_part(cat: Node, rotated: Rotated) -> None:
    steps, from_end = sorted(nodes.between([cat, rotated.cos, rotated.sin], [rotated.output])), _dim_from_end(cat)
    if editing.crossed_boundary([cat, *steps]):
        return

    def rotation_of(part: Node, *bounds: Any) -> Node:
        copies, leading = {cat: part}, value(part).shape[:-1]

        def of_part(node: Node) -> Any:
            """What is no step is a table, or a size within a head."""
            if node in copies or not is_tensor(node):
                return copies.get(node) or guard_int(value(node))
            varies = value(node).ndim >= -from_end and not equal(value(node).shape[from_end], 1)
            return copies.setdefault(node, editing.call(aten.slice.Tensor, node, from_end, *bounds) if varies else node)

        for step in steps:
            if is_op(step, *RESHAPE):
                sizes = [*leading, *map(guard_int, value(step).shape[len(leading) :])]
                copies[step] = editing.reshaped(copies[operand(step)], sizes, part)
            else:
                copies[step] = editing.call_like(step, map_arg(step.args, of_part))
        return copies[rotated.output]

    with cat.graph.inserting_before(rotated.output):
        first, second = operand(cat)
        count = editing.size_argument(value(first).shape[from_end], first)
        parts = [rotation_of(first, 0, count), rotation_of(second, count, None)]
        editing.substitute([rotated.output], editing.joined(parts, from_end))
    editing.erase_unused([cat, *steps])
