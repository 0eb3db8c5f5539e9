"""Pointwise nodes as polynomials in a tensor `x`, the gates of the activations of `x`, and other tensors."""

import math
from collections.abc import Iterable
from functools import reduce

from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.patterns.nodes import ADD, DIV, MUL, SUB, aten, is_cast, is_op, is_tensor, value

Monomial = tuple[str, ...]  # sorted symbols: "x", another tensor, an activation's name for its gate, or what follows
Polynomial = dict[Monomial, float]

X: Polynomial = {("x",): 1.0}
_TANH_SLOPE = math.sqrt(2 / math.pi)
# The gate is the sigmoid of these. That of "gelu" is the normal distribution function instead.
LOGITS: dict[str, Polynomial] = {
    "silu": X,
    "gelu_tanh": {("x",): 2 * _TANH_SLOPE, ("x", "x", "x"): 2 * _TANH_SLOPE * 0.044715},
}
_ODDS = {name: f"odds against {name}" for name in LOGITS}  # exp(-logit)
NAMES = *LOGITS, "gelu"
DENSITY = "density"  # exp(-x^2 / 2)


def evaluate(node: Node, operands: list[Polynomial | None]) -> Polynomial | None:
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
    if is_op(node, aten.erf.default) and close(a, _scaled(X, math.sqrt(0.5))):
        return {("gelu",): 2.0, (): -1.0}
    if is_op(node, aten.exp.default) and close(a, {("x", "x"): -0.5}):
        return {(DENSITY,): 1.0}
    for name, logit in LOGITS.items():
        if is_op(node, aten.sigmoid.default) and close(a, logit):
            return {(name,): 1.0}
        if is_op(node, aten.silu.default) and close(a, logit):
            return product(a, {(name,): 1.0})
        if is_op(node, aten.tanh.default) and close(_scaled(a, 2), logit):
            return {(name,): 2.0, (): -1.0}  # tanh(u) = 2 sigmoid(2u) - 1
        if is_op(node, aten.exp.default) and close(_scaled(a, -1), logit):
            return {(_ODDS[name],): 1.0}
    return None


def _binary(node: Node, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if is_op(node, *ADD, *SUB):
        return collect([*a.items(), *_scaled(b, -1 if is_op(node, *SUB) else 1).items()])
    if is_op(node, *MUL):
        return product(a, b)
    if is_op(node, *DIV) and (inverse := _reciprocal(b)):
        return product(a, inverse)
    if is_op(node, aten.pow.Tensor_Scalar) and b.get(()) in (1, 2, 3):
        return reduce(product, [a] * int(b[()]))
    return None


def _reciprocal(a: Polynomial) -> Polynomial | None:
    if a.keys() == {()}:
        return {(): 1 / a[()]}
    name = next((name for name, odds in _ODDS.items() if close(a, {(): 1.0, (odds,): 1.0})), None)
    return {(name,): 1.0} if name else None


def collect(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = {}
    for symbols, coefficient in terms:
        monomial = tuple(sorted(symbols))
        total[monomial] = total.get(monomial, 0.0) + coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return collect((left + right, a[left] * b[right]) for left in a for right in b)


def _scaled(a: Polynomial, number: float) -> Polynomial:
    return {monomial: coefficient * number for monomial, coefficient in a.items()}


def close(a: Polynomial, b: Polynomial) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[monomial], b[monomial], rel_tol=1e-6) for monomial in a)
