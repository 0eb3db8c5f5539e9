"""Drops the copies of keys and values for each query head, where PyTorch's attention can do without them."""

from torch.fx import Graph

from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.shapes import equal
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import GROUPING_ATTENTIONS, unrepeated
from fused_norm.patterns.nodes import is_op, operand, value
from fused_norm.planning import editing
from fused_norm.planning.heads import is_in_vectors


def drop_repeated_heads(graph: Graph) -> None:
    for attention in [node for node in graph.nodes if is_op(node, *GROUPING_ATTENTIONS)]:
        repeated = [operand(attention, index) for index in (1, 2)]
        keys, values = sources = list(map(unrepeated, repeated))
        is_plain = all(
            source is not copy
            and value(source).dtype == value(copy).dtype
            and is_in_vectors(value(source), FULL_ALIGNMENT)
            for source, copy in zip(sources, repeated, strict=True)
        )
        if is_plain and equal(value(keys).shape[1], value(values).shape[1]):
            attention.args = (attention.args[0], *sources, *attention.args[3:])
            editing.erase_unused(nodes.between(sources, repeated))
