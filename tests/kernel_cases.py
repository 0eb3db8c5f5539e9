"""Specs that between them take every path through the row kernel."""

import functools
import math
from dataclasses import replace

import torch

from fused_norm.kernels.heads.config import RopeSpec, Rotation
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.program.library import add_norm, input_gradient, norm_backward, with_rotation
from fused_norm.program.pointwise import POINTWISE
from fused_norm.program.recipe import name_of

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def spec(width, dtype=BF16, alignment=None, **changes):
    """Of add + RMSNorm, unless `changes` say otherwise."""
    operands = dict.fromkeys(("x", "y", "residual", "h", "weight"), dtype)
    return RowSpec(width, add_norm(**operands | changes), alignment or math.gcd(8, width))


def layer_spec(width, dtype=BF16, **changes):
    return spec(width, dtype, bias=dtype, centered=True, saves=("rstd", "mean"), has_coefficients=True, **changes)


def written(width, formula, operands, dtype=BF16):
    """`formula` takes a builder, eps and a step for each operand, and returns the steps to store.

    An operand is its kind of rows, and has no columns if that ends in a dot.
    """
    builder, loads = Builder(), []
    for kind in operands.split():
        index = builder.operand(Operand("int64", has_columns=False)) if kind == "indexed" else None
        loads.append(builder.load(Operand(name_of(dtype), kind.rstrip("."), not kind.endswith("."), index)))
    for step in formula(builder, builder.scalar(), *loads):
        builder.store(step, FP32 if builder.finish().is_statistic(step) else dtype)
    return RowSpec(width, builder.finish(), math.gcd(8, width))


def sandwich(b, eps, x, residual, first, second):
    branch = b.norm(x, eps, centered=False)
    h = b.step("add", b.step("mul", branch, first), residual)
    return (
        b.step("mul", norm := b.norm(h, eps, centered=False), second),
        h,
        b.step("rstd", branch),
        b.step("rstd", norm),
    )


def early_weight(b, eps, x, residual, weight):
    return b.norm(b.step("mul", h := b.step("add", x, residual), weight), eps, centered=True), h


def late_add(b, eps, x, residual):
    return [b.step("add", b.norm(x, eps, centered=True), residual)]


def gate_before(b, eps, x, z, weight):
    return [b.step("mul", b.norm(b.step("mul", x, b.step("silu", z)), eps, centered=False), weight)]


def modulated(b, eps, x, residual, gate, scale, shift):
    h = b.step("add", b.step("mul", x, gate), residual)
    return b.step("add", b.step("mul", b.norm(h, eps, centered=True), b.step("add", scale, eps)), shift), h


def two_norms(b, eps, x, y, residual):
    h = b.step("add", b.step("add", x, y), residual)
    return b.norm(h, eps, centered=True), b.norm(x, eps, centered=False), b.step("neg", h)


def every_op(b, eps, x, y):
    positive = b.step("add", b.step("abs", y), eps)
    values = [b.step(op, *(y, x, positive)[-row.arity :]) for op, row in POINTWISE.items()]
    return [b.norm(functools.reduce(functools.partial(b.step, "add"), values), eps, centered=False)]


def experts(width, count, looked_up):
    """A weighted sum of `count` rows, added to a residual and normalised."""
    b = Builder()
    index = b.operand(Operand("int64", has_columns=False, terms=count)) if looked_up else None
    kind = (
        Operand("bfloat16", "indexed", indexed_by=index, wraps=True) if looked_up else Operand("bfloat16", terms=count)
    )
    loads = b.load(kind), b.load(kind._replace(has_columns=False))
    h = b.load(Operand("bfloat16"))
    for term in range(count):
        h = b.step("add", h, b.step("mul", *(b.step("term", load, parameter=term) for load in loads)))
    for step in b.norm(h, b.scalar(), centered=False), h:
        b.store(step, BF16)
    return RowSpec(width, b.finish())


def rotated(row, head, distance, table_rows, tables="float32"):
    table = Operand(tables, table_rows, column_period=head % row.width)
    return replace(row, program=with_rotation(row.program, 0, [table] * 2, distance, "bfloat16"))


SPECS = {
    "one column": spec(1),
    "part of a warp": spec(128),
    "ragged part of a warp": layer_spec(100, HALF),
    "ragged warps": spec(576, saves=("rstd",)),
    "odd width": layer_spec(1023),
    "narrow and odd": layer_spec(15),
    "two-element vectors": spec(4096, HALF, alignment=2),
    "whole block": spec(4096),
    "several rows and warps": spec(448, residual=None, h=None, weight=None, eps_is_floor=True),
    "fp32": layer_spec(2880, FP32),
    "fp32 stream": spec(2048, residual=FP32, h=FP32, weight=FP32),
    "fp32 weight": spec(1152, h=None, weight=FP32),
    "cluster of 2": layer_spec(5120),
    "odd cluster": spec(12289, HALF),
    "cluster of 8": spec(65536),
    "large blocks": layer_spec(131072, FP32),
    "row in shared memory": layer_spec(458752),
    "rounded sum": spec(1152, rounds_sum=True),
    "sandwich": written(1152, sandwich, "each each none none"),
    "sandwich on a cluster": written(5376, sandwich, "each each none none", HALF),
    "sandwich in shared memory": written(147456, sandwich, "each each none none", FP32),
    "early weight on a cluster": written(5377, early_weight, "each each none", HALF),
    "late add": written(2048, late_add, "each each"),
    "gate before, in groups": written(520, gate_before, "each split periodic"),
    "modulated": written(1536, modulated, "each each grouped grouped grouped"),
    "a gate for each row, and one number": written(100, modulated, "each periodic each. none. grouped."),
    "eight experts": experts(2048, 8, looked_up=False),
    "experts that are looked up": experts(2880, 4, looked_up=True),
    "embedding": written(768, early_weight, "indexed periodic none"),
    "two norms": written(4096, two_norms, "each each each"),
    "two norms in shared memory": written(147456, two_norms, "each each each"),
    "RoPE of each head of a row": rotated(spec(5120, residual=None, h=None), 128, 64, "periodic"),
    "RoPE of neighbours, ragged": rotated(spec(1200), 40, 1, "each", "bfloat16"),
    "RoPE after LayerNorm": rotated(layer_spec(64, residual=None, h=None), 64, 16, "grouped"),
    "every op": written(256, every_op, "each each", FP32),
    "every op on one number a row": written(
        64, lambda b, eps, x, y, z: late_add(b, eps, z, b.step("tanh", b.step("div", x, y))), "each. none. each"
    ),
}


def activation_spec(width, activation="silu", gated=True):
    def formula(b, _, x, *factor):
        return [functools.reduce(functools.partial(b.step, "mul"), factor, b.step(activation, x))]

    return written(width, formula, "each each" if gated else "each")


# Each with the quantizers to run on it.
QUANT_SPECS = {
    "one block": (spec(16, h=None), ["nvfp4", "per token"]),
    "ragged part of a warp": (spec(96, h=None), ["nvfp4", "mxfp8 rceil, swizzled", "torchao per tensor"]),
    "odd width": (spec(1023, h=None), ["static", "torchao int8"]),
    "pairs": (spec(1040, h=None, alignment=2), ["nvfp4", "int8 per token"]),
    "ragged warps": (spec(2880, HALF, h=None), ["per 64, powers of two, transposed", "nvfp4, dynamic global scale"]),
    "fp32": (spec(1152, FP32, h=None), ["per 128", "nvfp4", "torchao training"]),
    "cluster of 2": (spec(7168, h=None, centered=True, bias=BF16), ["per token", "per 128", "torchao per tensor"]),
    "sum read back": (spec(5120, rounds_sum=True), ["torchao per tensor", "nvfp4, dynamic global scale"]),
    "cluster of 8": (spec(65536, h=None), ["torchao per row", "mxfp8 floor"]),
    "row in shared memory": (spec(147456, h=None), ["per token", "nvfp4"]),
    "gated": (activation_spec(14336), ["torchao per row", "per 128", "static", "nvfp4, dynamic global scale"]),
    "gated gelu": (activation_spec(6912, "gelu_tanh"), ["per token"]),
    "gated, in ragged blocks": (activation_spec(2880), ["nvfp4", "mxfp8 rceil, swizzled"]),
    "ungated, in blocks of two rows": (activation_spec(3072, "gelu", gated=False), ["per 128"]),
    "ungated": (activation_spec(320, "gelu", gated=False), ["mxfp4"]),
}


def backward_spec(width, dtype=BF16, **changes):
    dtypes = dict.fromkeys(("x", "dy", "dresidual", "weight", "dweight"), dtype) | changes
    return RowSpec(width, norm_backward(**dtypes), math.gcd(width, 8))


def layer_backward_spec(width, dtype=BF16, **changes):
    return backward_spec(width, dtype, dbias=dtype, centered=True, **changes)


def around_a_backward(width, stream, *kinds):
    """Three summands of dy, a factor on it and one on dx for each of `kinds`, two dtypes of dx, and each factor's total."""
    builder, statistic = Builder(), Operand("float32", has_columns=False)
    x, rstd, *summands = map(builder.load, (Operand(name_of(stream)), statistic, *[Operand("bfloat16")] * 3))
    dy, n = builder.step("add", builder.step("add", *summands[:2]), summands[2]), builder.step("mul", x, rstd)
    factors = [builder.load(Operand(*kind)) for kind in kinds]
    dx = input_gradient(builder.step, builder.step("mul", dy, factors[0]), n, rstd, centered=True)
    builder.store(dx, stream)
    builder.store(branch := functools.reduce(functools.partial(builder.step, "mul"), factors[1:], dx), HALF)
    has_groups = any(kind[1] == "grouped" for kind in kinds)
    builder.store(builder.step("group_sum" if has_groups else "column_sum", builder.step("mul", dy, n)), FP32)
    for total in dy, branch:
        builder.store(builder.step("column_sum", total), FP32)
    return RowSpec(width, builder.finish())


BACKWARD_PROGRAMS = {
    "dropout under autocast": around_a_backward(768, FP32, ("float32", "none"), ("bool", "each")),
    "adaLN": around_a_backward(1152, BF16, ("bfloat16", "grouped"), ("bfloat16", "grouped"), ("bool", "each", False)),
    "other broadcasts": around_a_backward(
        200, BF16, ("bfloat16", "periodic"), ("float16", "split"), ("float32", "none", False)
    ),
    "wide": around_a_backward(8192, BF16, ("bfloat16", "none"), ("bfloat16", "none")),
}
BACKWARD_SPECS = {
    "two columns": backward_spec(2),
    "heads": backward_spec(128, dresidual=None),
    "ragged part of a warp": layer_backward_spec(100, HALF),
    "ragged warps": backward_spec(576),
    "frozen weight": backward_spec(2048, dweight=None),
    "no weight": backward_spec(1152, weight=None, dweight=None, dresidual=None),
    "only a bias": layer_backward_spec(768, weight=None, dweight=None),
    "autocast": backward_spec(2880, FP32, dy=BF16),
    "whole block": backward_spec(4096),
    "two vectors a thread": backward_spec(7168),
    "cluster of 2": layer_backward_spec(9216, FP32),
    "ragged cluster": backward_spec(20490, HALF),
    "cluster of 8": backward_spec(65536),
}
BY_TMA = {name: BACKWARD_SPECS[name] for name in ("heads", "only a bias", "two vectors a thread", "cluster of 8")} | {
    "autocast": backward_spec(2048, FP32, dy=BF16)
}


ROPE_INTO_A_CACHE = RopeSpec(128, Rotation(64), BF16, BF16, BF16, BF16, count=3, positions="int64")
ROPE_SPECS = {
    "queries and keys": RopeSpec(128, Rotation(128), BF16, BF16, BF16, BF16, count=2),
    "training": RopeSpec(256, Rotation(256), BF16, FP32, FP32, FP32, count=2, save_rstd=True),
    "partial": RopeSpec(256, Rotation(64), HALF, HALF, HALF, HALF),
    "idle lanes": RopeSpec(96, Rotation(96, has_angle_per_pair=True), FP32, FP32, BF16, eps_is_floor=True),
    "interleaved": RopeSpec(512, Rotation(512, interleaved=True), BF16, BF16, FP32, BF16, count=2),
    "partial pairs": RopeSpec(80, Rotation(20, True, True), BF16, BF16, BF16, BF16, save_rstd=True),
    "no norm": RopeSpec(64, Rotation(64), BF16, BF16, BF16, count=2, normalises=False),
    "wide pairs": RopeSpec(16, Rotation(16, True, True), HALF, HALF, FP32),
}
