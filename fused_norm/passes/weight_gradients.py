"""Spares a backward graph the passes that it makes over whole weights' gradients."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.ops.shapes import example_count, hint, is_row_major, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.masks import fill_of
from fused_norm.patterns.nodes import CAST, argument, aten, is_cast, is_op, is_view, operand, sole_reader, value
from fused_norm.planning import editing

_LEAST_SAVING = 4  # times fewer tokens than the table has rows


def leave_products_in_fp32(graph: Graph) -> None:
    """Autocast rounds the gradient of an fp32 weight to 16 bits, only to widen it again."""
    settings = compat.inductor_config
    if settings.max_autotune or settings.max_autotune_gemm or settings.triton.native_matmul:
        return  # Inductor's own GEMMs widen as they store
    for product in graph.find_nodes(op="call_function", target=aten.mm.default):
        views = [product]
        while is_op(reader := sole_reader(views[-1]), aten.permute.default, *nodes.RESHAPE):
            views.append(reader)
        is_narrow = value(product).is_cuda and value(product).itemsize == 2
        if is_narrow and nodes.is_widening(reader) and _is_only_returned(reader):
            product.target, product.args = aten.mm.dtype, (*product.args, torch.float32)
            editing.evaluate_again(views)
            editing.substitute([reader], views[-1])
            graph.erase_node(reader)


def _is_only_returned(node: Node) -> bool:
    return all(reader.op == "output" for reader in nodes.readers_through_views(node))


class _Scatter(NamedTuple):
    """Of an embedding's gradient: it adds `rows` to those of a table of zeros."""

    ids: Node
    rows: Node
    mask: Node | None  # without it, every id is in range

    @classmethod
    def at(cls, node: Any) -> Self | None:
        arguments: Any = getattr(node, "args", ())
        if is_op(node, aten.index_put.default, aten._unsafe_index_put.default) and argument(node, 3, "accumulate"):
            (zeros, indices, rows, *_), mask = arguments, None
        elif is_op(node, aten._unsafe_masked_index_put_accumulate.default):
            zeros, mask, indices, rows = arguments
        else:
            return None
        (ids, *others), table = indices, value(node)
        if fill_of(zeros) != 0 or table.ndim != 2 or others or value(ids).dtype not in (torch.int32, torch.int64):
            return None
        is_few = 0 < _LEAST_SAVING * example_count(value(ids)) <= (hint(table.shape[0]) or 0)
        has_whole_rows = same_shape(value(rows).shape, (*value(ids).shape, table.shape[1]))
        return cls(ids, rows, mask) if is_few and has_whole_rows else None

    def add_to(self, table: Node) -> Node:
        call, (ids, rows, _) = partial(editing.call, like=table), self
        if self.mask:
            ids = call(aten.clamp_max.default, call(aten.clamp_min.default, ids, 0), int(value(table).shape[0]) - 1)
            rows = call(aten.where.self, self.mask, rows, editing.filled(0.0, value(rows).dtype, rows))
        if value(rows).dtype != value(table).dtype:
            ids = call(aten.reshape.default, ids, [-1])
            rows = call(CAST, _summed_by_id(ids, rows, table), value(table).dtype)
        return call(aten.index_put.default, table, [ids], rows, True)


def scatter_into_tied_gradients(graph: Graph) -> None:
    """An embedding's few rows are added to the head's gradient, and not first to a table of zeros."""
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        for other, term in () if add.kwargs else (add.args, add.args[::-1]):
            source = operand(term) if is_cast(term) else term
            if (scatter := _Scatter.at(source)) and _are_own_tables(add, other, term) and sole_reader(source):
                with graph.inserting_before(add):
                    editing.substitute([add], scatter.add_to(other))
                editing.erase_unused([add, term, source, operand(source)])
                break


def _are_own_tables(add: Node, *terms: Any) -> bool:
    """Which nothing else reads, so that Inductor can add to one in place."""
    total = value(add)
    return not symbols(total.shape[0]) and all(
        nodes.is_tensor(each)
        and (sole_reader(each), value(each).dtype) == (add, total.dtype)
        and same_shape(value(each).shape, total.shape)
        and nodes.holds_data(nodes.strip(each, is_view))
        and is_row_major(value(each))
        for each in terms
    )


def _summed_by_id(ids: Node, rows: Node, table: Node) -> Node:
    """One token of each id gets the sum of their rows and the others zeros, so that a narrow table rounds once."""
    call = partial(editing.call, like=table)
    rows = editing.reshaped(rows, [value(ids).shape[0], value(table).shape[1]], rows)
    count, width = (editing.size_argument(size, rows) for size in value(rows).shape)
    tokens = editing.counted(value(ids).shape[0], torch.int64, ids)
    slots = call(aten.index_put.default, editing.counted(value(table).shape[0], torch.int64, table), [ids], tokens)
    zeros = call(aten.expand.default, editing.filled(0.0, value(rows).dtype, rows), [count, width])
    return call(aten.index_put.default, editing.contiguous(zeros), [call(aten.index.Tensor, slots, [ids])], rows, True)
