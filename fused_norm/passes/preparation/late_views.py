"""Takes a view of what lies in memory, where a norm's neighbour takes it of something computed from that.

adaLN cuts its six vectors from `table + embedding`. A program can add a piece of each, but cannot cut a sum.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence

from torch.fx import Node, map_arg

from fused_norm.ops.shapes import equal, hint, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, SPLITS, aten, is_op, is_pointwise, is_tensor, is_view, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import formula_of
from fused_norm.planning import editing
from fused_norm.planning.heads import Heads
from fused_norm.planning.traffic import is_read_from_memory, is_stored

_MOST_STEPS = 3  # that each view then repeats
_CUTS = *SPLITS, aten.unbind.int, aten.select.int, aten.slice.Tensor, operator.getitem
# These can be taken of any layout, so never copy.
_FREE_VIEWS = *_CUTS, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default


def take_views_first(norms: Iterable[Norm]) -> None:
    seen: set[Node] = set()
    for norm in [each for each in norms if not Heads.after(each)]:
        pending = [*filter(None, (norm.input, norm.weight, norm.bias)), *_following(norm.outputs, seen)]
        while pending:
            if (node := pending.pop()) in seen or not is_tensor(node) or not node.users:
                continue
            seen.add(node)
            if is_view(node) and (computed := _with_view_first(node)):
                pending.append(computed)
            elif is_pointwise(node) or is_op(node, *RESHAPE):
                pending += node.all_input_nodes


def _following(outputs: Sequence[Node], seen: set[Node]) -> Iterator[Node]:
    """The pointwise steps after a norm, up to a sum of the residual stream that an earlier norm has reached."""
    pending, found = list(outputs), set[Node]()
    while pending and len(found) < 4 * _MOST_STEPS:
        steps = [each for each in nodes.readers(pending.pop(0)) if is_pointwise(each) or is_op(each, *RESHAPE)]
        pending += (new := [each for each in steps if each not in found and each not in seen])
        found.update(new)
        yield from new


def _with_view_first(view: Node) -> Node | None:
    base = nodes.strip(view, lambda each: is_op(each, *_FREE_VIEWS) and is_view(each))
    steps = _steps_from_memory(base)
    if base is view or not 0 < len(steps) <= _MOST_STEPS or not all(map(_can_be_repeated, steps)):
        return None
    sizes = value(base).shape
    if is_read_from_memory(base) or not sizes or not all(map(hint, sizes)):
        return None
    views, copies = nodes.path(base, view), dict[Node, Node]()
    if any(each.meta.get("unbacked_bindings") for each in views):  # each repeat would invent new sizes
        return None

    def viewed(node: Node) -> Node:
        if not is_tensor(node) or not value(node).ndim:
            return node
        if node not in copies:
            copies[node] = _expanded(node, base)
            for each in views:
                copies[node] = editing.call_like(each, (copies[node], *each.args[1:]))
        return copies[node]

    with base.graph.inserting_before(base.next):
        for step in sorted(steps):
            if value(step).ndim:
                copies[step] = editing.call_like(step, map_arg(step.args, viewed))
        editing.substitute([view], copies[base])
    editing.erase_unused([*views, *steps])
    return copies[base]


def _steps_from_memory(node: Node) -> set[Node]:
    """Gives up at one too many, since a residual stream leads back to the first layer."""
    steps, pending = set[Node](), [node]
    while pending and len(steps) <= _MOST_STEPS:
        if (step := pending.pop()) not in steps and is_tensor(step) and not is_stored(step):
            steps.add(step)
            pending += step.all_input_nodes
    return steps


def _can_be_repeated(step: Node) -> bool:
    return formula_of(step) is not None and not is_op(step, aten.clone.default)


def _expanded(node: Node, like: Node) -> Node:
    own, wanted = value(node).shape, value(like).shape
    if same_shape(own, wanted):
        return node
    padded = [None] * (len(wanted) - len(own)) + list(own)
    pairs = zip(padded, wanted, strict=True)
    sizes = [
        -1 if size is not None and equal(size, full) else editing.size_argument(full, like) for size, full in pairs
    ]
    return editing.call(aten.expand.default, node, sizes)
