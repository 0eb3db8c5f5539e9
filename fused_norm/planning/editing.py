"""Edits to a graph that keep its order, its metadata and its aliasing right."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.shapes import equal, row_order, same_shape, symbols
from fused_norm.patterns.nodes import (
    ASIDE,
    CAST,
    RESHAPE,
    ancestors,
    aten,
    first_tensor,
    is_aside,
    is_op,
    is_returned_through_views,
    is_tensor,
    is_view,
    operand,
    value,
)
from fused_norm.planning import checkpoints
from fused_norm.reasons import Cause

AS_TRACED = "fused_norm_as_traced"  # an op's call, with the strides that its guards saw
_MUTATIONS = "fused_norm_mutations"
_PLACEMENTS = {
    "stream": Cause.BOUNDARY("its steps run on different streams"),
    "mempool": Cause.BOUNDARY("its steps use different memory pools"),
}
_ORIGIN = "stack_trace", "nn_module_stack", "source_fn_stack", "from_node", "seq_nr"
_INHERITED = *_ORIGIN, "custom", "partitioner_tag", "memory_budget"


def _introduce(node: Node, result: Any, like: Node, tags: dict[str, Any]) -> Node:
    node.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta} | tags, val=result)
    if node.all_input_nodes:
        delay([node], until=max(node.all_input_nodes))
    return node


def delay(nodes: Iterable[Node], until: Node) -> None:
    """Keeps the graph in order: moves those that stand before `until`, and their dependents, to just after it."""
    early: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) < until and node not in early:
            early.add(node)
            pending += node.users
    for node in sorted(early, reverse=True):
        until.append(node)


def _fake_mode_of(node: Node) -> Any:
    return first_tensor(node).fake_mode


def _add(op: Any, args: Any, kwargs: Any, like: Node) -> Node:
    node = like.graph.call_function(op, tuple(args), kwargs)
    with _fake_mode_of(like):
        return _introduce(node, _evaluate(node), like, checkpoints.tags_of(like))


def call(op: Any, source: Node, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
    """Adds `op(source, *args, **kwargs)` at the graph's insertion point, on the stream of `like` or else `source`."""
    return _add(op, (source, *args), kwargs, like=like or source)


def call_like(original: Node, args: Any) -> Node:
    """Adds a copy of `original` with other arguments at the graph's insertion point."""
    return _add(original.target, args, original.kwargs, like=original)


def joined(parts: list[Node], dim: int) -> Node:
    return _add(aten.cat.default, (parts, dim), {}, like=parts[0])


def filled(number: float, dtype: torch.dtype, like: Node) -> Node:
    """A tensor with no dimensions, on the device of `like`."""
    return _add(aten.full.default, ([], number), {"dtype": dtype, "device": value(like).device}, like)


def counted(size: Any, dtype: torch.dtype, like: Node) -> Node:
    """`arange` over one of the sizes of `like`."""
    options = {"start": 0, "step": 1, "dtype": dtype, "device": value(like).device, "requires_grad": False}
    return _add(torch.ops.prims.iota.default, (size_argument(size, like),), options, like)


def contiguous(source: Node, like: Node | None = None) -> Node:
    return call(aten.clone.default, source, like=like, memory_format=torch.contiguous_format)


def call_ours(
    op: Any, call_type: type[Any], args: Any, options: dict[str, Any], like: Node, steps: Iterable[Node] = ()
) -> dict[str, Node]:
    """Adds one of our ops at the graph's insertion point, and returns its outputs by name.

    It is recomputed if the forward's `steps`, which it replaces, all were.
    """
    graph, arguments, tags = like.graph, from_nodes(call_type, args, options), checkpoints.shared_tags(steps)
    with compat.tree_leaves(arguments[0])[0].fake_mode:
        outputs = arguments.empty_outputs()
    options = {name: list(option) if isinstance(option, tuple) else option for name, option in options.items()}
    node = _introduce(graph.call_function(op, args, options), list(outputs.values()), like, tags)
    node.meta[AS_TRACED] = arguments
    return {
        name: _introduce(graph.call_function(operator.getitem, (node, index)), output, like, tags)
        for index, (name, output) in enumerate(outputs.items())
    }


def arranged(source: Any, axes: Sequence[int | None]) -> Any:
    """A view of a node or a tensor with these of its dimensions; `None` is a new one. Those left out have size one."""
    is_node, kept = isinstance(source, Node), [axis for axis in axes if axis is not None]
    steps: list[tuple[Any, Any]] = []
    if dropped := [axis for axis in range((value(source) if is_node else source).ndim) if axis not in kept]:
        steps.append((aten.squeeze.dims, dropped))
    if kept != sorted(kept):
        steps.append((aten.permute.default, [sorted(kept).index(axis) for axis in kept]))
    steps += [(aten.unsqueeze.default, position) for position, axis in enumerate(axes) if axis is None]
    for op, argument in steps:
        source = call(op, source, argument) if is_node else op(source, argument)
    return source


def depends_on(nodes: Iterable[Node], others: Iterable[Node]) -> bool:
    if not (others := set(others)):
        return False
    first = min(others)
    return not ancestors(nodes, lambda node: node < first).keys().isdisjoint(others)


def _evaluate(node: Any) -> Any:
    args, kwargs = values_of((node.args, node.kwargs))
    return node.target(*args, **kwargs)


def evaluate_again(nodes: Iterable[Node]) -> None:
    """In order, after an operand's layout has changed."""
    for node in nodes:
        with _fake_mode_of(node):
            node.meta["val"] = _evaluate(node)


def values_of(arguments: Any) -> Any:
    return torch.fx.map_arg(arguments, value)


def reshaped(source: Node, sizes: Sequence[Any], like: Node) -> Node:
    """`like` has each of the sizes that is symbolic."""
    is_spelled_out = is_op(like, *RESHAPE) and same_shape(value(like).shape, sizes)
    return call(aten.reshape.default, source, operand(like, 1) if is_spelled_out else _size_arguments(sizes, like))


def substitute(old_nodes: Iterable[Node], dense: Node, reshapes: bool = False) -> None:
    """Points the readers of equal nodes at `dense`. Tensors that were returned apart still do not alias.

    With `reshapes`, its shape may differ from theirs, but its elements lie in memory in the same order.
    """
    is_returned = False
    for old in old_nodes:
        replacement = new = _laid_out_like(dense, old) if reshapes else dense
        if value(old).dtype != value(new).dtype:
            replacement = call(CAST, new, value(old).dtype)
        elif is_returned_through_views(old):
            replacement = call(aten.clone.default, new) if is_returned else new
            is_returned = True
        users = old.replace_all_uses_with(replacement, lambda user: user is not dense)
        delay(users, until=replacement)
        with value(new).fake_mode:
            _rebase_views(users)


def _laid_out_like(dense: Node, like: Node) -> Node:
    """A view of `dense`, whose elements lie in memory in the same order as `like`'s."""
    order = row_order(value(like), 0)
    if order == sorted(order) and same_shape(value(like).shape, value(dense).shape):
        return dense
    shaped = reshaped(dense, [value(like).shape[dim] for dim in order], like)
    inverse = [order.index(dim) for dim in range(len(order))]
    return shaped if order == sorted(order) else call(aten.permute.default, shaped, inverse)


def _size_arguments(sizes: Sequence[Any], like: Node) -> list[Any]:
    """One symbolic size is inferred. Any others are computed from the graph's inputs where they can be."""
    symbolic = [index for index, size in enumerate(sizes) if symbols(size)]
    arguments: list[Any] = [-1 if index in symbolic else int(size) for index, size in enumerate(sizes)]
    if len(symbolic) < 2:
        return arguments
    for index in sorted(symbolic, key=lambda index: _given_size(sizes[index], like) is not None)[1:]:
        arguments[index] = size_argument(sizes[index], like)
    return arguments


def size_argument(size: Any, like: Node) -> Any:
    """A number, or a node for one of the sizes of `like`."""
    return (_given_size(size, like) or _size_of_source(like, size)) if symbols(size) else int(size)


def _given_size(size: Any, like: Node) -> Node | None:
    inputs = (node for node in like.graph.find_nodes(op="placeholder") if isinstance(value(node), torch.SymInt))
    return next((node for node in inputs if equal(value(node), size)), None)


def _size_of_source(like: Node, size: Any) -> Node:
    """From the earliest tensor that has this size, so that as few old nodes as possible stay in the graph."""
    tensors = filter(is_tensor, sorted(ancestors([like])))
    source, dim = next((node, dim) for node in tensors for dim, own in enumerate(value(node).shape) if equal(own, size))
    return call(aten.sym_size.int, source, dim)


def take_view_of(view: Node, source: Node) -> None:
    view.update_arg(0, source)
    with value(source).fake_mode:
        _rebase_views([view])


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
    """With them go the sizes read from them, and views of them, that nothing uses.

    Those that only the backward still uses are set aside.
    """
    remaining = dict.fromkeys(candidates)
    followers = list(remaining)
    while followers:
        users = [user for user in followers.pop().users if user not in remaining]
        users = [user for user in users if isinstance(value(user), torch.SymInt) or (is_view(user) and not user.users)]
        remaining |= dict.fromkeys(users)
        followers += users
    pending = list(remaining)
    while pending:
        node = pending.pop()
        if node in remaining and not node.users:
            pending += node.all_input_nodes
            del remaining[node]
            node.graph.erase_node(node)
    for node in sorted(remaining, reverse=True):
        if all(map(is_aside, node.users)):
            node.meta[ASIDE] = True


def crossed_boundary(site: Collection[Node]) -> str | None:
    """Why these nodes cannot become one, if something between them forbids it."""
    on_device = [node for node in site if getattr(value(node), "ndim", 1)]
    for annotation, reason in _PLACEMENTS.items():
        if len({node.meta.get("custom", {}).get(annotation) for node in on_device}) > 1:
            return reason
    if len({node.meta.get(_MUTATIONS) for node in on_device} - {None}) > 1:
        return Cause.BOUNDARY("an in-place operation runs between its steps")
    return None


def count_mutations(graph: torch.fx.Graph) -> None:
    """Notes on each node how many in-place operations come before it."""
    count = 0
    for node in graph.nodes:
        count += compat.mutates(node.target)
        node.meta[_MUTATIONS] = count
