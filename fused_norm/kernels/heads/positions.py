"""Where new tokens go in a KV cache."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64, Uint64

from fused_norm.kernels.tracing import in_memory, operand_type, select, stop, when


class Positions(NamedTuple):
    """Token t goes to stored[t] + t * step, which counts from the end if it is negative."""

    address: Int64
    stride: Int64
    step: Int32
    length: Int32  # of the cache

    def stored(self, dtype: str, token: Any) -> cute.Tensor:
        return in_memory(self.address, operand_type(dtype), token * self.stride, 1)

    def of(self, token: Any, stored: Any) -> Int64:
        position = Int64(stored) + Int64(token) * self.step
        position = select(position < 0, position + Int64(self.length), position)
        when(Uint64(position) >= Uint64(self.length), lambda: stop("fused-norm: a position lies outside the KV cache"))
        return position
