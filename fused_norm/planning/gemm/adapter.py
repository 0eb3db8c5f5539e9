"""A thin product that is added to a wide one, as by LoRA. Our GEMM takes it as a few more steps along K."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch.fx import Node

from fused_norm.kernels.gemm.spec import VECTOR
from fused_norm.kernels.units import round_up
from fused_norm.ops.shapes import hint, is_row_major, same_shape
from fused_norm.patterns.nodes import CAST, MUL, aten, is_op, is_tensor, keeps_rows, operand, sole_reader, value
from fused_norm.patterns.scalars import constant
from fused_norm.planning import editing

_HIGHEST_RANK = 256
_BF16_BITS = -(2**16)  # of an fp32 number


@dataclass(frozen=True)
class Adapter:
    """`scale * rows @ weight`."""

    rows: Node
    weight: Node
    scale: float
    steps: tuple[Node, ...]

    @classmethod
    def feeding(cls, term: Any, add: Node) -> Self | None:
        """The one that reaches `add`, and nothing else, as its operand `term`."""
        if (
            not is_tensor(term)
            or value(term).dtype != value(add).dtype
            or not same_shape(value(term).shape, value(add).shape)
        ):
            return None
        steps, scale = [term, add], 1.0
        while sole_reader(step := steps[0]) is steps[1]:
            if is_op(step, aten.mm.default):
                is_thin = 0 < (hint(value(operand(step)).shape[1]) or 0) <= _HIGHEST_RANK
                return cls(operand(step), operand(step, 1), scale, tuple(steps[:-1])) if is_thin else None
            number = constant(operand(step, 1)) if is_op(step, *MUL) else None
            if not (
                keeps_rows(step)
                or (number and is_tensor(operand(step)) and value(operand(step)).dtype == value(step).dtype)
            ):
                break
            steps, scale = [operand(step), *steps], scale * (number or 1.0)
        return None

    @property
    def rank(self) -> int:
        """As the kernel sees it."""
        return round_up(hint(value(self.rows).shape[1]) * (3 if self._is_wide else 1), VECTOR)

    def fits(self, dtype: torch.dtype) -> bool:
        """Float16 lacks the range for a number that was in fp32, or for a weight that the scale enlarges."""
        own = value(self.rows).dtype
        return (own == dtype and self.scale == 1) or (dtype == torch.bfloat16 and own in (dtype, torch.float32))

    def fakes(self, product: Node, k_major: bool) -> list[torch.Tensor]:
        like, rows, width = value(product), value(self.rows).shape[0], hint(value(self.weight).shape[1])
        weight = like.new_empty(width, self.rank).T if k_major else like.new_empty(self.rank, width)
        return [like.new_empty(rows, self.rank), weight]

    def add_nodes(self, product: Node, k_major: bool) -> list[Node]:
        """The two factors in the product's dtype. Those in fp32 become high @ high + low @ high + high @ low."""
        call = partial(editing.call, like=product)
        weight = call(aten.permute.default, self.weight, [1, 0]) if k_major else self.weight
        weight = weight if self.scale == 1 else call(aten.mul.Tensor, weight, self.scale)

        def laid_out(factor: Node, dim: int, low: int) -> Node:
            if self._is_wide:
                # By its bits, since Inductor would not round for a cast within a kernel.
                bits = call(aten.bitwise_and.Scalar, call(aten.view.dtype, factor, torch.int32), _BF16_BITS)
                parts = [call(aten.view.dtype, bits, torch.float32)] * 3
                parts[low] = call(aten.sub.Tensor, factor, parts[0])
                factor = call(CAST, editing.joined(parts, dim), value(product).dtype)
            if missing := self.rank - hint(value(factor).shape[dim]):
                factor = call(aten.constant_pad_nd.default, factor, [0, 0, 0, missing][2 * dim :], 0.0)
            return factor if is_row_major(value(factor)) else editing.contiguous(factor, product)

        weight = laid_out(weight, int(k_major), low=2)
        return [laid_out(self.rows, 1, low=1), call(aten.permute.default, weight, [1, 0]) if k_major else weight]

    @property
    def _is_wide(self) -> bool:
        return value(self.rows).dtype == torch.float32
