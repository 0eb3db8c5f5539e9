"""Numbers in a graph: literals, functions of a symbolic width, and Python floats that Dynamo left dynamic."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_norm.patterns.nodes import (
    ADD,
    CAST,
    DIV,
    MUL,
    SUB,
    aten,
    is_op,
    is_tensor,
    is_widening,
    operand,
    strip,
    value,
)

_ARITHMETIC: dict[Any, Any] = {
    **dict.fromkeys(ADD, operator.add),
    **dict.fromkeys(SUB, operator.sub),
    **dict.fromkeys(MUL, operator.mul),
    **dict.fromkeys(DIV, operator.truediv),
    **dict.fromkeys((aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor), math.pow),
    aten.sqrt.default: math.sqrt,
    aten.reciprocal.default: lambda number: 1 / number,
}


@dataclass(frozen=True)
class Scalar:
    """`number`, times the value of a 0-d CPU tensor where there is a `factor`."""

    number: float
    factor: Node | None = None

    def __mul__(self, number: float) -> "Scalar":
        return Scalar(self.number * number, self.factor)

    def __bool__(self) -> bool:
        return self.number != 0


def constant(arg: Any, known_sizes: Mapping[Any, int] | None = None) -> float | None:
    """The finite number that `arg` stands for once the expressions in `known_sizes` are specialised."""
    try:
        number = _evaluate(arg, known_sizes or {})
    except (ArithmeticError, ValueError):
        return None
    return number if number is not None and math.isfinite(number) else None


def scalar(arg: Any, known_sizes: Mapping[Any, int] | None = None) -> Scalar | None:
    if (number := constant(arg, known_sizes)) is not None:
        return Scalar(number)
    source = strip(arg, _keeps_precision)
    return Scalar(1.0, source) if is_python_float(source) else None


def is_python_float(arg: Any) -> bool:
    """As Dynamo passes one that it left dynamic."""
    return is_tensor(arg) and value(arg).ndim == 0 and value(arg).dtype == torch.float64 and value(arg).is_cpu


def _keeps_precision(arg: Any) -> bool:
    return is_op(arg, CAST) and value(arg).dtype in (torch.float32, torch.float64)


def _evaluate(arg: Any, known_sizes: Mapping[Any, int]) -> float | None:
    if isinstance(arg, int | float):
        return float(arg)
    if not isinstance(arg, Node):
        return None
    if isinstance(value(arg), int | float):
        return float(value(arg))
    if isinstance(value(arg), torch.SymInt | torch.SymFloat):
        expression = value(arg).node.expr.subs(known_sizes)
        return None if expression.free_symbols else float(expression)
    if not is_tensor(arg) or value(arg).ndim != 0:
        return None
    if is_op(arg, aten.full.default, aten.scalar_tensor.default):
        number = _evaluate(operand(arg, -1 if arg.target is aten.full.default else 0), known_sizes)
        return None if number is None else _as_stored(number, value(arg).dtype)
    if _keeps_precision(arg):
        return _evaluate(operand(arg), known_sizes)
    if is_op(arg, *_ARITHMETIC) and not arg.kwargs and value(arg).dtype in (torch.float32, torch.float64):
        numbers = []
        for each in arg.args:
            if (number := _evaluate(each, known_sizes)) is None:
                return None
            numbers.append(number)
        return _ARITHMETIC[arg.target](*numbers)
    return None


def _as_stored(number: float, dtype: torch.dtype) -> float | None:
    """One that a narrower tensor might round is left to Inductor."""
    exact_integer = dtype in (torch.int32, torch.int64) and number.is_integer()
    is_short = dtype.is_floating_point and dtype.itemsize == 2 and (number * 16).is_integer() and abs(number) <= 16
    return number if exact_integer or is_short or dtype in (torch.float32, torch.float64) else None


def match_scaled(node: Any) -> tuple[Node, Scalar] | None:
    """A branch times a scalar."""
    if not is_op(node, *MUL, *DIV) or node.kwargs:
        return None
    if is_op(node, *DIV):
        divisor = constant(operand(node, 1))
        return (
            (strip(operand(node), is_widening), Scalar(1 / divisor)) if divisor and is_tensor(operand(node)) else None
        )
    for branch, other in (node.args, node.args[::-1]):
        if is_tensor(branch) and value(branch).ndim and (scale := scalar(other)) is not None:
            return strip(branch, is_widening), scale
    return None
