"""Moves a LayerNorm's weight and bias into the products after it, at each call, so that they can read its input.

Storing `h * gamma`, as for RMSNorm, would round a row far from zero before its mean is gone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.candidates import SKINNY_ROWS
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import hint, k_major, symbols
from fused_norm.patterns.nodes import CAST, aten, is_cast, keeps_rows, strip, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.region import Region
from fused_norm.program import library
from fused_norm.program.ir import Program
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class Folding:
    norm: Norm
    results: Sequence[Node]  # of its region, that follow from it
    others: Sequence[tuple[Node, Node]]  # as in `Readers`

    def check(self, region: Region, before: Linear) -> str | None:
        norm, m, h = self.norm, value(before.a).shape[0], strip(self.norm.input, _is_form)
        if value(norm.input).dtype != torch.bfloat16:
            return Cause.NUMERICS("a LayerNorm's mean is deferred only where its input is computed in bfloat16")
        if symbols(m):
            return Cause.DYNAMIC_SIZE("a LayerNorm's mean is deferred only where the row count is static")
        if hint(m) <= SKINNY_ROWS[-1]:
            return Cause.NOT_FASTER("not faster: with few rows, a LayerNorm is quicker than folding it into weights")
        if not {strip(y, _is_form) for y in self.results} <= set(map(strip, norm.outputs)):
            return Cause.NUMERICS("a step after it does not commute with the next GEMM")
        is_stored = any(strip(each, _is_form) is h for each in (before.result, *region.results))
        if not (is_stored or self.others):
            return Cause.NUMERICS("only the LayerNorm reads its input, which would have to be rounded to be stored")
        return None

    def repeat_for_others(self, h: Node, statistics: Node) -> None:
        """Gives them the norm as pointwise steps, which the next site takes in as it would any others."""
        norm, call = self.norm, editing.call
        for source, reader in self.others:
            with reader.graph.inserting_before(reader):
                *rows, width = value(source).shape
                x, pairs = editing.reshaped(h, [*rows, width], source), editing.reshaped(statistics, [*rows, 2], source)
                rstd, mean = (call(aten.slice.Tensor, pairs, -1, at, at + 1, like=reader) for at in range(2))
                y = call(aten.mul.Tensor, call(aten.sub.Tensor, x, mean, like=reader), rstd)
                if norm.weight:
                    weight = call(CAST, self._vector(norm.weight, reader), torch.float32)
                    y = call(
                        aten.mul.Tensor,
                        y,
                        call(aten.add.Tensor, weight, offset) if (offset := norm.weight_offset) else weight,
                    )
                y = call(aten.add.Tensor, y, self._vector(norm.bias, reader)) if norm.bias else y
                y = call(CAST, y, value(source).dtype)
            reader.replace_input_with(source, y)
            editing.delay([reader], until=y)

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

    def _vector(self, node: Node, like: Node) -> Node:
        return editing.call(aten.reshape.default, node, [self._width], like=like)

    def _program(self, linear: Linear) -> Program:
        operands = linear.weight, self.norm.weight, self.norm.bias, linear.bias
        return library.folding(*(each and value(each).dtype for each in operands))

    @property
    def _width(self) -> int:
        return hint(value(self.norm.input).shape[-1])


def _is_form(node: Node) -> bool:
    return is_cast(node) or keeps_rows(node)
