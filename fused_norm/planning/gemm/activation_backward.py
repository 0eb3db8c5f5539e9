"""In a backward graph: GEMM -> the backward of an activation, gated or not, as one launch."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from torch.fx import Node

from fused_norm.ops.gemm.call import NO_VALUES, GemmCall, gemm
from fused_norm.ops.gemm.tilings import ANY_TILINGS, Tilings, to_numbers
from fused_norm.ops.shapes import hint, is_row_major
from fused_norm.patterns.activation_gradient import ActivationGradient, gradient_after
from fused_norm.patterns.nodes import aten, path, value
from fused_norm.planning import editing
from fused_norm.planning.costs import Choice, Stage
from fused_norm.planning.gemm.linear import Linear, last_reshape
from fused_norm.planning.rule import Context, Rule
from fused_norm.planning.traffic import is_stored
from fused_norm.program.library import activation_backward
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class ActivationBackward(Rule):
    switches: ClassVar[tuple[str, ...]] = "backward", "next_gemm"

    context: Context
    linear: Linear
    dy: Node  # the product, as the activation's backward reads it
    gradient: ActivationGradient

    @classmethod
    def at(cls, product: Node, context: Context) -> Self | None:
        linear = Linear.starting_at(product)
        if (
            linear is None
            or linear.bias
            or linear.alpha != 1
            or not (gradient := gradient_after(dy := last_reshape(linear.result)))
        ):
            return None
        return cls(context, linear, dy, gradient)

    def check(self) -> str | None:
        context, gradient = self.context, self.gradient
        if reason := self.linear.check(context) or editing.crossed_boundary(self._nodes):
            return reason
        tensors = [value(node) for node in (*gradient.products, *gradient.results)]
        if not all(each.dtype == value(self.dy).dtype and is_row_major(each) for each in tensors):
            return Cause.LAYOUT("the activation's inputs are not contiguous, or not in the GEMM's dtype")
        if editing.depends_on(gradient.products, self.linear.steps):
            return Cause.DEPENDENCY("the activation's inputs are computed from its gradient")
        return None

    def gain(self) -> float | str:
        if not all(map(self.context.traffic.must_be_stored, self.gradient.results)):
            return Cause.NOT_FASTER("not faster: Inductor never stores the activation's gradients")
        if not all(map(is_stored, self.gradient.products)):
            return Cause.NOT_FASTER("not faster: Inductor recomputes the activation's inputs in its backward")
        return self._choice.gain_at(value(self.linear.a).shape[0])

    def build(self) -> str | None:
        return self.context.build_problem(self._call(self._choice.tilings[0]).plan().kernels(self.context.target.chip))

    def rewrite(self) -> set[str]:
        self.linear.specialize()
        linear, first = self.linear, self.linear.steps[0]
        options = {"tilings": to_numbers(self._choice.tilings[0]), **NO_VALUES}
        with first.graph.inserting_before(first):
            shape = [-1, hint(value(linear.weight).shape[1])]
            products = [editing.call(aten.reshape.default, each, shape) for each in self.gradient.products]
            outputs = editing.call_ours(
                gemm, GemmCall, (linear.a, [linear.weight], [], products, self._text), options, first
            )
            for result, output in zip(self.gradient.results, outputs.values(), strict=True):
                shaped = output if self.dy is linear.result else editing.reshaped(output, value(self.dy).shape, self.dy)
                editing.substitute([result], shaped)
        editing.erase_unused(self._nodes)
        return {"activation"}

    @cached_property
    def _nodes(self) -> list[Node]:
        return [*self.linear.nodes, *path(self.linear.result, self.dy), *self.gradient.nodes]

    @cached_property
    def _choice(self) -> Choice:
        return self.context.choose([Stage.of(self._call().problem(), self._nodes)], value(self.linear.a).shape[0])

    @property
    def _text(self) -> str:
        gradient = self.gradient
        return activation_backward(gradient.name, value(self.dy).dtype, gated=len(gradient.products) == 2).to_text()

    def _call(self, tilings: Tilings = ANY_TILINGS) -> GemmCall:
        a, weight, product = editing.values_of((self.linear.a, self.linear.weight, self.linear.result))
        inputs = [product] * len(self.gradient.products)
        return GemmCall(a, [weight], [], inputs, self._text, to_numbers(tilings), **NO_VALUES)
