"""Matrix products that pointwise work follows. They take a norm's place as the anchor of a region."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node

from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns.nodes import aten, is_op, is_pointwise, is_view, operand, readers, value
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


def factors_of(node: Node, rank: int) -> tuple[Node, Node] | None:
    """Of a product of matrices, or at rank 3 of batches of them.

    With `coordinate_descent_tuning`, Inductor spells one that has a single row or column as a sum in fp32.
    """
    if is_op(node, aten.mm.default if rank == 2 else aten.bmm.default):
        return operand(node), operand(node, 1)
    if not is_op(node, aten.sum.dim_IntList) or node.args[1:] != ([rank - 1],) or node.kwargs:
        return None
    if not is_op(terms := operand(node), aten.mul.Tensor) or value(terms).ndim != rank + 1:
        return None
    a, b = (operand(each) if is_op(each, aten.unsqueeze.default) else None for each in terms.args)
    if not (a and b) or [operand(each, 1) % (rank + 1) for each in terms.all_input_nodes] != [rank, rank - 2]:
        return None
    are_matched = same_shape(value(a).shape[:-2], value(b).shape[:-2]) and equal(value(a).shape[-1], value(b).shape[-2])
    return (a, b) if are_matched and value(a).ndim == value(b).ndim == rank else None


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
