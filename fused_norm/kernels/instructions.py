"""Instructions that the DSL has no short spelling for. A word is two 16-bit numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Boolean, Float32, Int32, Int64

from fused_norm.kernels.tracing import ptx, ptx_in_order, select
from fused_norm.kernels.units import ACCESS_BYTES

EVICT_FIRST = 0x12F0 << 48  # as `createpolicy` encodes it
TYPE_NAMES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "s8",
}
_LOG2_E = 1.4426950408889634


def copy_or_clear(destination: Int32, source: Int64, is_read: Boolean, is_read_once: bool = False) -> None:
    """One access, asynchronously from global to shared memory."""
    size = select(is_read, Int32(ACCESS_BYTES), Int32(0))
    hint, policy = (".L2::cache_hint", [Int64(EVICT_FIRST)]) if is_read_once else ("", [])
    code = f"cp.async.cg.shared.global{hint}.L2::128B [$0], [$1], {ACCESS_BYTES}, $2{', $3' * is_read_once};"
    ptx_in_order(code, (), destination, source, size, *policy)


def load_matrices(row: Int32, count: int, transposed: bool = False) -> list[Int32]:
    """A word of each of `count` 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of the i-th one's rows."""
    results = ", ".join(f"${number}" for number in range(count))
    code = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {{{results}}}, [${count}];"
    return ptx_in_order(code, [Int32] * count, row)


def transposed(word: Int32) -> Int32:
    return ptx_in_order("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [Int32], word)[0]


def multiply_add(dtypes: Sequence[torch.dtype], a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Any]) -> list[Any]:
    """16 rows of 32 bytes times 8 such columns, plus `c`. The dtypes are those of `a` and `b`."""
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    depth, total = 32 // dtypes[0].itemsize, "s32" if isinstance(c[0], Int32) else "f32"
    types = ".".join([total, *(TYPE_NAMES[each] for each in dtypes), total])
    return ptx_in_order(f"mma.sync.aligned.m16n8k{depth}.row.col.{types} {operands};", [type(c[0])] * 4, *a, *b, *c)


def exp(x: Float32) -> Float32:
    return ptx("ex2.approx.ftz.f32 $0, $1;", Float32, x * _LOG2_E)


def larger(a: Float32, b: Float32) -> Float32:
    """Passes over a NaN, which reaches the sums anyway."""
    return ptx("max.f32 $0, $1, $2;", Float32, a, b)


def larger_magnitudes(dtype: torch.dtype, a: Int32, b: Int32) -> Int32:
    """In each half of a word, with either sign. NaN if either is."""
    return ptx(f"max.NaN.xorsign.abs.{TYPE_NAMES[dtype]}x2 $0, $1, $2;", Int32, a, b)
