"""An activation that is quantized. It takes a norm's place as the anchor of a site."""

from dataclasses import dataclass, field
from typing import Self

from torch.fx import Node

from fused_norm.patterns.activation import Activation, activation_through
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.quantizer import find_quantizer
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class Activated(Norm):
    """It has no statistics, weight or bias."""

    activation: Activation = field(kw_only=True)

    @classmethod
    def at(cls, gate: Node) -> Self | None:
        if not (found := activation_through(gate)):
            return None
        x, activation = found
        if not find_quantizer([activation.output], dims=1):
            return None
        return cls(gate, x, 1, False, Scalar(0.0), False, (activation.output,), (), (), activation=activation)

    @property
    def kind(self) -> str:
        return "activation"
