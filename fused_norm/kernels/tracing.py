"""Run-time control flow and memory access for code that is plain Python while it is traced.

A body is traced once. What it must hand to a later iteration, or to the code after it, goes through a register tensor.
"""

import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Float64, Int32, Int64
from cutlass._mlir.dialects import llvm

from fused_norm.kernels.units import ACCESS_BYTES

ELEMENT_TYPES: dict[Any, Any] = {
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: Float32,
}
_OPERAND_TYPES = {"int64": Int64, "int32": Int32, "bool": cutlass.Uint8}  # indices and masks
CODE_TYPES = {"float8_e4m3fn": cutlass.Float8E4M3FN, "float8_e5m2": cutlass.Float8E5M2, "int8": cutlass.Int8}
_PTX_CONSTRAINTS = {Float32: "f", Float64: "d", Int32: "r", Int64: "l"}


@cute.jit
def when(condition: Boolean, body: Callable[[], Any]) -> None:
    if condition:
        body()


@cute.jit
def either(condition: Boolean, body: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
    if condition:
        body()
    else:
        otherwise()


@cute.jit
def repeat(start: Int32, stop: Int32, step: Int32, body: Callable[[Int32], Any]) -> None:
    for index in cutlass.range(start, stop, step, unroll=1):
        body(index)


@cute.jit
def follow(start: Int32, stop: Int32, body: Callable[[Int32], Int32]) -> None:
    """`body` gives the next index."""
    index = start
    while index < stop:
        index = body(index)


def operand_type(dtype: str) -> Any:
    return _OPERAND_TYPES.get(dtype) or ELEMENT_TYPES[getattr(torch, dtype)]


def select(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    return type(chosen)(cutlass.select_(condition, chosen, otherwise))


def picked(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    """`select` for each scalar of nested sequences."""
    if isinstance(chosen, Sequence):
        return [picked(condition, *pair) for pair in zip(chosen, otherwise, strict=True)]
    return select(condition, chosen, otherwise)


def zeros_of(kind: Any) -> Any:
    """A stand-in to compile against, for a scalar type or a tuple type of them."""
    if fields := getattr(kind, "_fields", None):
        return kind(*(zeros_of(kind.__annotations__[field]) for field in fields))
    return tuple(map(zeros_of, typing.get_args(kind))) or kind(0)


class Variable:
    """A scalar that keeps its value across run-time loops and branches."""

    def __init__(self, initial: Any) -> None:
        self._register = cute.make_rmem_tensor(1, type(initial))
        self._register[0] = initial

    def get(self) -> Any:
        return self._register[0]

    def set(self, value: Any) -> None:
        self._register[0] = value


def in_memory(address: Int64, dtype: Any, offset: Any, count: int) -> cute.Tensor:
    """`count` elements, `offset` elements past `address`, aligned to their size or to a whole access."""
    size = dtype.width // 8
    start = address + Int64(offset) * size
    pointer = cute.make_ptr(dtype, start, cutlass.AddressSpace.gmem, assumed_align=min(ACCESS_BYTES, count * size))
    return cute.make_tensor(pointer, count)


def in_shared(address: Int32, dtype: Any, count: int) -> cute.Tensor:
    """`count` elements at an address in shared memory, aligned as for `in_memory`."""
    alignment = min(ACCESS_BYTES, count * dtype.width // 8)
    return cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=alignment), count)


def load(source: cute.Tensor) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, registers)
    return registers.load()


def store_if(condition: Boolean | bool, destination: cute.Tensor, values: cute.TensorSSA) -> None:
    registers = cute.make_rmem_tensor(destination.shape, destination.element_type)
    registers.store(values.to(destination.element_type))
    when(condition, lambda: cute.autovec_copy(registers, destination))


def store(destination: cute.Tensor, values: cute.TensorSSA) -> None:
    store_if(True, destination, values)


def vector_of(scalars: Sequence[Any]) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(len(scalars), type(scalars[0]))
    for index, scalar in enumerate(scalars):
        registers[index] = scalar
    return registers.load()


def scalars_of(values: cute.TensorSSA) -> list[Any]:
    return [values[index] for index in range(cute.size(values.shape))]


def widened(values: cute.TensorSSA) -> cute.TensorSSA:
    """To fp32. The compiler takes two instructions for the upper of two bf16, where one will do."""
    if values.dtype is not cutlass.BFloat16 or cute.size(values.shape) % 2:
        return values.to(Float32)
    return vector_of([half for word in scalars_of(values.bitcast(Int32)) for half in bf16_halves(word)])


def bf16_halves(word: Int32) -> tuple[Float32, Float32]:
    return ptx("shl.b32 $0, $1, 16;", Float32, word), ptx("and.b32 $0, $1, 0xffff0000;", Float32, word)


def ptx(code: str, result_type: Any, *arguments: Any) -> Any:
    """Instructions without side effects, which write `$0` and read `$1` and up."""
    constraints = ",".join(_PTX_CONSTRAINTS[each] for each in (result_type, *map(type, arguments)))
    values = [argument.ir_value() for argument in arguments]
    return result_type(llvm.inline_asm(result_type.mlir_type, values, code, f"={constraints}"))


def ptx_in_order(code: str, result_types: Sequence[Any], *arguments: Any) -> list[Any]:
    """Instructions that touch memory or other lanes, and so stay where they are. The results are numbered first."""
    outputs = (f"={_PTX_CONSTRAINTS[each]}" for each in result_types)
    constraints = ",".join([*outputs, *(_PTX_CONSTRAINTS[type(each)] for each in arguments), "~{memory}"])
    types = [each.mlir_type for each in result_types]
    whole = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    result = llvm.inline_asm(whole, [each.ir_value() for each in arguments], code, constraints, has_side_effects=True)
    parts = [llvm.extractvalue(each, result, [at]) for at, each in enumerate(types)] if len(types) > 1 else [result]
    return [kind(part) for kind, part in zip(result_types, parts, strict=False)]


def largest(a: Any, b: Any) -> Any:
    """NaN if either is, as in PyTorch."""
    return ptx("max.NaN.f32 $0, $1, $2;", Float32, a, b) if isinstance(a, Float32) else select((a > b) | (a != a), a, b)


def smallest(a: Any, b: Any) -> Any:
    return ptx("min.NaN.f32 $0, $1, $2;", Float32, a, b) if isinstance(a, Float32) else select((a < b) | (a != a), a, b)


def over_lanes(combine: Callable[[Float32, Float32], Float32], value: Float32, lanes: int) -> Float32:
    """Reduces within each aligned group of `lanes`, a power of two."""
    while (lanes := lanes // 2) > 0:
        value = combine(value, cute.arch.shuffle_sync_bfly(value, lanes))
    return value


def sum_over_lanes(value: Float32, lanes: int) -> Float32:
    return over_lanes(operator.add, value, lanes)


def inverse_root(moment: Float32, eps: Float32, eps_is_floor: bool) -> Float32:
    return cute.math.rsqrt(largest(moment, eps) if eps_is_floor else moment + eps)


def stop(message: str) -> None:
    """Fails the launch, as a device-side assertion does."""
    cute.printf(message)
    llvm.inline_asm(None, [], "trap;", "", has_side_effects=True)
