"""An inference graph keeps repeated steps, such as the equal quantizers before q, k and v."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from fused_norm.patterns.nodes import (
    ancestors,
    aten,
    is_op,
    is_pointwise,
    is_returned_through_views,
    is_tensor,
    is_view,
)
from fused_norm.planning import editing

_PURE = aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.full.default


def merge_repeats(ends: Iterable[Node]) -> None:
    """Among the pointwise steps, views and extremes that lead to `ends`."""
    known: dict[str, Node] = {}
    for node in sorted(ancestors(ends, lambda each: not _can_merge(each))):
        first = known.setdefault(f"{node.target}{node.args}{node.kwargs}", node)
        if first is not node and not (is_returned_through_views(node) or editing.crossed_boundary([first, node])):
            node.replace_all_uses_with(first)
            node.graph.erase_node(node)


def _can_merge(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tensor(node) and not is_random and (is_pointwise(node) or is_view(node) or is_op(node, *_PURE))
