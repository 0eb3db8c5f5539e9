"""Shows a joint graph to the rules as they would see its forward graph."""

import contextlib
import operator
from collections.abc import Collection, Iterator

from torch.fx import Graph, Node

from fused_norm.compat.training import gradients
from fused_norm.ops.shapes import equal
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import (
    ASIDE,
    ancestors,
    aten,
    holds_data,
    is_cast,
    is_op,
    is_pointwise,
    is_small,
    is_tensor,
    is_view,
    is_widening,
    joins_two_tensors,
    operand,
    readers_through_views,
    reads_data,
    strip,
    value,
)
from fused_norm.patterns.norm import root_power
from fused_norm.patterns.products import is_activated_product
from fused_norm.planning import saving
from fused_norm.planning.traffic import needs_memory


@contextlib.contextmanager
def forward_alone(graph: Graph) -> Iterator[None]:
    """The backward's nodes are set aside, and the tensors that it needs are returned."""
    forward = _forward_nodes(graph)
    saving.return_too(graph, _needed_by_the_backward(forward))
    for node in graph.nodes:
        if node.op == "call_function" and node not in forward:
            node.meta[ASIDE] = True
    try:
        yield
    finally:
        saving.return_results_alone(graph)
        for node in graph.nodes:
            node.meta.pop(ASIDE, None)


def _forward_nodes(graph: Graph) -> dict[Node, None]:
    backward = gradients(graph)
    effects = (node for node in graph.nodes if node.op == "call_function" and node.is_impure())
    ends = *graph.output_node().all_input_nodes, *effects
    return ancestors(node for node in ends if node not in backward and not is_backward(node))


def _needed_by_the_backward(forward: Collection[Node]) -> list[Node]:
    """It reads these, or computes what it reads from them by pointwise steps within its own kernels."""

    def is_later(user: Node) -> bool:
        return user not in forward and reads_data(user)

    def is_saved(node: Node) -> bool:
        if is_view(node):
            return _is_activated_half(node)
        is_narrowed_sum = (
            is_cast(node)
            and not is_widening(node)
            and len(operand(node).users) == 1
            and joins_two_tensors(operand(node))
        )
        if is_narrowed_sum or joins_two_tensors(node) or not is_pointwise(node) or is_small(node) or root_power(node):
            return True
        return any(is_later(reader) and needs_memory(reader) for reader in readers_through_views(node))

    read = [node for node in forward if holds_data(node) and any(map(is_later, node.users))]
    recomputed = ancestors(read, lambda node: not holds_data(node) or is_saved(node))
    sources = *read, *(source for node in recomputed for source in node.all_input_nodes)
    return sorted({node for node in sources if holds_data(node) and node not in recomputed and is_tensor(node)})


def _is_activated_half(view: Node) -> bool:
    """Of a merged product's columns. An epilogue would store the halves apart."""
    if not is_tensor(view) or not is_op(view, aten.slice.Tensor, operator.getitem):
        return False
    product = strip(view, is_view)
    return is_activated_product(product) and equal(2 * value(view).shape[-1], value(product).shape[-1])
