"""Edits to a graph that keep its metadata and its aliasing right."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops.definition import from_nodes
from fused_norm.patterns.nodes import CAST, ancestors, aten, is_tensor, is_view, operand, readers_through_views, value

_MUTATIONS = "fused_norm_mutations"
_INHERITED = "stack_trace", "nn_module_stack", "source_fn_stack", "from_node", "custom", "seq_nr", "partitioner_tag"


def annotate(node: Node, result: Any, like: Node) -> Node:
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta}, val=result)
    return node


def call(op: Any, source: Node, *args: Any) -> Node:
    """Adds `op(source, *args)` at the graph's insertion point."""
    node = source.graph.call_function(op, (source, *args))
    with value(source).fake_mode:
        return annotate(node, _evaluate(node), like=source)


def call_ours(op: Any, call_type: type[Any], args: Any, options: dict[str, Any], like: Node) -> dict[str, Node]:
    """Adds one of our ops at the graph's insertion point, and returns its outputs by name."""
    graph, arguments = like.graph, from_nodes(call_type, args, options)
    with arguments[0].fake_mode:
        outputs = arguments.empty_outputs()
    options = {name: list(option) if isinstance(option, tuple) else option for name, option in options.items()}
    node = annotate(graph.call_function(op, args, options), list(outputs.values()), like)
    return {
        name: annotate(graph.call_function(operator.getitem, (node, index)), output, like)
        for index, (name, output) in enumerate(outputs.items())
    }


def unflatten_rows(node: Node, leading: Sequence[Any] | None, dims: int = 1) -> Node:
    if leading is None:
        return node
    return call(aten.reshape.default, node, [*leading, *(int(size) for size in value(node).shape[-dims:])])


def depends_on(nodes: Iterable[Node], others: Iterable[Node]) -> bool:
    return not ancestors(nodes, stop=lambda node: False).keys().isdisjoint(others)


def _evaluate(node: Any) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
    return node.target(*args, **kwargs)


def substitute(old_nodes: Iterable[Node], new: Node) -> None:
    """Points the readers of equal nodes at `new`. Tensors that were returned apart still do not alias."""
    is_returned = False
    for old in old_nodes:
        replacement = new
        if value(old).dtype != value(new).dtype:
            replacement = call(CAST, new, value(old).dtype)
        elif any(reader.op == "output" for reader in readers_through_views(old)):
            replacement = call(aten.clone.default, new) if is_returned else new
            is_returned = True
        with value(new).fake_mode:
            _rebase_views(old.replace_all_uses_with(replacement))


def _rebase_views(users: Iterable[Node]) -> None:
    """Inductor tells from fake storages which outputs alias, and would remove a clone that keeps two apart."""
    for view in filter(is_view, users):
        if "unbacked_bindings" in view.meta and is_tensor(view):  # running it again would invent new sizes
            old = value(view)
            view.meta["val"] = value(operand(view)).as_strided(old.shape, old.stride(), old.storage_offset())
        else:
            view.meta["val"] = _evaluate(view)
        _rebase_views(view.users)


def erase_unused(candidates: Iterable[Node]) -> None:
    remaining = dict.fromkeys(candidates)
    pending = list(remaining)
    while pending:
        node = pending.pop()
        if node in remaining and not node.users:
            pending += node.all_input_nodes
            del remaining[node]
            node.graph.erase_node(node)


def crossed_boundary(site: Collection[Node]) -> str | None:
    """Why these nodes cannot become one, if something between them forbids it."""
    on_device = [node for node in site if getattr(value(node), "ndim", 1)]
    if len({node.meta.get("custom", {}).get("stream") for node in on_device}) > 1:
        return "its steps run on different streams"
    if len({node.meta.get(_MUTATIONS) for node in on_device} - {None}) > 1:
        return "an in-place operation runs between its steps"
    return None


def count_mutations(graph: torch.fx.Graph) -> None:
    """Notes on each node how many in-place operations come before it."""
    count = 0
    for node in graph.nodes:
        count += compat.mutates(node.target)
        node.meta[_MUTATIONS] = count
