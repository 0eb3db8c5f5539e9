"""GEMM kernels that between them use every kind of operand, layout and tile shape."""

from dataclasses import replace

import torch

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.quantization import INT4, Quantization
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.program.library import activation, add_norm, copy
from fused_norm.program.parts import deferred, with_amax
from fused_norm.program.recipe import AMAX, E4M3, E5M2, TENSOR_AMAX, Encoding, Recipe, name_of

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


def stage_one(stream=bf16):
    return deferred(add_norm(bf16, stream, stream, y=bf16, h=stream, has_coefficients=True)).program


def kept(name, dtype, gated):
    """An activation with the products that its backward needs."""
    program = activation(name, dtype, gated)
    loads = [number for number, step in enumerate(program.steps) if step.op == "load"]
    stores = program.stores + tuple(program.stores[0]._replace(step=load) for load in loads)
    return type(program)(program.operands, program.steps, stores)


def activation_backward(name, dtype, gated):
    builder = Builder()
    dy, x, *factor = (builder.load(Operand(name_of(dtype))) for _ in range(2 + gated))
    dx = builder.step(f"{name}_backward", dy, x)
    builder.store(builder.step("mul", dx, *factor) if gated else dx, dtype)
    if gated:
        builder.store(builder.step("mul", dy, builder.step(name, x)), dtype)
    return builder.finish()


def dropped_and_added():
    builder = Builder()
    product, mask, residual = (builder.load(Operand(each)) for each in ("bfloat16", "bool", "float32"))
    builder.store(
        builder.step("add", builder.step("mul", builder.step("mul", mask, product), builder.scalar()), residual), fp32
    )
    return builder.finish()


def with_softmax(*partials):
    builder = Builder()
    builder.store(logits := builder.load(Operand("bfloat16")), bf16)
    for op in partials:
        builder.store(builder.step(op, logits), fp32)
    return builder.finish()


def masked():
    builder = Builder()
    product, mask = builder.load(Operand("bfloat16")), builder.load(Operand("bool", has_columns=False))
    builder.store(builder.step("where", mask, builder.scalar(), product), bf16)
    return builder.finish()


def chained(*steps):
    """From a product, each step's op with a further operand of the given rows, or with none."""
    builder = Builder()
    value = builder.load(Operand("bfloat16"))
    for op, *rows in steps:
        value = builder.step(op, value, *([builder.load(Operand("bfloat16", *rows))] if rows else []))
    builder.store(value, bf16)
    return builder.finish()


STATISTIC = deferred(add_norm(fp16, saves=("rstd",))).program

CASES = {
    "plain": (GemmSpec(bf16, 1280, (512,), copy(bf16)), GemmConfig(256)),
    "tiny": (GemmSpec(fp16, 8, (8,), copy(fp16)), GemmConfig(128, cluster=1)),
    "by_columns": (GemmSpec(bf16, 200, (584,), copy(bf16), k_major=False), GemmConfig(192)),
    "stage_one": (GemmSpec(bf16, 2048, (1024,), stage_one()), GemmConfig(256)),
    "stage_one_ragged": (GemmSpec(bf16, 520, (776,), stage_one(), has_alpha=True, bias=True), GemmConfig(192, cluster=1)),
    "fp32_stream": (GemmSpec(bf16, 256, (328,), stage_one(fp32), k_major=False), GemmConfig(128)),
    "addend": (GemmSpec(fp16, 136, (264,), STATISTIC, has_alpha=True, addend=True), GemmConfig(256)),
    "qkv": (GemmSpec(bf16, 576, (576, 200, 72), copy(bf16), partials=3, has_alpha=True, bias=True), GemmConfig(192)),
    "silu_gated": (GemmSpec(bf16, 1024, (1000,), activation("silu", bf16, True), 2, partials=4), GemmConfig(256)),
    "gelu_gated": (
        GemmSpec(fp16, 192, (328,), activation("gelu", fp16, True), 2, False, partials=13, has_alpha=True, bias=True),
        GemmConfig(256),
    ),
    "tanh_gated": (
        GemmSpec(bf16, 320, (136,), activation("gelu_tanh", bf16, True), 2, partials=1, eps_is_floor=True),
        GemmConfig(128, cluster=1),
    ),
    "kept": (GemmSpec(bf16, 1024, (1000,), kept("silu", bf16, True), 2, bias=True), GemmConfig(256)),
    "kept_ungated": (GemmSpec(fp16, 72, (200,), kept("gelu", fp16, False), reads_rstd=True), GemmConfig(192)),
    "silu_gradient": (GemmSpec(bf16, 1024, (1000,), activation_backward("silu", bf16, True), k_major=False), GemmConfig(192)),
    "tanh_gradient": (GemmSpec(bf16, 136, (384,), activation_backward("gelu_tanh", bf16, True), k_major=False), GemmConfig(192)),
    "gelu_gradient": (GemmSpec(fp16, 256, (264,), activation_backward("gelu", fp16, False)), GemmConfig(128, cluster=1)),
    "gate_of_each_sample": (GemmSpec(bf16, 768, (776,), chained(("mul", "grouped"), ("add", "each")), bias=True), GemmConfig(192)),
    "dropout": (GemmSpec(bf16, 768, (776,), dropped_and_added(), bias=True), GemmConfig(192)),
    "head": (GemmSpec(bf16, 1024, (2056,), with_softmax("powers")), GemmConfig(256)),
    "smoothed_head": (GemmSpec(bf16, 64, (200,), with_softmax("powers", "sum"), k_major=False, bias=True), GemmConfig(192)),
    "adapted_qkv": (GemmSpec(bf16, 576, (576, 200, 72), copy(bf16), bias=True, rank=16), GemmConfig(256)),
    "adapted_gated": (GemmSpec(bf16, 1024, (1000,), kept("silu", bf16, True), 2, rank=8), GemmConfig(256)),
    "deep_adapters": (GemmSpec(fp16, 200, (136,), activation("gelu", fp16, True), 2, False, rank=72), GemmConfig(128, cluster=1)),
    "masked": (GemmSpec(bf16, 64, (72,), masked()), GemmConfig(128, cluster=1)),
    "other_broadcasts": (
        GemmSpec(bf16, 128, (200,), chained(("add", "periodic"), ("mul", "each", False), ("relu",), ("sub", "split"), ("mul", "none", False))),
        GemmConfig(192),
    ),
}  # fmt: skip

# The same after the main loop for few rows, with a K that their clusters split unevenly.
SKINNY_TILINGS = {
    "plain": (8, 8), "tiny": (1, 8), "by_columns": (3, 16), "stage_one": (2, 64), "stage_one_ragged": (7, 32),
    "fp32_stream": (1, 64), "addend": (2, 16), "qkv": (4, 32), "silu_gated": (1, 32), "gelu_gated": (3, 64),
    "tanh_gated": (5, 8), "kept": (2, 16), "kept_ungated": (1, 16), "silu_gradient": (6, 64),
    "gate_of_each_sample": (3, 32), "other_broadcasts": (1, 64), "masked": (1, 8), "dropout": (2, 32),
}  # fmt: skip
SKINNY_CASES = {
    f"skinny {name}": (CASES[name][0], GemmConfig(64 * CASES[name][0].products, *tiling))
    for name, tiling in SKINNY_TILINGS.items()
}
# And stacked, for more rows.
STACKED_TILINGS = {
    "plain": (4, 128), "by_columns": (3, 64), "stage_one": (1, 128), "stage_one_ragged": (3, 96), "addend": (2, 128),
    "qkv": (1, 96), "silu_gated": (2, 64), "other_broadcasts": (2, 64),
}  # fmt: skip
SKINNY_CASES |= {
    f"stacked {name}": (CASES[name][0], GemmConfig(64 * CASES[name][0].products, *tiling, is_stacked=True))
    for name, tiling in STACKED_TILINGS.items()
}


def on_the_way_in(quantization, rows, k, dtype="bfloat16", leaf=AMAX):
    """With torchao's recipe."""
    largest = 127.5 if quantization.a == "int8" else 448.0
    scale = "cast", "float32", ("div", dtype, ("cast", dtype, leaf), largest)
    encoding = (
        Encoding(quantization.a, low=-128.0, high=127.0) if quantization.a == "int8" else Encoding(quantization.a)
    )
    recipe = Recipe(
        dtype, quantization.group or k, scale, True, encoding, ((scale, "rows" if leaf == AMAX else "scalar"),)
    )
    return replace(quantization, recipe=recipe, rows=rows)


def int4(group=128):
    return Quantization(INT4, "bfloat16", group=group)


def gated(k, n, **options):
    return GemmSpec(bf16, k, (n,), activation("silu", bf16, True), 2, **options)


FP8, INT8 = Quantization(E4M3, a=E4M3), Quantization("int8", a="int8")
BLOCKS = Quantization(E4M3, span=128, group=128, a=E4M3, promotes=True)
QKV = 576, 200, 72
QUANTIZED_CASES = {
    "fp8 weights": (GemmSpec(bf16, 1040, (776,), stage_one(), bias=True, quantization=Quantization(E4M3)), GemmConfig(64, 3, 8)),
    "e5m2 weights": (GemmSpec(fp16, 16, (8,), copy(fp16), quantization=Quantization(E5M2, "float16", span=0)), GemmConfig(64, 1, 32)),
    "int8 weights": (gated(4096, 1000, partials=4, quantization=Quantization("int8", "bfloat16")), GemmConfig(128, 1, 16)),
    "int8 weights in fp16": (GemmSpec(fp16, 576, QKV, copy(fp16), bias=True, quantization=Quantization("int8")), GemmConfig(64, 2, 64, True)),
    "fp8 weights, stacked": (GemmSpec(bf16, 2048, (200,), stage_one(), quantization=Quantization(E4M3)), GemmConfig(64, 1, 128, True)),
    "int8 weights, gated": (gated(2064, 200, partials=64, quantization=Quantization("int8")), GemmConfig(128, 1, 32)),
    "int8 weights, written out": (gated(1040, 1000, partials=4, quantization=Quantization("int8")), GemmConfig(256)),
    "fp8 weights, written out": (GemmSpec(fp16, 48, QKV, copy(fp16), quantization=Quantization(E4M3, span=0)), GemmConfig(192)),
    "int4": (GemmSpec(bf16, 8192, (512,), stage_one(), quantization=int4()), GemmConfig(64, 2, 8)),
    "int4 by 32": (GemmSpec(bf16, 584, QKV, copy(bf16), partials=3, bias=True, quantization=int4(32)), GemmConfig(64, 2, 32)),
    "int4 by 64": (gated(640, 328, quantization=int4(64)), GemmConfig(128, 4, 64, True)),
    "int4 by 256": (gated(1280, 136, partials=13, quantization=int4(256)), GemmConfig(128, 3, 16)),
    "int4, written out": (GemmSpec(bf16, 1160, QKV, copy(bf16), quantization=int4(32)), GemmConfig(192)),
    "fp8": (GemmSpec(bf16, 2048, (1024,), stage_one(), quantization=FP8), GemmConfig(256)),
    "fp8 gated": (gated(1040, 1000, quantization=FP8), GemmConfig(256)),
    "fp8 gated, with amax": (GemmSpec(bf16, 1040, (1000,), with_amax(activation("silu", bf16, True), 0), 2, quantization=FP8), GemmConfig(256)),
    "fp8 qkv": (GemmSpec(fp16, 576, QKV, copy(fp16), bias=True, quantization=replace(FP8, a=E5M2, span=0)), GemmConfig(192)),
    "fp8 promoted": (GemmSpec(bf16, 1040, (776,), stage_one(), quantization=replace(FP8, promotes=True)), GemmConfig(128)),
    "int8": (GemmSpec(bf16, 1040, (776,), stage_one(), quantization=INT8), GemmConfig(192)),
    "blocks": (gated(640, 328, bias=True, quantization=BLOCKS), GemmConfig(128)),
    "blocks qkv": (GemmSpec(bf16, 384, QKV, copy(bf16), quantization=BLOCKS), GemmConfig(128)),
    "skinny fp8": (GemmSpec(bf16, 1040, QKV, copy(bf16), bias=True, quantization=FP8), GemmConfig(64, 3, 32)),
    "skinny int8": (gated(2048, 1000, quantization=INT8), GemmConfig(128, 2, 16)),
    "stacked blocks": (gated(640, 328, quantization=BLOCKS), GemmConfig(128, 2, 64, True)),
    "fp8 on the way in": (gated(4096, 1000, partials=64, quantization=on_the_way_in(FP8, 1, 4096)), GemmConfig(128, 1, 8)),
    "int8 on the way in": (GemmSpec(bf16, 1040, (776,), stage_one(), quantization=on_the_way_in(INT8, 3, 1040)), GemmConfig(64, 4, 8)),
    "one scale on the way in": (
        GemmSpec(fp16, 592, QKV, copy(fp16), partials=3, bias=True, quantization=on_the_way_in(replace(FP8, span=0), 4, 592, "float16", TENSOR_AMAX)),
        GemmConfig(64, 2, 8),
    ),
    "blocks on the way in": (gated(1408, 328, partials=5, quantization=on_the_way_in(BLOCKS, 2, 1408)), GemmConfig(128, 3, 8)),
}  # fmt: skip
