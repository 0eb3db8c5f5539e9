"""PyTorch turns a boolean mask into a bias at each attention. Here the layers share the first one's."""

from typing import Any

from torch.fx import Graph, Node

from fused_norm.ops.shapes import example_count
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import ATTENTIONS, bias_of
from fused_norm.patterns.masks import mask_of
from fused_norm.patterns.nodes import aten, is_op, operand, value
from fused_norm.planning import editing


def share_masks(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    for attention in [node for node in graph.nodes if is_op(node, *ATTENTIONS)]:
        bias = bias_of(attention)
        if not is_op(bias, aten.where.self) or not (mask := mask_of(bias)).fills:
            continue
        # It then stays in memory between the layers, so it must be no larger than what does anyway.
        if example_count(value(bias)) <= example_count(value(operand(attention))):
            earlier = first.setdefault((mask, str(value(bias).shape), str(value(bias).stride())), bias)
            if earlier is not bias and not editing.crossed_boundary([earlier, bias]):
                attention.replace_input_with(bias, earlier)
                editing.erase_unused(nodes.between([mask.source], [bias]))
