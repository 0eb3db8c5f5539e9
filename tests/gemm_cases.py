"""GEMM kernels that between them use every kind of operand, layout and tile shape."""

import torch

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.program.library import activation, activation_backward, add_norm, copy
from fused_norm.program.parts import deferred

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


def stage_one(stream=bf16):
    return deferred(add_norm(bf16, stream, stream, y=bf16, h=stream, has_coefficients=True)).program


def kept(name, dtype, gated):
    """An activation with the products that its backward needs."""
    program = activation(name, dtype, gated)
    loads = [number for number, step in enumerate(program.steps) if step.op == "load"]
    stores = program.stores + tuple(program.stores[0]._replace(step=load) for load in loads)
    return type(program)(program.operands, program.steps, stores)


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
    "gate_of_each_sample": (3, 32), "other_broadcasts": (1, 64), "masked": (1, 8),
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
