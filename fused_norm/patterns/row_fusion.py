"""The guards and the rewrite that all rules for the row kernel share."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.row_config import DTYPES, RowSpec, choose_config, exceeded_limit
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.row_norm import BEFORE_THE_NORM, RowNormCall, row_norm
from fused_norm.ops.shapes import equal, hint, row_order, row_stride, symbols
from fused_norm.patterns import checkpoints, editing
from fused_norm.patterns.nodes import (
    ancestors,
    between,
    dtype_name,
    is_cast,
    is_widening,
    operand,
    read_outside,
    readers,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.row_profit import check_profit
from fused_norm.patterns.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context, Rule
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class RowFusion(Rule):
    op: ClassVar[Any] = row_norm

    context: Context
    norm: Norm
    x: Node
    residual: Node | None = None
    x_scale: Scalar = Scalar(1.0)  # noqa: RUF009 (frozen)
    sums: tuple[Node, ...] = ()  # the add, and any repeats of it
    reshape: Node | None = None  # of the leading dimensions, between the add and the norm

    def check(self) -> str | None:
        if reason := self.check_guards() or check_profit(self):
            return reason
        if isinstance(self._config, str):
            return self._config
        calls = [self.call._replace(config=self._config)]
        if self._recomputes_from_sum(self.site):
            operands, options = self._from_sum(self.sums[0], self._launch_numbers)
            calls.append(from_nodes(RowNormCall, operands, options))
        return self.context.build_problem(kernel for call in calls for kernel in call.kernels(self.context.target.chip))

    def check_guards(self) -> str | None:
        return (
            self._check_operands()
            or self._check_cycle()
            or self._check_layout()
            or self._check_symbols()
            or exceeded_limit(self.spec, self.context.target.chip)
            or editing.crossed_boundary([*self.site, *self.replaced["h"]])
            or checkpoints.crossed(self._after_sum if self.options.get("rounds_sum") else self.site)
        )

    def rewrite(self) -> set[str]:
        self.specialize()
        last, options = self.norm.outputs[0], self.options | without_defaults(RowNormCall, {"config": self._config})
        with last.graph.inserting_before(last):
            outputs = editing.call_ours(self.op, RowNormCall, self._operands, options, last, self.site)
            for name, result in self.recomputable(outputs, self.site, self._launch_numbers).items():
                self.substitute(name, result)
        editing.erase_unused([*self.site, *self.replaced["h"]])
        return self.absorbed

    def recomputable(
        self, outputs: dict[str, Node], steps: Collection[Node], config: tuple[int, ...] = ()
    ) -> dict[str, Node]:
        """The outputs of the op that replaced `steps`, or those of a second op that normalises its stored sum again.

        A checkpoint that starts at the sum recomputes only the second. The forward graph drops it after partitioning.
        """
        if not self._recomputes_from_sum(steps):
            return outputs
        operands, options = self._from_sum(outputs["h"], config)
        again = editing.call_ours(self.op, RowNormCall, operands, options, self.norm.outputs[0], self._after_sum)
        operand(next(iter(again.values()))).meta[checkpoints.REPEATS] = [list(outputs).index(name) for name in again]
        return outputs | again

    def substitute(self, name: str, result: Node) -> None:
        if self.reshape and name in ("y", "rstd", "mean"):
            result = editing.unflatten_rows(result, operand(self.reshape, 1)[: -self.norm.dims], self.norm.dims)
        editing.substitute(self.replaced[name], result)

    @property
    def absorbed(self) -> set[str]:
        return {"add"} if self.residual else set()

    @property
    def results(self) -> tuple[Node, ...]:
        return self.norm.results

    @property
    def cheap_to_follow(self) -> list[Node]:
        return []

    @property
    def worth_storing(self) -> list[Node]:
        return []

    def specialize(self) -> None:
        for size in value(self.x).shape[-self.norm.dims :]:
            guard_int(size)

    @property
    def late_inputs(self) -> list[Node]:
        """The operands that the original graph needs only after the sum."""
        return [node for node in (*self.vectors, self.norm.eps.factor) if node]

    @property
    def vectors(self) -> list[Node]:
        return [node for node in (self.norm.weight, self.norm.bias) if node]

    @property
    def _operands(self) -> tuple[Node | None, ...]:
        return self.x, self.residual, self.norm.weight, self.norm.bias

    @cached_property
    def site(self) -> dict[Node, None]:
        return self.absorbed_nodes()

    @cached_property
    def replaced(self) -> dict[str, list[Node]]:
        return self.stored_nodes()

    @cached_property
    def options(self) -> dict[str, Any]:
        return without_defaults(RowNormCall, self.all_options())

    def absorbed_nodes(self) -> dict[Node, None]:
        """The nodes between the operands and the outputs."""
        inputs = [node for node in (*self._operands, self.x_scale.factor, *self.late_inputs) if node]
        return between(inputs, [*self.norm.results, *self.sums])

    def stored_nodes(self) -> dict[str, list[Node]]:
        """For each of the op's outputs, the nodes whose readers will read it instead."""
        return {
            "y": list(self.norm.outputs),
            "h": [node for add in self.sums for node in self.needed_sums(add)],
            "rstd": read_outside(self.norm.rstds, self.site),
            "mean": read_outside(self.norm.means, self.site),
        }

    def needed_sums(self, node: Node) -> list[Node]:
        """The forms of the sum that outlive the site. One that is only kept after narrowing is stored narrow."""

        def is_read_as_is(node: Node) -> bool:
            return any(is_read_as_is(reader) if is_widening(reader) else is_outside(reader) for reader in readers(node))

        def is_outside(reader: Node) -> bool:
            if reader is self.reshape:
                return any(is_outside(each) for each in readers(reader))
            return reader not in self.site and not is_cast(reader)

        casts = [reader for reader in readers(node) if is_cast(reader)]
        narrowed = [each for cast in casts for each in self.needed_sums(cast) if not is_widening(each)]
        return [node, *narrowed] if is_read_as_is(node) else narrowed

    def all_options(self) -> dict[str, Any]:
        norm, replaced = self.norm, self.replaced
        sum_dtypes = {value(node).dtype for node in replaced["h"]}
        return {
            "y_dtype": value(norm.outputs[0]).dtype if replaced["y"] else None,
            "eps": norm.eps.number,
            "h_dtype": torch.float32 if len(sum_dtypes) > 1 else next(iter(sum_dtypes), None),
            "dims": norm.dims,
            "centered": norm.centered,
            "eps_is_floor": norm.eps_is_floor,
            "moment_scale": norm.moment_scale,
            "x_scale": self.x_scale.number,
            "weight_offset": norm.weight_offset,
            "save_rstd": bool(replaced["rstd"]),
            "save_mean": bool(replaced["mean"]),
            "eps_factor": norm.eps.factor,
            "x_scale_factor": self.x_scale.factor,
            "realigns": self.context.batch_invariant,  # a single row shows no stride
        }

    @cached_property
    def call(self) -> RowNormCall:
        return from_nodes(RowNormCall, self._operands, self.options)

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.context.launch_config(self.op, self.call, {*self.site, *self.replaced["h"]})

    @property
    def _launch_numbers(self) -> tuple[int, ...]:
        assert not isinstance(self._config, str)
        return self._config or choose_config(self.spec, self.context.target.chip).to_numbers()

    @cached_property
    def _after_sum(self) -> list[Node]:
        before = ancestors(self.sums, lambda node: node not in self.site)
        return [node for node in self.site if node not in before]

    def _recomputes_from_sum(self, steps: Collection[Node]) -> bool:
        return bool(checkpoints.crossed(steps)) and checkpoints.is_recomputed(self._after_sum)

    def _from_sum(self, h: Node, config: tuple[int, ...]) -> tuple[tuple[Node | None, ...], dict[str, Any]]:
        """The operands and options of the norm alone. With the same `config`, it sums in the same order."""
        options = {name: option for name, option in self.options.items() if name not in BEFORE_THE_NORM}
        return (h, None, *self._operands[2:]), without_defaults(RowNormCall, options | {"config": config})

    @cached_property
    def spec(self) -> RowSpec:
        return self.call.spec()

    def _check_operands(self) -> str | None:
        for node in (self.x, self.residual, *self.sums):
            if node and value(node).dtype not in DTYPES:
                return f"its input is {dtype_name(node)}, and the kernels take float16, bfloat16 and float32"
        if any(hint(size) == 0 for size in value(self.x).shape):
            return "its input is empty"
        return None

    def _check_cycle(self) -> str | None:
        if editing.depends_on(self.late_inputs, [node for each in self.replaced.values() for node in each]):
            return "its weight, bias or eps is computed from the sum or the statistics"
        return None

    def _check_layout(self) -> str | None:
        call = self.call
        if any(stride is None for stride in call.row_strides()):
            return "the rows of its input are not contiguous and evenly spaced in memory"
        if not all(row_stride(value(vector), []) is not None for vector in self.vectors):
            return "its weight or bias is not contiguous"
        order = row_order(call.x, call.dims)
        if self.reshape and order != sorted(order):
            return "the sum is permuted and then reshaped"
        for node in (*self.replaced["y"], *self.replaced["h"]):
            output = value(node)
            own_order = list(range(output.ndim - call.dims)) if self.reshape else order
            stride = row_stride(output, own_order)
            if stride is None or not equal(stride, _width(output, call.dims)):
                return "its output is laid out differently from its input"
        return None

    def _check_symbols(self) -> str | None:
        call, context = self.call, self.context
        width_symbols = symbols(_width(call.x, call.dims))
        if width_symbols & context.dynamic_symbols:
            return DYNAMIC_WIDTH
        factors = call.eps_factor, call.x_scale_factor, call.branch_eps_factor
        if context.cuda_graphs and any(each is not None for each in factors):
            return f"its eps or scale is {FROZEN_FLOAT}"
        return None


def _width(tensor: torch.Tensor, dims: int) -> Any:
    return math.prod(tensor.shape[-dims:])
