"""Brings RoPE next to its norm where tokens of two kinds, such as a prompt's and an image's, meet in a `cat`."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeGuard

from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.ops.shapes import equal, hint, is_row_major, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, aten, is_cast, is_op, is_tensor, operand, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.rotation import Rotated, rotation_after
from fused_norm.planning import editing
from fused_norm.planning.heads import same_table
from fused_norm.planning.joins import dim_of
from fused_norm.planning.traffic import is_read_from_memory

_ASSIGNMENTS = aten.copy.default, aten.slice_scatter.default


def rotate_after_norms(norms: Iterable[Norm], dynamic_symbols: frozenset[str]) -> None:
    def rotation(x: Node) -> Rotated | None:
        found = rotation_after(x)
        if not found or any(symbols(size) & dynamic_symbols for size in found.sizes):
            return None
        # What is assigned to has room for these tokens only.
        return None if any(is_op(step, *_ASSIGNMENTS) for step in _steps(x, found)) else found

    heads = {_last_form(norm.outputs[0]): None for norm in norms if _could_take_rope(norm)}
    for cat in dict.fromkeys(map(sole_reader, heads)):
        if _joins_tokens(cat) and set(operand(cat)) <= heads.keys() and (rotated := rotation(cat)):
            _rotate_each_part(cat, rotated)
    padded: list[Node] = []
    for whole in heads:
        cuts = _cuts_of(whole)
        for cut, rotated in zip(cuts, map(rotation, cuts), strict=True):
            if rotated and _joins_tokens(cat := sole_reader(rotated.output)):
                parts = [cut if part is rotated.output else part for part in operand(cat)]
                is_rejoined = set(parts) == set(cuts) and all(sole_reader(each) is cat for each in operand(cat))
                if is_rejoined and _fill(whole, parts, cat):
                    _rotate_whole(whole, cut, rotated, cat, padded)
                    break


def _could_take_rope(norm: Norm) -> bool:
    return norm.dims == len(norm.outputs) == 1 and not (norm.centered or norm.bias)


def _last_form(node: Node) -> Node:
    while is_cast(reader := sole_reader(node)) or is_op(reader, aten.permute.default):
        node = reader
    return node


def _dim_from_end(cat: Node) -> int:
    return dim_of(cat) - value(cat).ndim


def _joins_tokens(cat: Node | None) -> TypeGuard[Node]:
    """Of two tensors of its own dtype."""
    if not is_op(cat, aten.cat.default) or not len(operand(cat)) == len(set(operand(cat))) == 2:
        return False
    are_alike = all(part.dtype == value(cat).dtype and all(map(hint, part.shape)) for part in map(value, operand(cat)))
    return are_alike and is_row_major(value(cat)) and _dim_from_end(cat) != -1


def _cuts_of(whole: Node) -> list[Node]:
    """If it is only read in two pieces."""
    split = sole_reader(whole)
    cuts = nodes.readers(split if is_op(split, *nodes.SPLITS) else whole)
    return cuts if len(cuts) == 2 and all(is_op(cut, operator.getitem, aten.slice.Tensor) for cut in cuts) else []


def _fill(whole: Node, cuts: list[Node], cat: Node) -> bool:
    """Whether the cat puts each back where it came from."""
    tensor, (first, second), dim = value(whole), map(value, cuts), _dim_from_end(cat)
    starts = tensor.storage_offset(), tensor.storage_offset() + first.shape[dim] * tensor.stride(dim)
    return (
        same_shape(value(cat).shape, tensor.shape)
        and value(cat).dtype == tensor.dtype
        and same_shape([first.storage_offset(), second.storage_offset()], starts)
        and all(same_shape(each.stride(), tensor.stride()) for each in (first, second))
    )


def _rotate_each_part(cat: Node, rotated: Rotated) -> None:
    steps, dim = _steps(cat, rotated), _dim_from_end(cat)
    if (
        not is_read_from_memory(rotated.output)
        or not is_row_major(value(rotated.output))
        or editing.crossed_boundary(steps)
    ):
        return

    def sliced(start: Any, end: Any, table: Node) -> Node:
        return editing.call(aten.slice.Tensor, table, dim, start, end) if _varies(table, dim) else table

    with cat.graph.inserting_before(rotated.output):
        first, second = operand(cat)
        count = editing.size_argument(value(first).shape[dim], first)
        parts = [_again(steps, first, partial(sliced, 0, count)), _again(steps, second, partial(sliced, count, None))]
        editing.substitute([rotated.output], editing.joined(parts, dim))
    editing.erase_unused(steps)


def _rotate_whole(whole: Node, cut: Node, rotated: Rotated, cat: Node, padded: list[Node]) -> None:
    """The other tokens turn by an angle of zero. All layers share the `padded` tables."""
    steps, dim, is_first = _steps(cut, rotated), _dim_from_end(cat), operand(cat)[0] is rotated.output
    has_tables = _varies(rotated.cos, dim) and _varies(rotated.sin, dim)
    if not has_tables or not is_read_from_memory(cat) or editing.crossed_boundary([*steps, cat]):
        return

    def with_zero_angles(table: Node) -> Node:
        arguments = amounts, float(nodes.same_value(table, rotated.cos))
        alike = (each for each in padded if same_table(operand(each), table) and each.args[1:] == arguments)
        if found := next((each for each in alike if not editing.crossed_boundary([each, cat])), None):
            return found
        padded.append(editing.call(aten.constant_pad_nd.default, table, *arguments))
        editing.count_mutations(cat.graph)
        return padded[-1]

    with cat.graph.inserting_before(cat):
        others = operand(cat)[is_first]
        count = editing.size_argument(value(others).shape[dim], others)
        amounts = [0, 0] * (-dim - 1) + ([0, count] if is_first else [count, 0])
        result = _again(steps, whole, with_zero_angles)
        editing.substitute([cat], result if is_row_major(value(result)) else editing.contiguous(result))
    editing.erase_unused([*nodes.readers(whole), *steps, others, cat])


def _steps(x: Node, rotated: Rotated) -> list[Node]:
    return [x, *sorted(nodes.between([x, rotated.cos, rotated.sin], [rotated.output]))]


def _again(steps: list[Node], x: Node, table_for: Callable[[Node], Node]) -> Node:
    """The same rotation of `x`, which has other tokens."""
    copies, leading = {steps[0]: x}, value(x).shape[:-1]

    def replaced(node: Node) -> Any:
        if not is_tensor(node) and node not in copies:
            return guard_int(value(node))  # a size within a head
        return copies[node] if node in copies else copies.setdefault(node, table_for(node))

    for step in steps[1:]:
        if is_op(step, *RESHAPE):
            sizes = [*leading, *map(guard_int, value(step).shape[len(leading) :])]
            copies[step] = editing.reshaped(copies[operand(step)], sizes, x)
        else:
            copies[step] = editing.call_like(step, map_arg(step.args, replaced))
    return copies[steps[-1]]


def _varies(table: Node, dim: int) -> bool:
    return value(table).ndim >= -dim and not equal(value(table).shape[dim], 1)
