"""GEMM kernels that between them use every part, layout and tile shape."""

import torch

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
STAGE_ONE = dict(residual=bf16, output=bf16, sums_squares=True, gamma=bf16, stores_scaled=True)

CASES = {
    "plain": (GemmSpec(bf16, 1280, (512,), output=bf16), GemmConfig(256)),
    "tiny": (GemmSpec(fp16, 8, (8,), output=fp16), GemmConfig(128, cluster=1)),
    "by_columns": (GemmSpec(bf16, 200, (584,), False, output=bf16), GemmConfig(192)),
    "stage_one": (GemmSpec(bf16, 2048, (1024,), **STAGE_ONE), GemmConfig(256)),
    "stage_one_ragged": (GemmSpec(bf16, 520, (776,), has_alpha=True, bias=True, **STAGE_ONE), GemmConfig(192, cluster=1)),
    "fp32_stream": (
        GemmSpec(bf16, 256, (328,), False, **STAGE_ONE | dict(residual=fp32, output=fp32, gamma=fp32)),
        GemmConfig(128),
    ),
    "addend": (GemmSpec(fp16, 136, (264,), has_alpha=True, addend=True, sums_squares=True), GemmConfig(256)),
    "qkv": (GemmSpec(bf16, 576, (576, 200, 72), partials=3, has_alpha=True, bias=True, output=bf16), GemmConfig(192)),
    "silu_gated": (GemmSpec(bf16, 1024, (1000,), partials=4, activation="silu", gated=True, output=bf16), GemmConfig(256)),
    "gelu_gated": (
        GemmSpec(fp16, 192, (328,), False, partials=13, has_alpha=True, bias=True, activation="gelu", gated=True, output=fp16),
        GemmConfig(256),
    ),
    "tanh_gated": (
        GemmSpec(bf16, 320, (136,), partials=1, eps_is_floor=True, activation="gelu_tanh", gated=True, output=bf16),
        GemmConfig(128, cluster=1),
    ),
    "kept": (GemmSpec(bf16, 1024, (1000,), bias=True, activation="silu", gated=True, products=2, output=bf16), GemmConfig(256)),
    "kept_ungated": (GemmSpec(fp16, 72, (200,), activation="gelu", products=1, output=fp16), GemmConfig(192)),
    "silu_gradient": (GemmSpec(bf16, 1024, (1000,), False, gradient_of="silu", products=2, output=bf16), GemmConfig(192)),
    "tanh_gradient": (GemmSpec(bf16, 136, (384,), False, gradient_of="gelu_tanh", products=2, output=bf16), GemmConfig(192)),
    "gelu_gradient": (GemmSpec(fp16, 256, (264,), gradient_of="gelu", products=1, output=fp16), GemmConfig(128, cluster=1)),
    "two_activated": (
        GemmSpec(bf16, 64, (256, 128), reads_rstd=True, activation="gelu_tanh", output=bf16),
        GemmConfig(128),
    ),
}  # fmt: skip

# The same parts after the main loop for few rows, with depths that their clusters split unevenly.
SKINNY_TILINGS = {
    "plain": (8, 8), "tiny": (1, 8), "by_columns": (3, 16), "stage_one": (2, 64), "stage_one_ragged": (7, 32),
    "fp32_stream": (1, 64), "addend": (2, 16), "qkv": (4, 32), "silu_gated": (1, 32), "gelu_gated": (3, 64),
    "tanh_gated": (5, 8), "kept": (2, 16), "silu_gradient": (6, 64), "two_activated": (1, 16),
}  # fmt: skip
SKINNY_CASES = {
    f"skinny {name}": (CASES[name][0], GemmConfig(64 * CASES[name][0].weights_per_output, *tiling))
    for name, tiling in SKINNY_TILINGS.items()
}
