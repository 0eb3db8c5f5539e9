"""Norms with RoPE, on the branch, and with gates, beside stock Inductor."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.rows import add_rms_norm, both_backends, rms_norm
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


# The function and its width.
FORMS = {
    "q/k norm + RoPE": (rope, 2048),
    "norm + add + norm": (lambda x, residual, weight: add_rms_norm(rms_norm(x, weight), residual, weight), 2560),
    "norm + add": (lambda x, residual, weight: rms_norm(x, weight) + residual, 4096),
    "gate before": (lambda x, z, weight: rms_norm(x.float() * F.silu(z.float()), weight).to(x.dtype), 5120),
    "gate before, 8 groups": (grouped, 8192),
    "gate after": (lambda x, z, weight: (rms_norm(x, weight) * F.silu(z.float())).to(x.dtype), 128),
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
