"""Norms with RoPE, and with other work around them, beside stock Inductor."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.kernels.rows import add_rms_norm, both_backends, rms_norm
from fused_norm.cli.timing import microseconds

TOKENS, HEAD = (8, 512, 16384), 128


def rope(q: Tensor, k: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    cos, sin = k[:, None, -2 * HEAD :].chunk(2, -1)  # any values will do

    def rotated(x: Tensor) -> Tensor:
        y = rms_norm(x.unflatten(-1, (-1, HEAD)), weight[:HEAD])
        return y * cos + torch.cat([-y[..., HEAD // 2 :], y[..., : HEAD // 2]], -1) * sin

    return rotated(q), rotated(k[:, : k.shape[1] // 2])


def grouped(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    gated = (x.float() * F.silu(z.float())).unflatten(-1, (8, -1))
    return weight * F.rms_norm(gated, gated.shape[-1:], eps=1e-6).flatten(-2).to(x.dtype)


def layer_scale(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = residual + x * weight
    return F.layer_norm(h, weight.shape, weight, weight), h


def modulated(x: Tensor, residual: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    """Four samples, whose gates are any rows."""
    x, residual = x.unflatten(0, (4, -1)), residual.unflatten(0, (4, -1))
    h = residual + x * x[:, :1]
    return F.layer_norm(h, h.shape[-1:]) * (1 + x[:, 1:2]) + residual[:, :1], h


def parallel(x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    (attention, mlp), width = z.chunk(2, -1), len(weight) // 2
    h = x[:, :width] + attention + mlp
    return *(F.layer_norm(h, (width,), each, each) for each in weight.chunk(2)), h


# The function and its width.
FORMS = {
    "q/k norm + RoPE": (rope, 2048),
    "norm + add + norm": (lambda x, residual, weight: add_rms_norm(rms_norm(x, weight), residual, weight), 2560),
    "norm + add": (lambda x, residual, weight: rms_norm(x, weight) + residual, 4096),
    "gate before": (lambda x, z, weight: rms_norm(x.float() * F.silu(z.float()), weight).to(x.dtype), 5120),
    "gate before, 8 groups": (grouped, 8192),
    "gate after": (lambda x, z, weight: (rms_norm(x, weight) * F.silu(z.float())).to(x.dtype), 128),
    "LayerScale + add + LayerNorm": (layer_scale, 768),
    "gate + add + LayerNorm + adaLN": (modulated, 3072),
    "three terms + two LayerNorms": (parallel, 8192),
    "LayerNorm + GELU": (lambda x, _, weight: F.gelu(F.layer_norm(x, weight.shape, weight, weight)), 1024),
}


def beside_stock(form: str) -> dict:
    (fn, width), results = FORMS[form], {}
    contenders = both_backends(fn)
    with card.exclusive(), fused_norm.record() as report:
        for tokens in TOKENS:
            rows = tokens * 32 if width == HEAD else tokens  # a norm of each head
            shapes = (rows, width), (rows, width), (width,)
            sets = [tuple(torch.randn(each, device="cuda", dtype=torch.bfloat16) for each in shapes) for _ in range(4)]
            times = microseconds(contenders, sets, calls=8 if tokens == TOKENS[-1] else 64, rounds=15)
            results |= {f"{tokens}": times["ours"], f"{tokens} speed-up": round(times["inductor"] / times["ours"], 2)}
    return results | {"fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}"}
