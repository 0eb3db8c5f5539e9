"""Run-time control flow and memory access for code that is plain Python while it is traced.

A body is traced once. What it must hand to a later iteration, or to the code after it, goes through a register tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64

from fused_norm.kernels.row_config import ACCESS_BYTES

ELEMENT_TYPES: dict[Any, Any] = {
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: Float32,
}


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


def select(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    return type(chosen)(cutlass.select_(condition, chosen, otherwise))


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


def load(source: cute.Tensor) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(source.shape, source.element_type)
    cute.autovec_copy(source, registers)
    return registers.load()


def store_if(condition: Boolean, destination: cute.Tensor, values: cute.TensorSSA) -> None:
    registers = cute.make_rmem_tensor(destination.shape, destination.element_type)
    registers.store(values.to(destination.element_type))
    when(condition, lambda: cute.autovec_copy(registers, destination))


def vector_of(scalars: Sequence[Any]) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(len(scalars), type(scalars[0]))
    for index, scalar in enumerate(scalars):
        registers[index] = scalar
    return registers.load()


def sum_over_lanes(value: Float32, lanes: int) -> Float32:
    """Within each aligned group of `lanes`, a power of two."""
    while (lanes := lanes // 2) > 0:
        value += cute.arch.shuffle_sync_bfly(value, lanes)
    return value


def inverse_root(moment: Float32, eps: Float32, eps_is_floor: bool) -> Float32:
    # Unlike fmax, the select keeps a NaN.
    return cute.math.rsqrt(select(moment < eps, eps, moment) if eps_is_floor else moment + eps)
