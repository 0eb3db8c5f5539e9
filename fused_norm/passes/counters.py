"""Advances the counters that a cache keeps for each layer in one launch. Inductor would take one for each."""

from collections import defaultdict
from typing import Any

from torch.fx import Graph, Node

from fused_norm.ops.shapes import equal
from fused_norm.patterns.nodes import aten, is_op, operand, value
from fused_norm.planning import editing

_SIGNS: dict[Any, int] = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


def advance_counters_together(graph: Graph) -> None:
    alike: dict[Any, list[Node]] = defaultdict(list)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        counter = value(operand(write))
        is_counter = (
            operand(write).op == "placeholder" and equal(counter.numel(), 1) and not counter.is_floating_point()
        )
        if is_counter and not write.users and (steps := _steps_from(*write.args[:2])):
            alike[sum(map(_amount, steps)), counter.dtype, counter.device, str(write.meta.get("custom"))].append(write)
    for (amount, *_), writes in alike.items():
        if len(writes) > 1:
            _advance(writes, amount)


def _advance(writes: list[Node], amount: int) -> None:
    last, steps = writes[-1], [step for write in writes for step in _steps_from(*write.args[:2])]
    with last.graph.inserting_before(last):
        together = last.graph.call_function(aten._foreach_add_.Scalar, (list(map(operand, writes)), amount))
    together.meta.update(last.meta, val=None)
    editing.erase_unused([*writes, *steps])


def _steps_from(counter: Any, node: Any) -> list[Node]:
    """If they only add and subtract whole numbers."""
    steps = []
    while is_op(node, *_SIGNS) and type(operand(node, 1)) is int and not node.kwargs:
        steps.append(node)
        node = operand(node)
    return steps if node is counter and all(value(each).dtype == value(counter).dtype for each in steps) else []


def _amount(step: Node) -> int:
    return _SIGNS[step.target] * operand(step, 1)
