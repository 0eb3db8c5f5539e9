"""Reads a graph's pointwise op as rows of the table of ops."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.nodes import (
    CAST,
    argument,
    aten,
    inner_readers,
    is_cast,
    is_op,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    readers,
    value,
)
from fused_norm.patterns.scalars import Scalar, constant, scalar
from fused_norm.program.pointwise import ARITHMETIC, COMPARISONS, POINTWISE

_SYNONYMS = {"true_divide": "div", "clamp_min": "maximum", "clamp_max": "minimum"}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}
_BOUNDS = "clamp", "clamp_min", "clamp_max"
_OF_SCALES = "abs", "reciprocal", "rsqrt", "sqrt"
_MOST_STEPS = 24


class Apply(NamedTuple):
    op: str
    arguments: tuple["Formula", ...]


Formula = Node | Scalar | Apply


def formula_of(node: Node) -> Formula | None:
    """In terms of its operands. `None` if the table lacks the op, or the op is not in floats."""
    if _is_comparison(node):
        return Apply(op_name(node), tuple(_leaf(each, node) for each in node.args))
    if not is_tensor(node) or value(node).dtype not in DTYPES or not is_pointwise(node):
        return None
    if is_cast(node) or is_op(node, aten.clone.default):
        return node.all_input_nodes[0]
    if is_op(node, CAST):
        return _leaf(node.args[0], node) if _is_mask(node.args[0]) else None
    if getattr(node.target, "namespace", None) != "aten":
        return None
    formula = _read(_SYNONYMS.get(op_name(node), op_name(node)), node)
    return formula if formula is not None and None not in leaves(formula) else None


def is_nonlinear(node: Node) -> bool:
    """As a step of an activation is."""
    name = op_name(node)
    return is_pointwise(node) and (name in _BOUNDS or (name in POINTWISE and name not in (*ARITHMETIC, *_OF_SCALES)))


def functions_of(x: Node) -> Iterator[list[Node]]:
    """Ever longer runs of known steps, each such that all that leaves `x` passes through its last."""
    steps, pending = list[Node](), set(inner_readers(x))
    while pending and len(steps) < _MOST_STEPS and formula_of(step := min(pending)):
        pending.remove(step)
        steps = [*steps, step]
        if not pending:
            yield steps
        pending.update(readers(step))


def leaves(formula: Any) -> list[Any]:
    return [leaf for each in formula.arguments for leaf in leaves(each)] if isinstance(formula, Apply) else [formula]


def _read(name: str, node: Node) -> Any:
    def apply(op: str, *arguments: Any) -> Apply:
        return Apply(op, tuple(each if isinstance(each, Apply) else _leaf(each, node) for each in arguments))

    x: Any
    x, *others = node.args
    options = {key: option for key, option in node.kwargs.items() if option is not None}
    number = constant(others[0]) if others else None
    if name == "clamp":
        bounds = ("maximum", argument(node, 1, "min")), ("minimum", argument(node, 2, "max"))
        for op, bound in bounds:
            x = x if bound is None else apply(op, x, bound)
        return x
    if name in ("add", "sub") and options.keys() == {"alpha"}:
        return apply(name, x, apply("mul", others[0], options["alpha"]))
    if options:
        return None
    if name == "pow" and number in (2, 3):
        return apply("mul", x, x if number == 2 else apply("mul", x, x))
    if name == "pow":
        return apply(_ROOTS[number], x) if number in _ROOTS else None
    if name == "div" and number:
        return apply("mul", x, 1 / number)
    return apply(name, *node.args) if name in POINTWISE and POINTWISE[name].arity == len(node.args) else None


def _leaf(arg: Any, reader: Node) -> Any:
    """`None` for an operand that no program takes."""
    if (number := scalar(arg)) is not None:
        return number
    is_taken = is_tensor(arg) and (value(arg).dtype in DTYPES or _is_mask(arg))
    return arg if is_taken and value(arg).device == value(reader).device else None


def _is_mask(arg: Any) -> bool:
    return is_tensor(arg) and value(arg).dtype == torch.bool


def _is_comparison(node: Node) -> bool:
    """Of a tensor with a number that its dtype holds, or with a tensor like it. Eager would round any other first."""
    if not is_pointwise(node) or op_name(node) not in COMPARISONS or not is_tensor(operand(node)):
        return False
    x, other = value(operand(node)), operand(node, 1)
    if x.dtype not in DTYPES or same_shape(value(node).shape[-1:], [1]):  # one of whole rows is read as a mask
        return False
    if (number := constant(other)) is not None:
        return x.dtype == torch.float32 or _is_short(number)
    return is_tensor(other) and (value(other).dtype, value(other).device) == (x.dtype, x.device)


def _is_short(number: float) -> bool:
    """Both 16-bit floats hold it."""
    return abs(number) <= 2**15 and (number * 2**14) % 1 == 0 and (math.frexp(number)[0] * 2**8) % 1 == 0
