"""The GEMM kernels on both sides of a deferred LayerNorm."""

import torch

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.program.library import activation, add_norm, copy
from fused_norm.program.parts import deferred

bf16 = torch.bfloat16


def with_moments():
    return deferred(add_norm(bf16, bf16, bf16, bf16, y=bf16, h=bf16, centered=True)).program


CENTERING = {
    "qkv": (GemmSpec(bf16, 576, (576, 200, 72), copy(bf16), centers=True), GemmConfig(192)),
    "gelu": (GemmSpec(bf16, 768, (3072,), activation("gelu", bf16, False), centers=True), GemmConfig(256)),
    "gated": (GemmSpec(bf16, 64, (200,), activation("silu", bf16, True), 2, centers=True), GemmConfig(128, cluster=1)),
}
