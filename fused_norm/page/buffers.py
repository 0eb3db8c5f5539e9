"""The tensors in memory behind a graph's nodes, with the sizes of the call being compiled."""

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops.shapes import example_count, hint
from fused_norm.page.figures import Buffer
from fused_norm.patterns.nodes import is_tensor, is_view, op_name, operand, strip, value
from fused_norm.program.recipe import name_of

_WEIGHT_ARGUMENTS = "mat2", "weight", "weights"
_LOOKUPS = "embedding", "gather", "index"


def is_alias(node: Node) -> bool:
    return node.target is operator.getitem or is_view(node)


def producer(node: Node) -> Node:
    return strip(node, is_alias)


def buffer_of(node: Node) -> Buffer:
    """The whole of the tensor that `node` is a view of."""
    base = strip(node, is_view)
    name = f"{operand(base).name}[{operand(base, 1)}]" if base.target is operator.getitem else base.name
    return _buffer(name, value(base))


def results(node: Node) -> list[Buffer]:
    if is_tensor(node):
        return [buffer_of(node)]
    members = enumerate(value(node))
    return [_buffer(f"{node.name}[{index}]", each) for index, each in members if isinstance(each, torch.Tensor)]


def read_by(nodes: Iterable[Node]) -> tuple[Buffer, ...]:
    """What they read that none of them computes. No element counts twice."""
    inside = dict.fromkeys(nodes)
    buffers: dict[str, Buffer] = {}
    for reader in inside:
        for view in (each for each in reader.all_input_nodes if _is_in_memory(each) and producer(each) not in inside):
            whole, part = buffer_of(view), _distinct_bytes(value(view))
            if op_name(reader) in _LOOKUPS:
                part = min(part, _distinct_bytes(value(reader)))
            earlier = buffers[whole.name].moved if whole.name in buffers else 0
            is_input = producer(view).op in ("placeholder", "get_attr")
            is_weight = is_input and (len(whole.shape) < 2 or view in _weights(reader))
            buffers[whole.name] = replace(whole, moved=min(earlier + part, whole.moved), is_weight=is_weight)
    return tuple(buffers.values())


def _is_in_memory(node: Node) -> bool:
    """Dynamo passes a dynamic Python float as a tensor, and a kernel gets it as a number."""
    return is_tensor(node) and (value(node).ndim, value(node).dtype) != (0, torch.float64)


def _buffer(name: str, tensor: torch.Tensor) -> Buffer:
    shape = tuple("?" if hint(size) is None else str(hint(size)) for size in tensor.shape)
    return Buffer(name, name_of(tensor.dtype), shape, _distinct_bytes(tensor))


def _distinct_bytes(tensor: torch.Tensor) -> int:
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    repeats = (hint(size) or 1 for size, stride in zip(tensor.shape, strides, strict=False) if hint(stride) == 0)
    return example_count(tensor) // math.prod(repeats) * tensor.itemsize


def _weights(reader: Node) -> Iterator[Node]:
    if isinstance(reader.target, compat.OpOverload):
        for name, argument in zip(compat.argument_names(reader.target), reader.args, strict=False):
            if name in _WEIGHT_ARGUMENTS:
                yield from compat.tree_leaves(argument)
