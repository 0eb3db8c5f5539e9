"""In a backward graph: GEMM -> the backward of an activation, gated or not, as one launch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch.fx import Node

from fused_norm.ops.activation_gradient import ActivationGradientCall, activation_gradient
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm_routes import ANY_ROUTES, Routes, to_numbers
from fused_norm.ops.shapes import is_row_major
from fused_norm.patterns.activation_gradient import ActivationGradient, gradient_after
from fused_norm.patterns.nodes import path, value
from fused_norm.planning import editing
from fused_norm.planning.costs import Choice, Stage, not_faster
from fused_norm.planning.linear import Linear, last_reshape, leading_sizes
from fused_norm.planning.rule import Context
from fused_norm.planning.traffic import is_stored


@dataclass(frozen=True)
class ActivationBackward:
    context: Context
    linear: Linear
    dy: Node  # the product, as the activation's backward reads it
    gradient: ActivationGradient

    @classmethod
    def match(cls, product: Node, context: Context) -> Self | None:
        linear = Linear.starting_at(product)
        if linear is None or linear.bias or not (gradient := gradient_after(dy := last_reshape(linear.result))):
            return None
        return cls(context, linear, dy, gradient)

    def check(self) -> str | None:
        context, gradient = self.context, self.gradient
        if off := context.switches_off & {"backward", "next_gemm"}:
            return f"fused_norm.config.{min(off)} is off"
        if reason := self.linear.check(context) or editing.crossed_boundary(self._nodes):
            return reason
        tensors = [value(node) for node in (*gradient.products, *gradient.results)]
        if not all(each.dtype == value(self.dy).dtype and is_row_major(each) for each in tensors):
            return "the activation's inputs are not contiguous, or not in the GEMM's dtype"
        if editing.depends_on(gradient.products, self.linear.steps):
            return "the activation's inputs are computed from its gradient"
        if context.traffic:
            if not all(map(context.traffic.must_be_stored, gradient.results)):
                return "not faster: Inductor never stores the activation's gradients"
            if not all(map(is_stored, gradient.products)):
                return "not faster: Inductor recomputes the activation's inputs in its backward"
            if self._choice.gain <= 0:
                return not_faster(value(self.linear.a).shape[0])
        return context.build_problem(self._call(self._choice.routes[0]).plan().kernels(context.target.chip))

    def rewrite(self) -> None:
        self.linear.specialize()
        first, leading = self.linear.steps[0], leading_sizes(self.dy)
        options = {"routes": to_numbers(self._choice.routes[0])}
        with first.graph.inserting_before(first):
            outputs = editing.call_ours(activation_gradient, ActivationGradientCall, self._operands, options, first)
            for result, output in zip(self.gradient.results, outputs.values(), strict=True):
                editing.substitute([result], editing.unflatten_rows(output, leading))
        editing.erase_unused(self._nodes)

    @cached_property
    def _nodes(self) -> list[Node]:
        return [*self.linear.nodes, *path(self.linear.result, self.dy), *self.gradient.nodes]

    @cached_property
    def _choice(self) -> Choice:
        spec = self._call().plan().gemm
        stock_pass = spec.ns[0] * spec.dtype.itemsize * (1 + 2 * spec.products)
        stage = Stage(spec, spec.ns, stock_pass, replaced=set(self._nodes))
        return self.context.choose([stage], value(self.linear.a).shape[0])

    @property
    def _operands(self) -> tuple[Any, ...]:
        return self.linear.a, self.linear.weight, list(self.gradient.products), self.gradient.name

    def _call(self, routes: Routes = ANY_ROUTES) -> ActivationGradientCall:
        return from_nodes(ActivationGradientCall, self._operands, {"routes": to_numbers(routes)})
