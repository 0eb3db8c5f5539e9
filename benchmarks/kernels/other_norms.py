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


def rope_of_a_projection(x: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    """As in OLMo2, whose norm spans all the heads."""
    y, (cos, sin) = rms_norm(x, weight).unflatten(-1, (-1, HEAD)), other[:, None, : 2 * HEAD].chunk(2, -1)
    return y * cos + torch.cat([-y[..., HEAD // 2 :], y[..., : HEAD // 2]], -1) * sin


def rope_by_assignment(x: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    """As in Wan."""
    y, (cos, sin) = rms_norm(x, weight).unflatten(-1, (-1, HEAD)), other[:, None, : 2 * HEAD].chunk(2, -1)
    (a, b), cos, sin, result = y.unflatten(-1, (-1, 2)).unbind(-1), cos[..., ::2], sin[..., 1::2], torch.empty_like(y)
    result[..., ::2], result[..., 1::2] = a * cos - b * sin, a * sin + b * cos
    return result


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


def modulated_from_a_table(x: Tensor, residual: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    x, residual = x.unflatten(0, (2, -1)), residual.unflatten(0, (2, -1))
    gate, scale, shift = (x[0, :3] + residual[:, :3]).chunk(3, 1)
    h = residual + x * gate
    return F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift, h


def joined(text: Tensor, image: Tensor, weight: Tensor) -> Tensor:
    """The heads of two samples."""
    parts = (x.view(2, -1, x.shape[1] // HEAD, HEAD) for x in (text[: len(text) // 4], image))
    return torch.cat([rms_norm(x, weight[:HEAD]) for x in parts], 1)


def joined_and_rotated(text: Tensor, image: Tensor, weight: Tensor) -> Tensor:
    y = joined(text, image, weight)
    cos, sin = text[: y.shape[1], None, : 2 * HEAD].chunk(2, -1)
    return y * cos + torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2) * sin


def complex_rope(x: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    y = rms_norm(x.unflatten(-1, (-1, HEAD)), weight[:HEAD])
    angles, pairs = (torch.view_as_complex(each.float().unflatten(-1, (-1, 2))) for each in (other[:, None, :HEAD], y))
    return torch.view_as_real(pairs * angles).flatten(-2).to(x.dtype)


def after_convolution(x: Tensor, other: Tensor, weight: Tensor) -> Tensor:
    image, kernel = x.view(-1, 2, 4, len(weight)).permute(0, 3, 1, 2), other[0, :, None, None, None]
    return F.layer_norm(F.conv2d(image, kernel, weight, groups=len(weight)).permute(0, 2, 3, 1), weight.shape, weight)


def transposed(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = residual + x.view(x.shape[::-1]).T
    return F.layer_norm(h, weight.shape, weight, weight), h


# The function and its width.
FORMS = {
    "q/k norm + RoPE": (rope, 2048),
    "norm of all heads + RoPE": (rope_of_a_projection, 4096),
    "norm of all heads + RoPE by assignment": (rope_by_assignment, 5120),
    "norm + add + norm": (lambda x, residual, weight: add_rms_norm(rms_norm(x, weight), residual, weight), 2560),
    "norm + add": (lambda x, residual, weight: rms_norm(x, weight) + residual, 4096),
    "gate before": (lambda x, z, weight: rms_norm(x.float() * F.silu(z.float()), weight).to(x.dtype), 5120),
    "gate before, 8 groups": (grouped, 8192),
    "gate after": (lambda x, z, weight: (rms_norm(x, weight) * F.silu(z.float())).to(x.dtype), 128),
    "LayerScale + add + LayerNorm": (layer_scale, 768),
    "gate + add + LayerNorm + adaLN": (modulated, 3072),
    "three terms + two LayerNorms": (parallel, 8192),
    "LayerNorm + GELU": (lambda x, _, weight: F.gelu(F.layer_norm(x, weight.shape, weight, weight)), 1024),
    "gate + add + LayerNorm + adaLN cut from a sum": (modulated_from_a_table, 3072),
    "two norms of heads + cat": (joined, 1536),
    "two norms of heads + cat + RoPE": (joined_and_rotated, 3072),
    "norm of heads + complex RoPE": (complex_rope, 3072),
    "convolution + bias + LayerNorm": (after_convolution, 384),
    "transposed add + LayerNorm": (transposed, 2048),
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
