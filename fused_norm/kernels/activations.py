"""Activations on fp32 values."""

import math

import cutlass.cute as cute
from cutlass import Float32

from fused_norm.kernels.tracing import scalars_of, vector_of

_LOG2_E = math.log2(math.e)


def activate(name: str, values: cute.TensorSSA) -> cute.TensorSSA:
    return vector_of([_FUNCTIONS[name](value) for value in scalars_of(values)])


def _logistic(negated_log2_odds: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + cute.math.exp2(negated_log2_odds, fastmath=True))


def _silu(x: Float32) -> Float32:
    return x * _logistic(x * -_LOG2_E)


def _gelu_tanh(x: Float32) -> Float32:
    """(1 + tanh u) / 2 is the logistic function of 2u. The hardware's tanh is too coarse where that is small."""
    slope = -2 * _LOG2_E * math.sqrt(2 / math.pi)
    return x * _logistic(x * (x * x * (slope * 0.044715) + slope))


def _gelu(x: Float32) -> Float32:
    return x * (cute.math.erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


_FUNCTIONS = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
