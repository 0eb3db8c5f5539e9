"""Reads the steps on a head's logits as programs. Beside the logits they have numbers, and one operand for each row."""

from typing import Any

import torch
from torch.fx import Node

from fused_norm.ops.shapes import equal, hint, same_shape
from fused_norm.patterns.loss import LogSoftmax
from fused_norm.patterns.nodes import RESHAPE_LIKE, aten, dtype_name, is_op, keeps_rows, op_name, operand, strip, value
from fused_norm.patterns.pointwise import Apply, formula_of
from fused_norm.patterns.scalars import Scalar
from fused_norm.patterns.softmax import reduced_by
from fused_norm.planning.region_program import Unfit
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.reasons import Cause

_FOR_EACH_ROW = Operand("float32", has_columns=False)


class LogitSteps:
    """Its methods raise `Unfit`."""

    def __init__(self, product: Node, found: LogSoftmax) -> None:
        self.builder, self.scalars, self._found = Builder(), list[float](), found
        self.known: dict[Any, int] = {product: self.builder.load(Operand(dtype_name(product)))}

    def scores(self) -> int:
        found = self._found
        return self.step(found.scores if found.scale == 1 else Apply("mul", (found.scores, Scalar(found.scale))))

    def step(self, formula: Any) -> int:
        if formula not in self.known:
            self.known[formula] = self._new_step(formula)
        return self.known[formula]

    def _new_step(self, formula: Any) -> int:
        if isinstance(formula, Apply):
            return self.builder.step(formula.op, *map(self.step, formula.arguments))
        if isinstance(formula, Scalar) and not formula.factor:
            self.scalars.append(formula.number)
            return self.builder.scalar()
        is_whole = isinstance(formula, Node) and self._has_columns(formula)
        if inner := is_whole and (operand(formula) if keeps_rows(formula) else formula_of(formula)):
            return self.step(inner)
        name = op_name(formula) if isinstance(formula, Node) and formula.op == "call_function" else "another tensor"
        raise Unfit(Cause.NEIGHBOUR(f"the logits or their gradient go through a step that the kernel lacks ({name})"))

    def _has_columns(self, node: Node) -> bool:
        return same_shape(value(node).shape[-1:], value(self._found.scores).shape[-1:])


class GradientSteps(LogitSteps):
    """After the product come the maximum and the logarithm of the total, and then `inputs`."""

    def __init__(self, product: Node, found: LogSoftmax) -> None:
        super().__init__(product, found)
        self.inputs: list[Node] = []
        maximum, self.known[found.root] = (self.builder.load(_FOR_EACH_ROW) for _ in range(2))
        self.known[found.shifted] = self.builder.step("sub", self.scores(), maximum)

    def _new_step(self, formula: Any) -> int:
        if not isinstance(formula, Node):
            return super()._new_step(formula)
        if summed := reduced_by(formula, aten.sum.dim_IntList):
            return self.step(self._total(summed))
        if self._is_one_hot(formula):
            return self.builder.step("eq", self.builder.step("column"), self.step(operand(formula)))
        if is_op(formula, aten.expand.default):
            return self.step(operand(formula))
        if not self._is_for_each_row(formula):
            return super()._new_step(formula)
        self.inputs.append(formula)
        return self.builder.load(_FOR_EACH_ROW)

    def _total(self, formula: Any) -> Any:
        """Of a row of the log-softmax's gradient, which is the same number everywhere but at the label."""
        if self._is_for_each_row(formula):
            return Apply("mul", (formula, Scalar(hint(value(self._found.scores).shape[-1]))))
        if isinstance(formula, Node):
            return self._total(operand(formula) if keeps_rows(formula) else formula_of(formula))
        op, arguments = formula if isinstance(formula, Apply) else (None, ())
        if op in ("add", "sub", "neg"):
            return Apply(op, tuple(map(self._total, arguments)))
        for varying, factor in (arguments, arguments[::-1]) if op == "mul" else ():
            if self._is_for_each_row(factor):
                return Apply("mul", (self._total(varying), factor))
        if (
            op == "where"
            and self._is_one_hot(arguments[0])
            and self._is_for_each_row(arguments[1])
            and arguments[2] == Scalar(0.0)
        ):
            return arguments[1]
        raise Unfit(Cause.NEIGHBOUR("the logits' gradient differs by class"))

    def _is_for_each_row(self, formula: Any) -> bool:
        if not isinstance(formula, Node):
            return isinstance(formula, Scalar)
        tensor = value(strip(formula, lambda each: is_op(each, aten.expand.default)))
        rows = value(self._found.root).numel()
        return equal(tensor.numel(), 1) or (same_shape(tensor.shape[-1:], [1]) and equal(tensor.numel(), rows))

    def _is_one_hot(self, node: Any) -> bool:
        """As Inductor spells a scatter of one number into each row."""
        if not is_op(node, aten.eq.Tensor) or not self._is_for_each_row(operand(node)):
            return False
        columns = strip(operand(node, 1), lambda each: is_op(each, *RESHAPE_LIKE))
        is_count = is_op(columns, torch.ops.prims.iota.default) and (
            columns.kwargs["start"],
            columns.kwargs["step"],
        ) == (0, 1)
        return is_count and self._has_columns(columns) and self._has_columns(operand(node, 1))
