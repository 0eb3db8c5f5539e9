"""Matrix products that pointwise work follows. They take a norm's place as the anchor of a region."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node

from fused_norm.patterns.nodes import aten, is_op, is_pointwise, is_view, readers, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import is_nonlinear
from fused_norm.patterns.scalars import Scalar

_FURTHEST = 10  # steps


@dataclass(frozen=True)
class Products(Norm):
    """The region starts at `input`, and may take in the others among `outputs`. They have no statistics."""

    @classmethod
    def of(cls, root: Node, shaped: Node, products: Sequence[Node]) -> Self:
        return cls(root, shaped, 1, False, Scalar(0.0), False, tuple(products), (), ())


def is_activated_product(node: Node) -> bool:
    """A quick look: whether it is in 16 bits, and a few views and pointwise steps lead from it to a nonlinear one."""
    if not is_op(node, aten.mm.default, aten.addmm.default) or value(node).dtype not in (torch.float16, torch.bfloat16):
        return False
    reached = {node}
    for _ in range(_FURTHEST):
        reached = {each for step in reached for each in readers(step) if is_pointwise(each) or is_view(each)}
        if any(map(is_nonlinear, reached)):
            return True
    return False
