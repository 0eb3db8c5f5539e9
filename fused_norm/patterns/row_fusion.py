"""The guards and the rewrite that all rules for the row kernel share."""

import math
import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.row_config import DTYPES, choose_config, exceeded_limit
from fused_norm.ops.row_launcher import build_problem
from fused_norm.ops.row_norm import RowNormCall, row_norm
from fused_norm.ops.shapes import equal, hint, row_order, row_stride, symbols
from fused_norm.patterns import editing, nodes
from fused_norm.patterns.nodes import aten, is_cast, is_tensor, is_widening, operand, readers, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.rule import Context
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class RowFusion:
    norm: Norm
    x: Node
    residual: Node | None = None
    x_scale: Scalar = Scalar(1.0)  # noqa: RUF009 (frozen)
    sums: tuple[Node, ...] = ()  # the add, and any repeats of it
    reshape: Node | None = None  # of the leading dimensions, between the add and the norm

    def check(self, context: Context) -> str | None:
        return (
            self._check_operands()
            or self._check_cycle()
            or self._check_layout()
            or self._check_symbols(context)
            or exceeded_limit(self._call.spec(), context.target.chip)
            or editing.crossed_boundary(self._site)
            or self._check_profit(context)
            or self._check_build(context)
        )

    def rewrite(self) -> None:
        for size in value(self.x).shape[-self.norm.dims :]:
            guard_int(size)
        graph, last = self.x.graph, self.norm.outputs[0]
        with value(self.x).fake_mode:
            outputs = self._call.empty_outputs()
        with graph.inserting_before(last):
            fused = graph.call_function(row_norm, self._operands, self._options)
            editing.annotate(fused, list(outputs.values()), like=last)
            for index, (name, output) in enumerate(outputs.items()):
                result = editing.annotate(graph.call_function(operator.getitem, (fused, index)), output, like=last)
                if self.reshape and name != "h":
                    leading = operand(self.reshape, 1)[: -self.norm.dims]
                    trailing = [int(size) for size in output.shape[-self.norm.dims :]]
                    result = editing.call(aten.reshape.default, result, [*leading, *trailing])
                editing.substitute(self._replaced[name], result)
        editing.erase_unused([*self._site, *self._replaced["h"]])

    @property
    def _operands(self) -> tuple[Node | None, ...]:
        return self.x, self.residual, self.norm.weight, self.norm.bias

    @cached_property
    def _site(self) -> dict[Node, None]:
        """The nodes between the operands and the outputs."""
        inputs = [node for node in (*self._operands, self.norm.eps.factor, self.x_scale.factor) if node]

        def is_input(node: Node) -> bool:
            return node in inputs or (not is_cast(node) and any(nodes.same_value(node, each) for each in inputs))

        return nodes.ancestors([*self.norm.outputs, *self.sums], lambda node: not _holds_data(node) or is_input(node))

    @cached_property
    def _replaced(self) -> dict[str, list[Node]]:
        """For each of the op's outputs, the nodes whose readers will read it instead."""

        def read_elsewhere(node: Node) -> bool:
            return any(reader not in self._site for reader in readers(node))

        return {
            "y": list(self.norm.outputs),
            "h": [node for add in self.sums for node in self._needed_sums(add)],
            "rstd": list(filter(read_elsewhere, self.norm.rstds)),
            "mean": list(filter(read_elsewhere, self.norm.means)),
        }

    def _needed_sums(self, node: Node) -> list[Node]:
        """The forms of the sum that outlive the site. One that is only kept after narrowing is stored narrow."""

        def is_read_as_is(node: Node) -> bool:
            return any(is_read_as_is(reader) if is_widening(reader) else is_outside(reader) for reader in readers(node))

        def is_outside(reader: Node) -> bool:
            if reader is self.reshape:
                return any(is_outside(each) for each in readers(reader))
            return reader not in self._site and not is_cast(reader)

        casts = [reader for reader in readers(node) if is_cast(reader)]
        narrowed = [each for cast in casts for each in self._needed_sums(cast) if not is_widening(each)]
        return [node, *narrowed] if is_read_as_is(node) else narrowed

    @cached_property
    def _options(self) -> dict[str, Any]:
        norm, replaced = self.norm, self._replaced
        sum_dtypes = {value(node).dtype for node in replaced["h"]}
        options = {
            "y_dtype": value(norm.outputs[0]).dtype,
            "eps": norm.eps.number,
            "h_dtype": torch.float32 if len(sum_dtypes) > 1 else next(iter(sum_dtypes), None),
            "dims": norm.dims,
            "centered": norm.centered,
            "eps_is_floor": norm.eps_is_floor,
            "x_scale": self.x_scale.number,
            "weight_offset": norm.weight_offset,
            "save_rstd": bool(replaced["rstd"]),
            "save_mean": bool(replaced["mean"]),
            "eps_factor": norm.eps.factor,
            "x_scale_factor": self.x_scale.factor,
        }
        defaults = RowNormCall._field_defaults
        return {name: option for name, option in options.items() if name not in defaults or option != defaults[name]}

    @cached_property
    def _call(self) -> RowNormCall:
        return RowNormCall.traced(self._operands, self._options)

    def _check_operands(self) -> str | None:
        for node in (self.x, self.residual, *self.sums):
            if node and value(node).dtype not in DTYPES:
                dtype = str(value(node).dtype).removeprefix("torch.")
                return f"its input is {dtype}, and the kernels take float16, bfloat16 and float32"
        if any(hint(size) == 0 for size in value(self.x).shape):
            return "its input is empty"
        return None

    def _check_cycle(self) -> str | None:
        late_inputs = [node for node in (self.norm.weight, self.norm.bias, self.norm.eps.factor) if node]
        replaced = [node for each in self._replaced.values() for node in each]
        if nodes.ancestors(late_inputs, stop=lambda node: False).keys().isdisjoint(replaced):
            return None
        return "its weight, bias or eps is computed from the sum or the statistics"

    def _check_layout(self) -> str | None:
        call = self._call
        if any(stride is None for stride in call.row_strides()):
            return "the rows of its input are not contiguous and evenly spaced in memory"
        if not all(vector is None or row_stride(vector, []) is not None for vector in (call.weight, call.bias)):
            return "its weight or bias is not contiguous"
        order = row_order(call.x, call.dims)
        if self.reshape and order != sorted(order):
            return "the sum is permuted and then reshaped"
        for node in (*self._replaced["y"], *self._replaced["h"]):
            output = value(node)
            own_order = list(range(output.ndim - call.dims)) if self.reshape else order
            stride = row_stride(output, own_order)
            if stride is None or not equal(stride, _width(output, call.dims)):
                return "its output is laid out differently from its input"
        return None

    def _check_symbols(self, context: Context) -> str | None:
        call = self._call
        width_symbols = symbols(_width(call.x, call.dims))
        if width_symbols & context.dynamic_symbols:
            return "a kernel has one width, and this one is marked dynamic or Dynamo is close to its recompile_limit"
        if context.cuda_graphs and (call.eps_factor is not None or call.x_scale_factor is not None):
            return (
                "its eps or scale is a dynamic float, which a CUDA graph would freeze: "
                "set torch._dynamo.config.specialize_float = True"
            )
        return None

    def _check_profit(self, context: Context) -> str | None:
        if context.traffic is None:
            return None
        rows = [node for node in (self.x, self.residual) if node]
        vectors = [node for node in (self.norm.weight, self.norm.bias) if node]
        stored = {node for replaced in self._replaced.values() for node in replaced}
        site = self._site | dict.fromkeys(self._replaced["h"])
        reason = context.traffic.lost_fusion(site, rows, vectors, self.norm.outputs)
        if reason is None and any(self._is_recomputed(node, stored) for node in self._site):
            reason = "the graph also needs one of the norm's intermediate values"
        if reason is None and self._is_too_few_wide_rows(context):
            reason = "Inductor spreads a few very wide rows over more of the GPU"
        in_training = " (training graph)" if "partitioner_tag" in self.norm.root.meta else ""
        return reason and f"not faster: {reason}{in_training}"

    def _is_too_few_wide_rows(self, context: Context) -> bool:
        return choose_config(self._call.spec(), context.target.chip).row_in_shared and (hint(self._call.rows) or 0) < 64

    def _is_recomputed(self, node: Node, stored: set[Node]) -> bool:
        """Whether Inductor would have to repeat part of the site for a reader outside it."""
        if node in stored or all(reader in self._site or reader in stored for reader in readers(node)):
            return False
        source = nodes.strip(node, lambda each: each not in stored and (is_cast(each) or each is self.reshape))
        if source in stored or source not in self._site:
            return False
        return (
            not nodes.ancestors([source], lambda each: each not in self._site)
            .keys()
            .isdisjoint(reader for row in (self.x, self.residual) if row for reader in row.users)
        )

    def _check_build(self, context: Context) -> str | None:
        if context.target.emulated or not context.builds_kernels:
            return None
        return build_problem(self._call.spec(), context.target.chip)


def _holds_data(node: Node) -> bool:
    return node.op == "call_function" and (is_tensor(node) or isinstance(value(node), tuple | list))


def _width(tensor: torch.Tensor, dims: int) -> Any:
    return math.prod(tensor.shape[-dims:])
