"""Turns one pointwise node into a term of `program/recipe.py`, with PyTorch's type promotion written out as casts."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.ops.shapes import hint, is_row_major
from fused_norm.patterns.nodes import (
    CAST,
    RESHAPE_LIKE,
    aten,
    dtype_name,
    is_op,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    value,
)
from fused_norm.patterns.scalars import constant
from fused_norm.program.recipe import COMPARISONS, LEAVES, Term, leaves, name_of, operands

Read = Callable[[Node], Term]

_HALVES = "float16", "bfloat16"
_LARGEST_TERM = 4000  # a step that is used twice counts twice, and is hashed twice
_SYNONYMS = {
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "true_divide": "div",
}


class Unreadable(Exception):
    """Its message completes "its quantizer ...", for the user."""


def cast(term: Term, dtype: str) -> Term:
    if term[1] == dtype:
        return term
    return ("ne", dtype, term, 0) if dtype == "bool" else ("cast", dtype, term)


def varies(term: Term | float) -> bool:
    """Whether the elements of its tensor can differ."""
    return any(leaf[0] == "amax" for leaf in leaves(term))


def substituted(term: Any, replacements: dict[Term, Term]) -> Any:
    if not isinstance(term, tuple) or term[0] in LEAVES:
        return replacements.get(term, term)
    return *term[:2], *(substituted(argument, replacements) for argument in term[2:])


def keeps_order(node: Node) -> bool:
    """Every element stays at its row-major position."""
    return is_op(node, *RESHAPE_LIKE) or (is_op(node, aten.clone.default) and is_row_major(value(node)))


def read_step(node: Node, read: Read) -> Term:
    """`read` gives the terms of its operands."""
    term = _read_step(node, read)
    if _size(term) > _LARGEST_TERM:
        raise Unreadable("has too many steps")
    return term


@functools.cache
def _size(term: Term) -> int:
    return 1 + sum(map(_size, operands(term)))


def _read_step(node: Node, read: Read) -> Term:
    dtype = dtype_name(node)
    if keeps_order(node):
        return read(operand(node))
    if is_op(node, aten.expand.default):
        return _read_broadcast(operand(node), node, read)
    if is_op(node, aten.copy.default) and is_row_major(value(node)):
        return cast(_read_broadcast(operand(node, 1), node, read), dtype)
    if (number := _filling(node)) is not None:
        return "constant", dtype, number
    if is_op(node, CAST):
        return cast(read(operand(node)), dtype)
    if is_op(node, aten.view.dtype) and value(node).itemsize == value(operand(node)).itemsize:
        inner = read(operand(node))
        return inner[2] if inner[0] == "view" and inner[2][1] == dtype else ("view", dtype, inner)
    if not is_pointwise(node) or node.kwargs:
        raise Unreadable(f"has a step that the kernel lacks ({op_name(node)})")

    name = _SYNONYMS.get(op_name(node), op_name(node))
    if name == "pow" and operand(node) == 2:
        return "exp2", dtype, _read_operand(operand(node, 1), node, dtype, read)
    common = _common_dtype(node, name)
    if common in _HALVES and name in ("mul", "div") and _is_cpu_scalar(operand(node, 1)):
        first = _read_operand(operand(node), node, common, read)
        first = cast(first, "float32") if isinstance(first, tuple) else first
        return cast((name, "float32", first, cast(read(operand(node, 1)), "float32")), dtype)
    dtypes = ["bool", common, common] if name == "where" else [common] * len(node.args)
    arguments = [_read_operand(arg, node, each, read) for arg, each in zip(node.args, dtypes, strict=True)]
    if name in COMPARISONS and common in _HALVES:  # unlike arithmetic, these round a number to the tensor's dtype
        arguments = [each if isinstance(each, tuple) else ("constant", common, each) for each in arguments]
    return name, dtype, *arguments


def _read_operand(arg: Any, reader: Node, dtype: str, read: Read) -> Any:
    if is_tensor(arg):
        return cast(_read_broadcast(arg, reader, read), dtype)
    if (number := constant(arg)) is None:
        raise Unreadable(f"gives {op_name(reader)} an argument that is not a finite constant")
    return arg if isinstance(arg, int) else number


def read_factor(arg: Any, product: Node, read: Read) -> Term | float:
    """A scalar on the CPU is not rounded to the product's dtype."""
    return _read_operand(arg, product, "float32" if _is_cpu_scalar(arg) else dtype_name(product), read)


def _read_broadcast(arg: Node, reader: Node, read: Read) -> Term:
    """Only trailing dimensions may be broadcast, which repeats each element in place."""
    term, shape = read(arg), value(reader).shape
    own = [1] * (len(shape) - value(arg).ndim) + list(map(hint, value(arg).shape))
    is_broadcast = [size == 1 for size, full in zip(own, shape, strict=True) if hint(full) != 1]
    if varies(term) and is_broadcast != sorted(is_broadcast):
        raise Unreadable("applies a scale to other elements than those it was taken from")
    return term


def _common_dtype(node: Node, name: str) -> str:
    if name in COMPARISONS:
        first, second = (value(arg) if isinstance(arg, Node) else arg for arg in (operand(node), operand(node, 1)))
        return name_of(torch.result_type(first, second))
    return dtype_name(operand(node) if name in ("isnan", "isinf", "signbit") else node)


def _is_cpu_scalar(arg: Any) -> bool:
    return is_tensor(arg) and value(arg).ndim == 0 and value(arg).is_cpu


def _filling(node: Node) -> float | None:
    """The finite number that every element of a constant holds."""
    number: Any = None
    if is_op(node, aten.full.default, aten.scalar_tensor.default):
        number = operand(node, 1 if node.target is aten.full.default else 0)
        number = constant(number) if isinstance(number, Node) else number
    elif is_op(node, aten.lift_fresh_copy.default) and operand(node).op == "get_attr" and not value(node).ndim:
        with compat.outside_of_compilation():
            number = operator.attrgetter(operand(node).target)(node.graph.owning_module).item()
    return number if isinstance(number, int | float) and math.isfinite(number) else None
