"""What is added to attention's scores, stripped of the steps that each layer repeats."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.fx import Node

from fused_norm.kernels.attention.config import REPLACES_SCORE
from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns.nodes import argument, aten, is_op, is_tensor, is_widening, operand, strip, value


@dataclass(frozen=True)
class Mask:
    """`source` itself, or with `fills` the first of them where `source` is true, and else the second."""

    source: Node
    dtype: torch.dtype
    fills: tuple[float, float] | None = None

    @classmethod
    def filling(cls, where: Node, kept: int) -> Self | None:
        """For a `where` whose operand `kept` is the scores, if the kernel would replace them by its other one too."""
        fill = fill_of(operand(where, 3 - kept))
        if fill is None or not fill < REPLACES_SCORE:
            return None
        return cls(operand(where), value(where).dtype, (0.0, fill) if kept == 1 else (fill, 0.0))._simplest()

    def _simplest(self) -> Self:
        source = _unbroadcast(self.source)
        is_negation = is_op(source, aten.logical_not.default, aten.bitwise_not.default)
        if self.fills and is_negation and value(operand(source)).dtype == torch.bool:
            return replace(self, source=operand(source), fills=self.fills[::-1])._simplest()
        if not self.fills and is_op(source, aten.where.self):
            when_true, when_false = (fill_of(operand(source, index)) for index in (1, 2))
            if when_true is not None and when_false is not None:
                return type(self)(operand(source), value(source).dtype, (when_true, when_false))._simplest()
        return replace(self, source=source, dtype=self.dtype if self.fills else value(source).dtype)


def mask_of(bias: Node) -> Mask:
    return Mask(bias, value(bias).dtype)._simplest()


def fill_of(node: Any) -> float | None:
    """The one number that a tensor holds."""
    if not is_op(node, aten.full.default, aten.scalar_tensor.default) or not value(node).is_floating_point():
        return None
    number = operand(node, int(node.target is aten.full.default))
    return float(number) if isinstance(number, int | float) else None


def _unbroadcast(node: Node) -> Node:
    """Without widening, broadcasts of leading dimensions, and the padding that only aligns its rows."""
    node = strip(node, is_widening)
    if is_op(node, aten.slice.Tensor) and argument(node, 2, "start") in (0, None) and argument(node, 4, "step", 1) == 1:
        whole = operand(node)
        if is_op(whole, aten.constant_pad_nd.default) and len(pads := operand(whole, 1)) == 2 and pads[0] == 0:
            whole = operand(whole) if argument(node, 1, "dim", 0) % value(node).ndim == value(node).ndim - 1 else whole
        return _unbroadcast(whole) if same_shape(value(whole).shape, value(node).shape) else node
    if is_op(node, aten.expand.default) and is_tensor(inner := operand(node)) and value(inner).ndim:
        return _unbroadcast(inner) if equal(value(inner).shape[-1], value(node).shape[-1]) else node
    return node
