"""Follows scales, one a group in row-major order, to where the graph has laid them out for a GEMM."""

import functools
import math
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops.shapes import equal, hint, is_dense, is_row_major, same_shape, symbols
from fused_norm.patterns.nodes import argument, aten, is_op, is_view, operand, sole_reader, strip, value
from fused_norm.patterns.terms import keeps_order
from fused_norm.program.recipe import SWIZZLE_ROWS, swizzled_offset, swizzled_shape

Move = tuple[tuple[int, ...], tuple[int, ...]]  # the sizes of the trailing dimensions that it permutes, and their order


def laid_out(scales: Node, reader: Node, groups: int, fixed_symbols: set[str]) -> tuple[Node, str] | None:
    """The node, from `reader` on, that holds `scales` in another layout, and the layout's name."""
    if not value(scales).ndim or hint(value(scales).shape[-1]) != groups:
        return None
    if node := _column_major(scales, reader):
        return node, "columns"
    is_byte_matrix = value(scales).ndim == 2 and value(scales).itemsize == 1
    return (node, "swizzled") if is_byte_matrix and (node := _swizzled(scales, reader, groups, fixed_symbols)) else None


def _column_major(scales: Node, reader: Node) -> Node | None:
    ndim, rows = value(scales).ndim, math.prod(value(scales).shape[:-1])
    dims: Any = range(ndim)
    copy: Any = reader
    if is_op(reader, aten.permute.default):
        dims, scales, copy = [dim % ndim for dim in operand(reader, 1)], reader, sole_reader(reader)
    if not _copies(copy, scales):
        return None
    order = [dims.index(dim) for dim in (ndim - 1, *range(ndim - 1))]
    # With dynamic rows, a stride that is rounded up may be dense in this call only.
    is_padded = hint(value(copy).shape[order[0]]) > 1 and not equal(value(copy).stride(order[0]), rows)
    return copy if is_dense(value(copy), order) and not is_padded else None


def _copies(node: Any, source: Node) -> bool:
    if is_op(node, aten.copy.default) and operand(node, 1) is source:
        shapes = (list(map(hint, value(each).shape)) for each in (node, source))
        return value(node).dtype == value(source).dtype and same_shape(*shapes)
    return is_op(node, aten.clone.default)


def _swizzled(scales: Node, reader: Any, groups: int, fixed_symbols: set[str]) -> Node | None:
    node = scales
    while _pads(reader, node):
        node, reader = reader, sole_reader(reader)
    rows, (padded_rows, padded_groups) = value(scales).shape[0], value(node).shape
    whole_rows, whole_groups = swizzled_shape(rows, groups)
    spellings = rows, whole_rows, rows + -rows % SWIZZLE_ROWS
    if hint(padded_groups) != whole_groups or not any(equal(padded_rows, each) for each in spellings):
        return None

    moves: list[Move] = []
    while reader is not None:
        if is_op(reader, aten.permute.default) and (move := _move(reader, fixed_symbols)):
            moves.append(move)
        elif not keeps_order(reader):
            return None
        if moves and is_row_major(value(reader)) and _is_swizzle(tuple(moves), whole_groups):
            return reader
        reader = sole_reader(reader)
    return None


def _pads(node: Any, source: Node) -> bool:
    """Keeps `source` at the top left, with zeros around it."""
    if is_op(node, aten.constant_pad_nd.default):
        amounts = [value(each) if isinstance(each, Node) else each for each in operand(node, 1)]
        only_appends = all(equal(each, 0) for each in amounts[::2]) and all((hint(each) or 0) >= 0 for each in amounts)
        return only_appends and argument(node, 2, "value", 0) == 0
    if is_op(node, aten.slice_scatter.default) and operand(node, 1) is source:
        base = strip(operand(node), lambda each: is_view(each) and not is_op(each, aten.view.dtype))
        is_zeros = is_op(base, aten.full.default) and operand(base, 1) == 0 and value(base).dtype == value(source).dtype
        return is_zeros and not argument(node, 3, "start") and argument(node, 5, "step", 1) == 1
    return _copies(node, source)


def _move(permute: Node, fixed_symbols: set[str]) -> Move | None:
    shape = value(operand(permute)).shape
    order = [dim % len(shape) for dim in operand(permute, 1)]
    fixed = next((dim for dim in range(len(order)) if order[dim] != dim), len(order))
    if not all(symbols(size) <= fixed_symbols for size in shape[fixed:]):
        return None
    return tuple(map(hint, shape[fixed:])), tuple(dim - fixed for dim in order[fixed:])


@functools.cache
def _is_swizzle(moves: tuple[Move, ...], groups: int) -> bool:
    """Moves that stay within one band of 128 rows do the same to every band, so one band decides for all row counts."""
    band = SWIZZLE_ROWS * groups
    if any(band % math.prod(sizes) for sizes, _ in moves):
        return False
    with compat.outside_of_compilation():
        rows, columns = (torch.arange(count, device="cpu") for count in (SWIZZLE_ROWS, groups))
        destinations = swizzled_offset(rows[:, None], columns, groups)
        for sizes, order in moves:
            destinations = destinations.reshape(-1, *sizes).permute(0, *(dim + 1 for dim in order))
        return torch.equal(destinations.flatten(), torch.arange(band, device="cpu"))
