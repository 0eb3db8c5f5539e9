"""Under `max-autotune`, the costs are measured: each of our tilings, and stock Inductor's code for the same nodes."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Graph, GraphModule, Node

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm_config import GemmConfig, GemmSpec
from fused_norm.ops.building import build_problem
from fused_norm.ops.gemm_launcher import gemm_kernel, gemm_launcher
from fused_norm.ops.gemm_samples import sample_operands
from fused_norm.ops.shapes import hint
from fused_norm.patterns.costs import Costs, Stage
from fused_norm.patterns.nodes import readers, value

_measured: dict[Hashable, float] = {}  # layers repeat their shapes


@dataclass(frozen=True)
class MeasuredCosts(Costs):
    are_measured: ClassVar[bool] = True

    chip: Chip
    device: torch.device

    def stock(self, stage: Stage, rows: int) -> float:
        spec = stage.spec
        form = spec.dtype, spec.depth, spec.depth_is_contiguous, spec.bias, spec.addend, spec.activation, spec.residual
        key = self, form, spec.gradient_of, spec.products, stage.library_widths, stage.stock_pass, rows
        if key not in _measured:
            with compat.outside_of_compilation():
                section, inputs = extract(stage.replaced)
                compiled = compat.compile_with_stock(section, inputs)
                _measured[key] = compat.microseconds(lambda: compiled(*inputs), self.device)
        return _measured[key]

    def kernel(self, spec: GemmSpec, config: GemmConfig, rows: int) -> float:
        key = self, spec, config, rows
        if build_problem(gemm_kernel(spec, config, self.chip)):
            return super().kernel(spec, config, rows)  # the rule's own check reports it
        if key not in _measured:
            with compat.outside_of_compilation():
                launch, operands = (
                    gemm_launcher(spec, config, self.chip),
                    sample_operands(spec, config, rows, self.device),
                )
                _measured[key] = compat.microseconds(lambda: launch(operands), self.device)
        return _measured[key]


def extract(nodes: Collection[Node]) -> tuple[GraphModule, list[torch.Tensor]]:
    """The nodes as a graph of their own, at the sizes of the call being compiled, and random inputs for it."""
    graph, inputs = Graph(), []
    copies: dict[Node, Any] = {}
    for source in dict.fromkeys(each for node in sorted(nodes) for each in node.all_input_nodes if each not in nodes):
        if isinstance(value(source), torch.Tensor):
            copies[source] = graph.placeholder(source.name)
            inputs.append(_random_like(value(source)))
        else:
            copies[source] = getattr(getattr(value(source), "node", None), "hint", value(source))

    def copy(node: Node) -> Any:
        if node not in copies:  # earlier rewrites may have left the graph out of order
            copies[node] = graph.create_node(node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), copy))
        return copies[node]

    graph.output([copy(node) for node in sorted(nodes) if any(reader not in nodes for reader in readers(node))])
    return GraphModule(torch.nn.Module(), graph), inputs


def _random_like(fake: torch.Tensor) -> torch.Tensor:
    sizes, strides = ([hint(each) for each in sizes] for sizes in (fake.shape, fake.stride()))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    values = torch.randn(extent, dtype=fake.dtype, device=fake.device, generator=torch.Generator(fake.device))
    return values.as_strided(sizes, strides)
