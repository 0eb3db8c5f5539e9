"""Moves a LayerNorm's weight and bias into the products after it, at each call, so that they can read its input.

Storing `h * gamma`, as for RMSNorm, would round a row far from zero before its mean is gone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import hint, k_major
from fused_norm.patterns.nodes import aten, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing
from fused_norm.planning.gemm.linear import Linear
from fused_norm.program import library
from fused_norm.program.ir import Program


@dataclass(frozen=True)
class Folding:
    norm: Norm

    def moved_bytes(self, linears: Sequence[Linear]) -> tuple[int, ...]:
        """By each pass. A weight that is stored by columns is transposed first."""
        weights = [value(linear.weight) for linear in linears]
        return tuple(2 * hint(each.numel()) * each.itemsize for each in weights for _ in range(2 - k_major(each)))

    def kernels(self, linears: Sequence[Linear], chip: Chip) -> Iterator[Kernel]:
        for linear in linears:
            yield from row_kernels(RowSpec(self._width, self._program(linear)), chip)

    def add_ops(self, linears: Sequence[Linear]) -> tuple[list[Node], list[Node]]:
        """The weights and the biases of a GEMM that centers."""
        weights, biases, sums = zip(*map(self._add_op, linears), strict=True)
        return list(weights), [*biases, *sums]

    def _add_op(self, linear: Linear) -> tuple[Node, Node, Node]:
        norm, matrix = self.norm, editing.arranged(linear.weight, [1, 0])
        inputs = [
            matrix if k_major(value(linear.weight)) else editing.contiguous(matrix, like=linear.steps[0]),
            *(editing.call(aten.reshape.default, each, [self._width]) for each in (norm.weight, norm.bias) if each),
            *([editing.arranged(linear.bias, [0, None])] if linear.bias else []),
        ]
        scalars = norm.weight_offset, *linear.coefficients, self._width
        options = {"text": self._program(linear).to_text(), "scalars": tuple(map(float, scalars)), "realigns": True}
        options |= {"factors": (), "recipe_inputs": ()}
        folded, bias, sums = editing.call_ours(rows, RowsCall, (inputs,), options, linear.steps[0]).values()
        return editing.arranged(folded, [1, 0]), editing.arranged(bias, [0]), editing.arranged(sums, [0])

    def _program(self, linear: Linear) -> Program:
        operands = linear.weight, self.norm.weight, self.norm.bias, linear.bias
        return library.folding(*(each and value(each).dtype for each in operands))

    @property
    def _width(self) -> int:
        return hint(value(self.norm.input).shape[-1])
