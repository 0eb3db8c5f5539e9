"""Times stock Inductor's code for the nodes that a rewrite would replace."""

import itertools
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fused_norm import compat
from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.gemm.stand_in import quantized_mm
from fused_norm.ops.shapes import hint
from fused_norm.patterns.nodes import read_outside, value
from fused_norm.planning.gemm.stand_ins import copy_original

_seeds = itertools.count()  # the global generator is the user's


def microseconds(nodes: Collection[Node], device: torch.device) -> float:
    section, inputs = extract(nodes)
    compiled = compat.compile_with_stock(section, inputs)
    return compat.microseconds(lambda: compiled(*inputs), device)


def extract(nodes: Collection[Node]) -> tuple[GraphModule, list[torch.Tensor]]:
    """The nodes as a graph of their own, at the sizes of the call being compiled, and random inputs for it."""
    graph, inputs = Graph(), []
    copies: dict[Node, Any] = {}
    for source in dict.fromkeys(each for node in sorted(nodes) for each in node.all_input_nodes if each not in nodes):
        if isinstance(value(source), torch.Tensor):
            copies[source] = graph.placeholder(source.name)
            inputs.append(random_like(value(source)))
        else:
            copies[source] = getattr(getattr(value(source), "node", None), "hint", value(source))
    for node in sorted(set(nodes)):
        if node.target is quantized_mm:
            copies[node] = copy_original(node, graph, copies.get)
        else:
            arguments = torch.fx.map_arg((node.args, node.kwargs), copies.get)
            copies[node] = graph.create_node(node.op, node.target, *arguments)
    graph.output([copies[node] for node in read_outside(sorted(nodes), nodes)])
    return GraphModule(torch.nn.Module(), graph), inputs


def random_like(fake: torch.Tensor) -> torch.Tensor:
    """A single number is positive, since it may be an eps or a scale. Integers are zero, since they are indices."""
    sizes, strides = ([hint(each) for each in sizes] for sizes in (fake.shape, fake.stride()))
    offset = hint(fake.storage_offset()) % FULL_ALIGNMENT
    extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    values = torch.randn(extent, device=fake.device, generator=torch.Generator(fake.device).manual_seed(next(_seeds)))
    values *= fake.is_floating_point()
    return (values.abs() + 0.1 if extent == offset + 1 else values).to(fake.dtype).as_strided(sizes, strides, offset)
