"""Computes a recipe's terms in a kernel, with the bits that eager PyTorch gives on a GPU.

Floats narrower than fp32 are held in fp32 and rounded after each step; bytes are held in Int32.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Float64, Int32

from fused_norm.kernels.tracing import ELEMENT_TYPES, bf16_halves, largest, ptx, scalars_of, select, smallest, vector_of
from fused_norm.program.recipe import COMPARISONS, E4M3, E8M0, INTEGERS, Term, operands


def evaluate(term: Term, known: dict[Term, Any]) -> Any:
    """`known` holds the leaves, and gains every step."""
    if term not in known:
        known[term] = _compute(term, known)
    return known[term]


def as_stored(value: Any, dtype: str) -> cute.TensorSSA:
    return vector_of([_e4m3_byte(value) if dtype == E4M3 else value]).to(stored_type(dtype))


def stored_type(dtype: str) -> Any:
    others = {"float64": Float64, "int32": Int32, **dict.fromkeys(("uint8", E4M3, E8M0), cutlass.Uint8)}
    return others.get(dtype) or ELEMENT_TYPES[getattr(torch, dtype)]


def held_type(dtype: str) -> Any:
    return Float64 if dtype == "float64" else Int32 if dtype in (*INTEGERS, E8M0) else Float32


def rounded(value: Any, dtype: str) -> Any:
    if dtype in ("float16", "bfloat16"):
        return value.to(stored_type(dtype)).to(Float32)
    if dtype == E4M3:
        to_half = "cvt.rn.satfinite.e4m3x2.f32 code, $1, $1; cvt.rn.f16x2.e4m3x2 pair, code; mov.b32 {half, _}, pair;"
        return ptx(f"{{ .reg .b16 code, half; .reg .b32 pair; {to_half} cvt.f32.f16 $0, half; }}", Float32, value)
    return value & 0xFF if dtype == "uint8" else value


def rounded_vector(vector: cute.TensorSSA, dtype: str) -> cute.TensorSSA:
    """The hardware rounds a pair several times as fast as a single value."""
    values = scalars_of(vector)
    if dtype != "bfloat16" or len(values) % 2:
        return rounded(vector, dtype)
    words = (ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", Int32, *pair) for pair in zip(values[::2], values[1::2], strict=True))
    return vector_of([half for word in words for half in bf16_halves(word)])


def host_reciprocal(term: Term | float, known: dict[Term, Any]) -> Any:
    """Eager multiplies by this, taken in double, in place of dividing by a number from the host. Else `None`."""
    if not isinstance(term, tuple):
        return 1 / term if term else math.copysign(math.inf, term)
    if term[0] == "cast":
        return host_reciprocal(term[2], known)
    return 1.0 / known[term] if term[0] == "host" else None


def _compute(term: Term, known: dict[Term, Any]) -> Any:
    operation, dtype, *arguments = term
    if operation == "constant":
        return rounded(held_type(dtype)(arguments[0]), dtype)
    *_, (_, source, *_) = operands(term)
    values = [evaluate(each, known) if isinstance(each, tuple) else held_type(source)(each) for each in arguments]
    if operation == "view":
        return _e4m3_byte(values[0]) if source == E4M3 else values[0].bitcast(held_type(dtype))
    if operation == "cast":
        return rounded(held_type(dtype)(Int32(values[0]) if source == "bool" else values[0]), dtype)
    if operation == "div" and (reciprocal := host_reciprocal(arguments[1], known)) is not None:
        operation, values = "mul", [values[0], held_type(source)(reciprocal)]
    return rounded(OPERATIONS[operation](*values), dtype)


def _e4m3_byte(value: Float32) -> Int32:
    convert = "cvt.rn.satfinite.e4m3x2.f32 pair, 0f00000000, $1; cvt.u32.u16 $0, pair;"
    return ptx(f"{{ .reg .b16 pair; {convert} }}", Int32, value)


def _multiply(a: Any, b: Any) -> Any:
    """The compiler would contract a plain product with a sum after it, and round once where eager rounds twice."""
    return a * b if isinstance(a, Int32) else ptx(f"mul.rn.f{a.width} $0, $1, $2;", type(a), a, b)


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", *COMPARISONS)},
    **{name: getattr(cute.math, name) for name in ("log2", "exp2", "floor", "ceil")},
    **dict.fromkeys(("maximum", "clamp_min"), largest),
    **dict.fromkeys(("minimum", "clamp_max"), smallest),
    **dict.fromkeys(("bitwise_and", "logical_and"), operator.and_),
    **dict.fromkeys(("bitwise_or", "logical_or"), operator.or_),
    "mul": _multiply,
    "div": operator.truediv,
    "reciprocal": lambda value: 1.0 / value,
    "abs": cute.math.absf,
    "round": cute.math.roundeven,
    "isnan": lambda value: value != value,
    "isinf": lambda value: cute.math.absf(value) == float("inf"),
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
    "logical_not": lambda value: Int32(value) == 0,
    "where": select,
}
