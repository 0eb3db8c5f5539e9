"""The table of pointwise ops, on a thread's vectors and on single numbers."""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Float32

from fused_norm.kernels.activations import activate, slope_of
from fused_norm.kernels.tracing import largest, scalars_of, select, smallest, vector_of
from fused_norm.program.pointwise import ACTIVATIONS, POINTWISE


def apply_pointwise(op: str, *arguments: Any) -> Any:
    """The result is a vector if any argument is."""
    vector = next((each for each in arguments if isinstance(each, cute.TensorSSA)), None)
    if vector is None:
        return apply_pointwise(op, vector_of([arguments[0]]), *arguments[1:])[0]
    return POINTWISE[op].formula(_Vectors(), *(spread(each, cute.size(vector.shape)) for each in arguments))


def spread(value: Any, count: int) -> cute.TensorSSA:
    return value if isinstance(value, cute.TensorSSA) else vector_of([Float32(value)] * count)


class _Vectors:
    def call(self, function: str, x: cute.TensorSSA) -> cute.TensorSSA:
        if function in ACTIVATIONS:
            return activate(function, x)
        return _each(getattr(cute.math, function), x)

    def slope(self, activation: str, x: cute.TensorSSA) -> cute.TensorSSA:
        return slope_of(activation, x)

    def fma(self, a: cute.TensorSSA, b: Any, c: Any) -> cute.TensorSSA:
        return _each(cute.math.fma, a, b, c)

    def greater(self, a: cute.TensorSSA, b: Any) -> cute.TensorSSA:
        return _each(lambda own, other: select(own > other, Float32(1.0), Float32(0.0)), a, b)

    def equal(self, a: cute.TensorSSA, b: Any) -> cute.TensorSSA:
        return _each(lambda own, other: select(own == other, Float32(1.0), Float32(0.0)), a, b)

    def where(self, condition: cute.TensorSSA, a: Any, b: Any) -> cute.TensorSSA:
        return _each(lambda own, chosen, otherwise: select(own != 0, chosen, otherwise), condition, a, b)

    def maximum(self, a: cute.TensorSSA, b: Any) -> cute.TensorSSA:
        return _each(largest, a, b)

    def minimum(self, a: cute.TensorSSA, b: Any) -> cute.TensorSSA:
        return _each(smallest, a, b)


def _each(function: Callable[..., Any], first: cute.TensorSSA, *others: Any) -> cute.TensorSSA:
    columns = (scalars_of(spread(each, cute.size(first.shape))) for each in (first, *others))
    return vector_of([Float32(function(*elements)) for elements in zip(*columns, strict=True)])
