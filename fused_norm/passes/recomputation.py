"""What checkpointing needs of our ops before the joint graph is partitioned, and what the forward can drop after."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm.call import GemmCall, gemm
from fused_norm.patterns.nodes import aten, is_ours, is_view, operand, value
from fused_norm.planning import checkpoints, editing

_COPY = "fused_norm_copy_to_save"


def save_what_later_checkpoints_read(graph: Graph) -> None:
    """The partitioner cannot be told to save one output of an op that it recomputes, only a copy of it."""
    for op in filter(is_ours, graph.nodes):
        if (own := checkpoints.region(op)) is None:
            continue
        for result in list(op.users):
            if any((checkpoints.region(user) or 0) > own for user in _users_through_views(result)):
                users = list(result.users)
                with graph.inserting_after(result):
                    copy = editing.call(aten.clone.default, result)
                for user in users:
                    user.replace_input_with(result, copy)
                checkpoints.save(copy)
                copy.meta[_COPY] = True


def drop_what_only_the_backward_needs(forward: Graph) -> None:
    for copy in [node for node in forward.nodes if _COPY in node.meta]:
        copy.replace_all_uses_with(operand(copy))
        forward.erase_node(copy)
    for op in list(filter(is_ours, forward.nodes)):
        if checkpoints.REPEATS in op.meta:
            _drop_repeat(op)
        elif op.target is gemm and checkpoints.region(op) is not None:
            _drop_unread_products(op)


def _drop_repeat(op: Node) -> None:
    h = operand(op)[0]
    for result in list(op.users):
        result.args = operand(h), op.meta[checkpoints.REPEATS][operand(result, 1)]
    editing.erase_unused([op, h])


def _drop_unread_products(op: Node) -> None:
    lean = from_nodes(GemmCall, op.args, op.kwargs).problem().without_products()
    if lean and all(operand(result, 1) < len(lean.program.stores) for result in op.users):
        op.update_kwarg("text", lean.program.to_text())
        op.meta["val"] = value(op)[: len(lean.program.stores)]


def _users_through_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if is_view(user):
            yield from _users_through_views(user)
