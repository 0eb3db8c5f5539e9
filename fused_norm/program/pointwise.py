"""The table of pointwise ops. One formula serves the reference and the kernels, and a graph's op finds its row by name.

A formula takes a `Math` and fp32 values, which have Python's arithmetic operators.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

ACTIVATIONS = "silu", "gelu", "gelu_tanh"
ARITHMETIC = "add", "sub", "mul", "div", "fma", "neg", "where", "eq"
COMPARISONS = "gt", "lt"
COMMUTATIVE = "add", "mul"


class Math(Protocol):
    """What each evaluator provides."""

    def call(self, function: str, x: Any) -> Any:
        """One that PyTorch and `cute.math` know by the same name, or one of `ACTIVATIONS`."""

    def slope(self, activation: str, x: Any) -> Any: ...

    def fma(self, a: Any, b: Any, c: Any) -> Any: ...

    def maximum(self, a: Any, b: Any) -> Any:
        """NaN if either is."""

    def minimum(self, a: Any, b: Any) -> Any: ...

    def greater(self, a: Any, b: Any) -> Any:
        """One or zero."""

    def equal(self, a: Any, b: Any) -> Any: ...

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        """`a` where the condition is not zero."""


class Pointwise(NamedTuple):
    arity: int
    instructions: int  # for an element, roughly
    formula: Callable[..., Any]


def _function(name: str, instructions: int) -> Pointwise:
    return Pointwise(1, instructions, lambda math, x: math.call(name, x))


def _backward(activation: str, instructions: int) -> Pointwise:
    return Pointwise(2, instructions, lambda math, dy, x: dy * math.slope(activation, x))


POINTWISE = {
    "add": Pointwise(2, 1, lambda _, a, b: a + b),
    "sub": Pointwise(2, 1, lambda _, a, b: a - b),
    "mul": Pointwise(2, 1, lambda _, a, b: a * b),
    "fma": Pointwise(3, 1, lambda math, a, b, c: math.fma(a, b, c)),
    "div": Pointwise(2, 10, lambda _, a, b: a / b),
    "neg": Pointwise(1, 0, lambda _, x: x * -1.0),
    "reciprocal": Pointwise(1, 10, lambda _, x: 1.0 / x),
    "maximum": Pointwise(2, 1, lambda math, a, b: math.maximum(a, b)),
    "minimum": Pointwise(2, 1, lambda math, a, b: math.minimum(a, b)),
    "gt": Pointwise(2, 1, lambda math, a, b: math.greater(a, b)),
    "lt": Pointwise(2, 1, lambda math, a, b: math.greater(b, a)),
    "eq": Pointwise(2, 1, lambda math, a, b: math.equal(a, b)),
    "where": Pointwise(3, 1, lambda math, condition, a, b: math.where(condition, a, b)),
    "relu": Pointwise(1, 1, lambda math, x: math.maximum(x, 0.0)),
    "sigmoid": Pointwise(1, 20, lambda math, x: 1.0 / (1.0 + math.call("exp", x * -1.0))),
    "abs": _function("abs", 0),
    "erf": _function("erf", 20),
    "exp": _function("exp", 9),
    "expm1": _function("expm1", 22),
    "log1p": _function("log1p", 28),
    "rsqrt": _function("rsqrt", 4),
    "sqrt": _function("sqrt", 9),
    "tanh": _function("tanh", 16),
    "silu": _function("silu", 6),
    "gelu": _function("gelu", 23),
    "gelu_tanh": _function("gelu_tanh", 8),
    "silu_backward": _backward("silu", 10),
    "gelu_backward": _backward("gelu", 28),
    "gelu_tanh_backward": _backward("gelu_tanh", 14),
}
