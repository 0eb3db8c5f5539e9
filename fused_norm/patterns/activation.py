"""Reads what follows a tensor, walking towards the graph's outputs: `x * gate(x)`, perhaps times another tensor.

Each node becomes a polynomial in `x`, the gates and that factor, so the order of operands and products does not matter.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from fused_norm.kernels.row_config import DTYPES
from fused_norm.ops.shapes import same_shape
from fused_norm.patterns.nodes import (
    ADD,
    DIV,
    MUL,
    SUB,
    aten,
    is_cast,
    is_op,
    is_pointwise,
    is_tensor,
    is_widening,
    readers,
    strip,
    value,
)
from fused_norm.patterns.scalars import constant

Monomial = tuple[str, ...]  # sorted symbols: "x", "factor", an activation's name for its gate, or one of its `_ODDS`
Polynomial = dict[Monomial, float]

_X: Polynomial = {("x",): 1.0}
_TANH_SLOPE = math.sqrt(2 / math.pi)
# The gate is the sigmoid of these. That of "gelu" is the normal distribution function instead.
_LOGITS: dict[str, Polynomial] = {
    "silu": _X,
    "gelu_tanh": {("x",): 2 * _TANH_SLOPE, ("x", "x", "x"): 2 * _TANH_SLOPE * 0.044715},
}
_ODDS = {name: f"odds against {name}" for name in _LOGITS}  # exp(-logit)
_HIGHEST_DEGREE = 3
_MOST_NODES = 32


@dataclass(frozen=True)
class Activation:
    """`output = name(x) * factor`. Nothing outside `nodes` reads `x`, or any of them but `output`."""

    name: str  # "silu", "gelu" or "gelu_tanh"
    output: Node
    factor: Node | None  # of x's shape, without its casts; it may stand after x in the graph
    nodes: frozenset[Node]


def activations_of(x: Node, in_any_dtype: bool = False) -> list[Activation]:
    """The gated reading, then the ungated one, each where there is one. By default, from and to one 16-bit dtype."""
    if not is_tensor(x) or value(x).dtype not in (DTYPES if in_any_dtype else (torch.float16, torch.bfloat16)):
        return []
    known = {x: _X}
    pending = set(readers(x))
    factor: Node | None = None
    longest: dict[Node | None, Activation] = {}
    while pending and len(known) <= _MOST_NODES:
        node = min(pending)  # in graph order, so an operand that is not known does not depend on x
        pending.remove(node)
        factor = factor or _factor_of(node, x, known)
        polynomial = _evaluate(node, [_operand(arg, known, factor) for arg in node.args])
        if not polynomial or max(map(len, polynomial)) > _HIGHEST_DEGREE:
            break
        known[node] = polynomial
        # With no reader pending, all that leaves x passes through this node.
        is_end = not pending and (in_any_dtype or value(node).dtype == value(x).dtype)
        if is_end and (name := _name(polynomial, factor is not None)):
            longest[factor] = Activation(name, node, factor, frozenset(known) - {x})
        pending.update(readers(node))
    return list(reversed(longest.values()))


def is_gate(node: Node) -> bool:
    """Each activation has exactly one of these."""
    return is_op(node, aten.sigmoid.default, aten.silu.default, aten.exp.default, aten.tanh.default, aten.erf.default)


def activation_through(gate: Node) -> tuple[Node, Activation] | None:
    """The longest one that `gate` is part of, and its `x`."""
    x: Any = gate
    while is_pointwise(x) and (x := next((arg for arg in x.args if is_tensor(arg) and value(arg).ndim), None)):
        if found := next((each for each in activations_of(x, in_any_dtype=True) if gate in each.nodes), None):
            return strip(x, is_widening), found
    return None


def _factor_of(node: Node, x: Node, known: dict[Node, Polynomial]) -> Node | None:
    if is_op(node, *MUL):
        for arg in filter(is_tensor, node.args):
            if arg not in known and value(arg).dtype in DTYPES and same_shape(value(arg).shape, value(x).shape):
                return strip(arg)
    return None


def _operand(arg: Any, known: dict[Node, Polynomial], factor: Node | None) -> Polynomial | None:
    if isinstance(arg, Node) and arg in known:
        return known[arg]
    if factor is not None and strip(arg) is factor:
        return {("factor",): 1.0}
    number = constant(arg)
    return {(): number} if number else None


def _name(polynomial: Polynomial, gated: bool) -> str | None:
    others = ("x", "factor") if gated else ("x",)
    return next((name for name in (*_LOGITS, "gelu") if _close(polynomial, _collect([((name, *others), 1.0)]))), None)


def _evaluate(node: Node, operands: list[Polynomial | None]) -> Polynomial | None:
    if node.kwargs or not is_tensor(node) or value(node).dtype not in DTYPES:
        return None
    match operands:
        case [dict() as a, _] if is_cast(node):
            return a
        case [dict() as a]:
            return _unary(node, a)
        case [dict() as a, dict() as b]:
            return _binary(node, a, b)
    return None


def _unary(node: Node, a: Polynomial) -> Polynomial | None:
    if is_op(node, aten.neg.default):
        return _scaled(a, -1)
    if is_op(node, aten.reciprocal.default):
        return _reciprocal(a)
    if is_op(node, aten.erf.default) and _close(a, _scaled(_X, math.sqrt(0.5))):
        return {("gelu",): 2.0, (): -1.0}
    for name, logit in _LOGITS.items():
        if is_op(node, aten.sigmoid.default) and _close(a, logit):
            return {(name,): 1.0}
        if is_op(node, aten.silu.default) and _close(a, logit):
            return _product(a, {(name,): 1.0})
        if is_op(node, aten.tanh.default) and _close(_scaled(a, 2), logit):
            return {(name,): 2.0, (): -1.0}  # tanh(u) = 2 sigmoid(2u) - 1
        if is_op(node, aten.exp.default) and _close(_scaled(a, -1), logit):
            return {(_ODDS[name],): 1.0}
    return None


def _binary(node: Node, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if is_op(node, *ADD, *SUB):
        return _collect([*a.items(), *_scaled(b, -1 if is_op(node, *SUB) else 1).items()])
    if is_op(node, *MUL):
        return _product(a, b)
    if is_op(node, *DIV) and (inverse := _reciprocal(b)):
        return _product(a, inverse)
    if is_op(node, aten.pow.Tensor_Scalar) and b.get(()) in (2, 3):
        return reduce(_product, [a] * int(b[()]))
    return None


def _reciprocal(a: Polynomial) -> Polynomial | None:
    if a.keys() == {()}:
        return {(): 1 / a[()]}
    name = next((name for name, odds in _ODDS.items() if _close(a, {(): 1.0, (odds,): 1.0})), None)
    return {(name,): 1.0} if name else None


def _collect(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for symbols, coefficient in terms:
        monomial = tuple(sorted(symbols))
        total[monomial] = total.get(monomial, 0.0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect((left + right, a[left] * b[right]) for left in a for right in b)


def _scaled(a: Polynomial, number: float) -> Polynomial:
    return {monomial: coefficient * number for monomial, coefficient in a.items()}


def _close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[monomial], b[monomial], rel_tol=1e-6) for monomial in a)
