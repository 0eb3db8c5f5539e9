"""While a joint graph stands for its forward, it also returns what the backward needs. Here the two are told apart."""

from collections.abc import Collection, Sequence

from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.patterns.nodes import is_view, operand, readers

_RETURNS_SAVED = "fused_norm_returns_saved"


def return_too(graph: Graph, saved: Sequence[Node]) -> None:
    output = graph.output_node()
    output.args, output.meta[_RETURNS_SAVED] = ((output.args[0], list(saved)),), True


def return_results_alone(graph: Graph) -> None:
    output = graph.output_node()
    del output.meta[_RETURNS_SAVED]
    output.args = (operand(output)[0],)


def saved_in(graph: Graph) -> Collection[Node]:
    output = graph.output_node()
    return set(operand(output)[1]) if _RETURNS_SAVED in output.meta else ()


def is_result(node: Node) -> bool:
    """Whether the user gets it, or a view of it."""
    output = node.graph.output_node()
    results = operand(output)[0] if _RETURNS_SAVED in output.meta else operand(output)
    is_returned = output in node.users and node in compat.tree_leaves(results)
    return is_returned or any(map(is_result, filter(is_view, readers(node))))


def forget_saved(graph: Graph, replaced: Collection[Node]) -> None:
    """After a rewrite of the backward that reads them no more."""
    if _RETURNS_SAVED in (output := graph.output_node()).meta:
        results, saved = operand(output)
        output.args = ((results, [node for node in saved if node not in replaced]),)
