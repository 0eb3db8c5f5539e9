"""Small questions about the nodes of a functional ATen graph."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, Node

from fused_norm.compat import OpOverload, mutates, tree_leaves
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import equal, same_shape
from fused_norm.program.recipe import name_of

aten = torch.ops.aten

CAST = torch.ops.prims.convert_element_type.default
ADD = aten.add.Tensor, aten.add.Scalar
SUB = aten.sub.Tensor, aten.sub.Scalar
MUL = aten.mul.Tensor, aten.mul.Scalar
DIV = aten.div.Tensor, aten.div.Scalar, aten.true_divide.Tensor
RESHAPE = aten.reshape.default, aten.view.default
SPLITS = aten.split.Tensor, aten.split_with_sizes.default
# These keep every element at its row-major position.
RESHAPE_LIKE = *RESHAPE, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default
# In the metadata of a joint graph's nodes that only the backward needs, while the forward is being fused.
ASIDE = "fused_norm_aside"
_UNTAGGED_POINTWISE = "__lshift__", "__rshift__", "__and__", "__or__"


def value(node: Node) -> Any:
    return node.meta.get("val")


def first_tensor(node: Node) -> Any:
    """Of its results."""
    return next(each for each in tree_leaves(value(node)) if isinstance(each, torch.Tensor))


def is_tensor(arg: Any) -> TypeGuard[Node]:
    return isinstance(arg, Node) and isinstance(value(arg), torch.Tensor)


def is_op(arg: Any, *targets: Any) -> TypeGuard[Node]:
    return isinstance(arg, Node) and arg.op == "call_function" and arg.target in targets


def operand(node: Node, index: int = 0) -> Any:
    return node.args[index]


def argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def op_name(node: Node) -> str:
    if node.target is operator.getitem:
        return op_name(operand(node))
    if node.target is CAST:
        return "a cast"
    return getattr(getattr(node.target, "overloadpacket", node.target), "__name__", None) or str(node.target)


def dtype_name(node: Node) -> str:
    return name_of(value(node).dtype)


def is_cast(arg: Any) -> TypeGuard[Node]:
    """A cast between types that Inductor and our kernels both hold as fp32, so that neither performs it."""
    return is_op(arg, CAST) and value(arg).dtype in DTYPES and value(operand(arg)).dtype in DTYPES


def is_widening(arg: Any) -> TypeGuard[Node]:
    return is_cast(arg) and value(arg).dtype == torch.float32


def is_contiguous_copy(arg: Any) -> TypeGuard[Node]:
    return is_op(arg, aten.clone.default) and arg.kwargs.get("memory_format") == torch.contiguous_format


def is_float_cast(arg: Any) -> TypeGuard[Node]:
    floats = (*DTYPES, torch.float64)
    return is_op(arg, CAST) and value(arg).dtype in floats and value(operand(arg)).dtype in floats


def has_bytes(graph: Graph) -> bool:
    """Whether it casts anything to a byte, as every quantizer does."""
    return any(value(cast).itemsize == 1 for cast in graph.find_nodes(op="call_function", target=CAST))


def holds_data(node: Node) -> bool:
    return node.op == "call_function" and (is_tensor(node) or isinstance(value(node), tuple | list))


def reads_data(node: Node) -> bool:
    """Not only sizes. A user's Triton kernel returns a dict, and a custom op may return a number or nothing."""
    return holds_data(node) or (node.op == "call_function" and getattr(node.target, "namespace", "aten") != "aten")


def is_small(node: Node) -> bool:
    """At most one value a row, or one row."""
    return not is_tensor(node) or value(node).ndim < 2 or equal(value(node).shape[-1], 1)


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "fused_norm"


def is_aside(node: Node) -> bool:
    return ASIDE in node.meta


def is_pointwise(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and _is_pointwise_op(node.target)


@functools.cache
def _is_pointwise_op(op: OpOverload) -> bool:
    is_listed = op is CAST or torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED_POINTWISE
    return is_listed and not mutates(op)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(operand(node))
    return isinstance(node.target, OpOverload) and node.target.is_view


def keeps_rows(arg: Any, dims: int = 1) -> TypeGuard[Node]:
    """A reshape that leaves the last `dims` dimensions as they are."""
    return is_op(arg, *RESHAPE) and same_shape(value(arg).shape[-dims:], value(operand(arg)).shape[-dims:])


def pads_rows(arg: Any) -> TypeGuard[Node]:
    """Rows appended to a matrix. Inductor adds some before a product where it timed that as faster."""
    if not is_op(arg, aten.constant_pad_nd.default) or value(arg).ndim != 2:
        return False
    *others, appended = operand(arg, 1)
    return others == [0, 0, 0] and isinstance(appended, int) and appended > 0


def strip(arg: Any, transparent: Callable[[Any], bool] = is_cast) -> Any:
    while transparent(arg):
        arg = operand(arg)
    return arg


def same_value(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether two arguments are equal up to casts. Inference graphs keep repeated subexpressions."""
    a, b = strip(a), strip(b)
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return not isinstance(a, Node) and not isinstance(b, Node) and a == b
    if a is b:
        return True
    views = *RESHAPE_LIKE, aten.slice.Tensor, aten.select.int, aten.view_as_real.default, *SPLITS, operator.getitem
    repeatable = *ADD, *SUB, *MUL, *DIV, *views, CAST, aten.mean.dim, aten.view_as_complex.default
    if not (depth and is_op(a, *repeatable) and is_op(b, a.target) and a.kwargs == b.kwargs):
        return False
    orders = [b.args, b.args[::-1]] if a.target in (*ADD, *MUL) and not a.kwargs else [b.args]
    return len(a.args) == len(b.args) and any(
        all(same_value(ours, theirs, depth - 1) for ours, theirs in zip(a.args, order, strict=True)) for order in orders
    )


def same_or_copied(arg: Any, source: Node) -> bool:
    """Whether `arg` has the value of `source`, perhaps by way of a contiguous copy."""
    return same_value(arg, source) or (is_contiguous_copy(copy := strip(arg)) and same_value(operand(copy), source))


def readers(node: Node) -> list[Node]:
    """The users that need the node's elements, not only its sizes."""
    return [user for user in node.users if user.op == "output" or (reads_data(user) and not is_aside(user))]


def is_read_aside(node: Node) -> bool:
    return any(reads_data(user) and is_aside(user) for user in node.users)


def inner_readers(node: Node) -> list[Node]:
    """Without the graph's output, which is also how a tensor is saved for the backward."""
    return [reader for reader in readers(node) if reader.op != "output"]


def read_outside(nodes: Iterable[Node], site: Collection[Node]) -> list[Node]:
    return [node for node in nodes if any(reader not in site for reader in readers(node))]


def is_state(node: Node) -> bool:
    """An input, or a buffer of an exported model that no other node stands for."""
    namesakes = (each for each in node.graph.find_nodes(op="get_attr") if each.target == node.target)
    return node.op == "placeholder" or (node.op == "get_attr" and list(namesakes) == [node])


def is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def is_returned_through_views(node: Node) -> bool:
    return any(reader.op == "output" for reader in readers_through_views(node))


def sole_reader(node: Node) -> Node | None:
    found = readers(node)
    return found[0] if len(found) == 1 else None


def path(start: Node, end: Node) -> tuple[Node, ...]:
    """Along first operands, without `start`."""
    return () if end is start else (*path(start, operand(end)), end)


def readers_through_views(node: Node) -> Iterator[Node]:
    for reader in readers(node):
        if is_view(reader):
            yield from readers_through_views(reader)
        else:
            yield reader


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> dict[Node, None]:
    """The nodes and all that they depend on, as an ordered set, short of those where `stop` holds."""
    found: dict[Node, None] = {}
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not stop(node):
            found[node] = None
            pending += node.all_input_nodes
    return found


def between(inputs: Collection[Node], outputs: Iterable[Node]) -> dict[Node, None]:
    """The outputs and the tensors that lead to them from `inputs`, or from repeats of those."""

    def is_input(node: Node) -> bool:
        return node in inputs or (not is_cast(node) and any(same_value(node, each) for each in inputs))

    return ancestors(outputs, lambda node: not holds_data(node) or is_input(node))


def joins_two_tensors(node: Node) -> bool:
    """A sum that is cheaper to save than its terms are, unlike `x + x**3`."""
    if not is_op(node, *ADD) or not all(map(is_tensor, node.args)):
        return False
    earlier, later = min(node.all_input_nodes), max(node.all_input_nodes)
    steps = ancestors([later], lambda each: each <= earlier or not is_pointwise(each))
    return not any(earlier in step.all_input_nodes for step in steps)
