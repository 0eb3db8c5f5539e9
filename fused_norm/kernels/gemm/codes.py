"""From quantized weights to 16 bits, exactly. A word is four bytes, eight INT4 codes, or two 16-bit numbers."""

import torch
from cutlass import Int32

from fused_norm.kernels.instructions import TYPE_NAMES
from fused_norm.kernels.tracing import ptx

_UNITS = {torch.float16: 0x64006400, torch.bfloat16: 0x43004300}  # 1024 and 128, whose last bit is worth 1
_MINUS_ONES = {torch.float16: 0xBC00BC00, torch.bfloat16: 0xBF80BF80}
_AND_OR = 0xEA  # (a & b) | c, as `lop3` spells it


def decoded_pair(word: Int32, half: int, codes: str, dtype: torch.dtype) -> Int32:
    """The two bytes in that half."""
    return _int8_pair(word, half, dtype) if codes == "int8" else _fp8_pair(word, half, codes, dtype)


def _int8_pair(word: Int32, half: int, dtype: torch.dtype) -> Int32:
    """Its seven low bits less its sign bit, each added to the same power of two by an `or`."""
    spread = ptx(f"prmt.b32 $0, $1, 0, {(0x4140, 0x4342)[half]};", Int32, word)
    low, sign = (_added_to_units(spread, mask, dtype) for mask in (0x007F007F, 0x00800080))
    return _fma(dtype, sign, _constant(_MINUS_ONES[dtype]), low)


def _fp8_pair(word: Int32, half: int, codes: str, dtype: torch.dtype) -> Int32:
    """No instruction leads to bf16, and moving the bits would lose NaN."""
    convert = f"mov.b32 {{p0, p1}}, $1; cvt.rn.f16x2.{codes.removeprefix('float8_')[:4]}x2 $0, p{half};"
    pair = ptx(f"{{ .reg .b16 p<2>; {convert} }}", Int32, word)
    if dtype == torch.float16:
        return pair
    widen = "mov.b32 {h0, h1}, $1; cvt.f32.f16 w0, h0; cvt.f32.f16 w1, h1; prmt.b32 $0, w0, w1, 0x7632;"
    return ptx(f"{{ .reg .b16 h<2>; .reg .b32 w<2>; {widen} }}", Int32, pair)


def scale_and_zero(word: Int32) -> tuple[Int32, Int32]:
    """Each twice in a word."""
    return ptx("prmt.b32 $0, $1, 0, 0x1010;", Int32, word), ptx("prmt.b32 $0, $1, 0, 0x3232;", Int32, word)


def decoded_int4(word: Int32, scale: Int32, zero: Int32) -> list[Int32]:
    """Four words of bf16, which lie 8 apart along K. They round as in PyTorch's kernel."""
    dtype, one, minus_136 = torch.bfloat16, _constant(0x3F803F80), _constant(0xC308C308)
    offset = (_added_to_units(word >> shift, 0x000F000F, dtype) for shift in range(0, 16, 4))
    return [_fma(dtype, _fma(dtype, each, one, minus_136), scale, zero) for each in offset]


def _added_to_units(word: Int32, mask: int, dtype: torch.dtype) -> Int32:
    return ptx(f"lop3.b32 $0, $1, {mask}, {_UNITS[dtype]}, {_AND_OR};", Int32, word)


def _fma(dtype: torch.dtype, a: Int32, b: Int32, c: Int32) -> Int32:
    return ptx(f"fma.rn.{TYPE_NAMES[dtype]}x2 $0, $1, $2, $3;", Int32, a, b, c)


def _constant(bits: int) -> Int32:
    return Int32(bits - (bits >> 31 << 32))
