"""From scaled fp32 values to packed codes."""

from collections.abc import Callable, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from fused_norm.kernels.rows.scale_terms import rounded_vector
from fused_norm.kernels.tracing import largest, ptx, scalars_of, select, smallest, vector_of
from fused_norm.program.recipe import E4M3, E5M2, Encoding

_UNITS = 2.0**23  # a sum with this is rounded to an integer, which lies in its lowest bits


def encode(encoding: Encoding, scaled: Sequence[Float32], may_be_nan: bool, converts_e2m1: bool) -> list[Int32]:
    """Words of codes, the first value in the lowest bits. A word that is not filled ends in zeros."""
    values = scalars_of(rounded_vector(vector_of(scaled), encoding.precision))
    if encoding.low is not None:
        values = [largest(value, Float32(encoding.low)) for value in values]
    if encoding.high is not None:
        values = [smallest(value, Float32(encoding.high)) for value in values]
    if encoding.name == "e2m1" and may_be_nan:
        values = [select(value != value, Float32(encoding.nan_as), value) for value in values]

    words: dict[str, Callable[[Sequence[Float32]], Int32]] = {
        E4M3: lambda four: _fp8_word("e4m3", four),
        E5M2: lambda four: _fp8_word("e5m2", four),
        "int8": lambda four: _int8_word("rzi" if encoding.truncates else "rni", four),
        "e2m1": _e2m1_word if converts_e2m1 else _e2m1_word_in_software,
    }
    count = 32 // encoding.bits
    values += [Float32(0.0)] * (-len(values) % count)
    return [words[encoding.name](values[start : start + count]) for start in range(0, len(values), count)]


def _fp8_word(name: str, values: Sequence[Float32]) -> Int32:
    convert = f"cvt.rn.satfinite.{name}x2.f32"
    body = f"{convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}};"
    return ptx(f"{{ .reg .b16 low, high; {body} }}", Int32, *values)


def _int8_word(rounding: str, values: Sequence[Float32]) -> Int32:
    """What no clamp keeps in range wraps around, as in eager."""
    integers = [ptx(f"cvt.{rounding}.s32.f32 $0, $1;", Int32, value) for value in values]
    halves = [ptx("prmt.b32 $0, $1, $2, 0x0040;", Int32, *integers[start : start + 2]) for start in (0, 2)]
    return ptx("prmt.b32 $0, $1, $2, 0x5410;", Int32, *halves)


def _e2m1_word(values: Sequence[Float32]) -> Int32:
    pairs = " ".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    return ptx(f"{{ .reg .b8 b<4>; {pairs} mov.b32 $0, {{b0, b1, b2, b3}}; }}", Int32, *values)


def _e2m1_word_in_software(values: Sequence[Float32]) -> Int32:
    """Over the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4, 6 the code is min(2x, x + 2, x / 2 + 4, 7), and between them it is
    that rounded to even."""
    magnitudes, signs = Int32(0), Int32(0)
    for value in reversed(values):
        x = cute.math.absf(value)
        below_two, below_four = cute.math.fma(x, Float32(2), Float32(_UNITS)), x + (_UNITS + 2)
        # From 4 on, x / 8 + 1 / 4 is exact, and it saturates at 6.
        above = cute.math.fma(ptx("fma.rn.sat.f32 $0, $1, 0.125, 0.25;", Float32, x), Float32(4), Float32(_UNITS + 3))
        magnitudes = magnitudes * 16 + smallest(smallest(below_two, below_four), above).bitcast(Int32)
        signs = ptx("shf.l.wrap.b32 $0, $1, $2, 4;", Int32, value.bitcast(Int32), signs)
    # Of the eight copies of _UNITS's own bits, two are not shifted out.
    return magnitudes + 0x05000000 | signs & -0x77777778
