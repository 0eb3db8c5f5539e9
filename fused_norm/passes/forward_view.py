"""Shows a joint graph to the rules as they would see its forward graph."""

import contextlib
from collections.abc import Collection, Iterator

from torch.fx import Graph, Node

from fused_norm.compat.training import gradients
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import (
    ADD,
    ASIDE,
    ancestors,
    holds_data,
    is_op,
    is_pointwise,
    is_small,
    is_tensor,
    is_view,
    readers_through_views,
    reads_data,
)
from fused_norm.patterns.norm import root_power
from fused_norm.planning.traffic import needs_memory


@contextlib.contextmanager
def forward_alone(graph: Graph) -> Iterator[None]:
    """The backward's nodes are set aside, and the tensors that it needs are returned."""
    forward = _forward_nodes(graph)
    output = graph.output_node()
    output.args = ((output.args[0], _needed_by_the_backward(forward)),)
    for node in graph.nodes:
        if node.op == "call_function" and node not in forward:
            node.meta[ASIDE] = True
    try:
        yield
    finally:
        output = graph.output_node()  # undoing a failed pass makes a new one
        output.args = (output.args[0][0],)  # type: ignore[index]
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
            return False
        if _joins_two_tensors(node) or not is_pointwise(node) or is_small(node) or root_power(node):
            return True
        return any(is_later(reader) and needs_memory(reader) for reader in readers_through_views(node))

    read = [node for node in forward if holds_data(node) and any(map(is_later, node.users))]
    recomputed = ancestors(read, lambda node: not holds_data(node) or is_saved(node))
    sources = *read, *(source for node in recomputed for source in node.all_input_nodes)
    return sorted({node for node in sources if holds_data(node) and node not in recomputed and is_tensor(node)})


def _joins_two_tensors(node: Node) -> bool:
    """A sum that is cheaper to save than its terms are, unlike `x + x**3`."""
    if not is_op(node, *ADD) or not all(map(is_tensor, node.args)):
        return False
    earlier, later = min(node.all_input_nodes), max(node.all_input_nodes)
    steps = ancestors([later], lambda each: each <= earlier or not is_pointwise(each))
    return not any(earlier in step.all_input_nodes for step in steps)
