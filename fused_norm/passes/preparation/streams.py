"""Makes a residual stream contiguous where it starts, if a convolution left it transposed.

Each sum takes its layout from the one before, so every norm on such a stream would read it across its rows.
"""

from collections.abc import Iterable

from torch.fx import Node

from fused_norm.ops.shapes import equal, is_dense, is_row_major, row_order, same_shape
from fused_norm.patterns.nodes import (
    argument,
    aten,
    is_contiguous_copy,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    readers,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing

_REDUCTIONS = "mean", "sum", "var", "var_mean"


def straighten_streams(norms: Iterable[Norm]) -> None:
    starts = [strip(norm.input, is_contiguous_copy) for norm in norms if norm.dims == 1]
    seen: set[Node] = set()
    for start in starts:
        if start not in seen and _is_transposed_step(start):
            seen |= (stream := _stream_through(start))
            strangers = [node for node in stream if not all(_takes_any_layout(each, stream) for each in readers(node))]
            # Each stranger pays for a transposing copy.
            if sum(each in stream for each in starts) > 2 * len(strangers) + bool(strangers):
                _straighten(stream, strangers)


def _is_out_of_order(node: Node) -> bool:
    return is_tensor(node) and value(node).ndim > 1 and not is_row_major(value(node))


def _is_transposed_step(node: Node) -> bool:
    if not (is_pointwise(node) and _is_out_of_order(node)) or node.kwargs.get("memory_format"):
        return False
    tensor = value(node)
    return not equal(tensor.stride(-1), 1) and tensor.is_floating_point() and is_dense(tensor, row_order(tensor, 0))


def _stream_through(start: Node) -> set[Node]:
    stream, pending = {start}, [start]
    while pending:
        node = pending.pop()
        steps = (each for each in (*node.all_input_nodes, *node.users) if _is_transposed_step(each))
        pending += (found := {each for each in steps if same_shape(value(each).shape, value(start).shape)} - stream)
        stream |= found
    return stream


def _takes_any_layout(reader: Node, stream: set[Node]) -> bool:
    """Its own layout stays what it was."""
    if reader in stream or (_computes_anew(reader) and is_tensor(reader) and is_row_major(value(reader))):
        return True
    return op_name(reader) in _REDUCTIONS and argument(reader, 1, "dim") in ([-1], [value(operand(reader)).ndim - 1])


def _computes_anew(node: Node) -> bool:
    return is_pointwise(node) or op_name(node) == "cat"


def _straighten(stream: set[Node], strangers: list[Node]) -> None:
    graph, copies = next(iter(stream)).graph, dict[Node, Node]()
    for node in sorted(stream):
        old = value(node)
        with graph.inserting_before(node):
            for source in [each for each in node.all_input_nodes if each not in stream and _is_out_of_order(each)]:
                copies[source] = copies.get(source) or editing.contiguous(source)
                node.replace_input_with(source, copies[source])
        with old.fake_mode:
            node.meta["val"] = old.new_empty(old.shape)
        if node in strangers:
            _restore_for_strangers(node, row_order(old, 0), stream)
    for node in sorted(stream):
        for copy in [each for each in readers(node) if is_contiguous_copy(each)]:
            if all(_takes_any_layout(reader, stream) for reader in readers(copy)):
                copy.replace_all_uses_with(node)
                graph.erase_node(copy)


def _restore_for_strangers(node: Node, order: list[int], stream: set[Node]) -> None:
    others = [reader for reader in readers(node) if not _takes_any_layout(reader, stream)]
    with node.graph.inserting_before(min(others)):
        laid_out = editing.contiguous(editing.call(aten.permute.default, node, order))
        restored = editing.call(aten.permute.default, laid_out, [order.index(dim) for dim in range(len(order))])
    for reader in others:
        reader.replace_input_with(node, restored)
