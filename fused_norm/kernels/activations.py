"""Activations and their slopes on fp32 values. Each is x times a gate."""

import math

import cutlass.cute as cute
from cutlass import Float32

from fused_norm.kernels.tracing import scalars_of, vector_of

_LOG2_E = math.log2(math.e)
_TANH_SLOPE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def activate(name: str, values: cute.TensorSSA) -> cute.TensorSSA:
    return vector_of([x * _GATES[name](x)[0] for x in scalars_of(values)])


def slope_of(name: str, values: cute.TensorSSA) -> cute.TensorSSA:
    gate, change = map(vector_of, zip(*map(_GATES[name], scalars_of(values)), strict=True))
    return gate + values * change


def _logistic(negated_log2_odds: Float32) -> Float32:
    return cute.arch.rcp_approx(1.0 + cute.math.exp2(negated_log2_odds, fastmath=True))


def _silu(x: Float32) -> tuple[Float32, Float32]:
    gate = _logistic(x * -_LOG2_E)
    return gate, gate - gate * gate


def _gelu_tanh(x: Float32) -> tuple[Float32, Float32]:
    """(1 + tanh u) / 2 is the logistic function of 2u. The hardware's tanh is too coarse where that is small."""
    slope = -_LOG2_E * _TANH_SLOPE
    gate = _logistic(x * (x * x * (slope * _TANH_CUBIC) + slope))
    return gate, (gate - gate * gate) * (x * x * (3 * _TANH_SLOPE * _TANH_CUBIC) + _TANH_SLOPE)


def _gelu(x: Float32) -> tuple[Float32, Float32]:
    density = cute.math.exp2(x * x * (-0.5 * _LOG2_E), fastmath=True) * (1 / math.sqrt(2 * math.pi))
    return cute.math.erf(x * math.sqrt(0.5)) * 0.5 + 0.5, density


_GATES = {"silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}  # each gives the gate and its derivative
