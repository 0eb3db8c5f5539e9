"""An activation that is quantized. It takes a norm's place as the anchor of a site."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.activation import activation_through, is_gate
from fused_norm.patterns.nodes import is_tensor, strip, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import formula_of, functions_of
from fused_norm.patterns.quantizer import Quantizer, find_quantizer
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class Activated(Norm):
    """It has no statistics, weight or bias."""

    steps: frozenset[Node] = field(kw_only=True)

    @classmethod
    def at(cls, root: Node) -> Self | None:
        """`root` is a nonlinear step of it. Of SiLU and GELU, even a quantizer that cannot be read is reported."""
        if is_gate(root) and (found := activation_through(root)) and find_quantizer([found[1].output], dims=1):
            return cls._of(root, found[0], found[1].output, found[1].nodes)
        x = strip(root, _is_function_of_first)
        for steps in functions_of(x):
            if root in steps and _is_of_one_shape(steps) and _is_scaled_and_quantized(steps[-1]):
                return cls._of(root, x, steps[-1], steps)
        return None

    @classmethod
    def _of(cls, root: Node, x: Node, output: Node, steps: Iterable[Node]) -> Self:
        return cls(root, x, 1, False, Scalar(0.0), False, (output,), (), (), steps=frozenset(steps))

    @property
    def inputs(self) -> list[Node]:
        """Without their casts."""
        sources = (each for step in self.steps for each in step.all_input_nodes if each not in self.steps)
        return [self.input, *map(strip, sources)]

    @property
    def kind(self) -> str:
        return "activation"


def _is_function_of_first(node: Node) -> bool:
    return node.all_input_nodes == list(node.args[:1]) and formula_of(node) is not None


def _is_of_one_shape(steps: list[Node]) -> bool:
    tensors = (value(each) for step in steps for each in step.all_input_nodes if is_tensor(each))
    return all(same_shape(each.shape, value(steps[-1]).shape) for each in tensors if each.ndim)


def _is_scaled_and_quantized(node: Node) -> bool:
    """What has no scale after it is the end of a quantizer, such as its clamp."""
    return isinstance(quantizer := find_quantizer([node], dims=1), Quantizer) and quantizer.recipe.factor != 1.0
