"""add + RMSNorm alone: beside the peers, and beside stock Inductor over many shapes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from benchmarks import card
from fused_norm.cli.timing import Contenders, microseconds

EPS = 1e-6


def rms_norm(h: Tensor, weight: Tensor) -> Tensor:
    wide = h.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(h.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rms_norm(h, weight), h


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return F.layer_norm(h, weight.shape, weight, weight), h


def plain_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight)


FORMS = {"add_rms": add_rms_norm, "add_layer": add_layer_norm, "rms": plain_rms_norm}


def both_backends(fn: Callable[..., Any], dynamic: bool | None = False) -> Contenders:
    backends = {"inductor": "inductor", "ours": fused_norm.fused_norm_backend}
    return {name: torch.compile(fn, backend=each, fullgraph=True, dynamic=dynamic) for name, each in backends.items()}


def input_sets(rows: int, width: int, dtype: torch.dtype = torch.bfloat16) -> tuple[list[tuple], int]:
    """Up to 16 sets or 400 MB of inputs, and how many calls to put in a graph."""
    count = max(2, min(16, 400_000_000 // (2 * rows * width * dtype.itemsize)))
    shapes = (rows, width), (rows, width), (width,)
    sets = [tuple(torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes) for _ in range(count)]
    return sets, count * (16 if rows * width < 2**20 else 2)


def beside_peers(rows: int, width: int) -> dict:
    from flashinfer.norm.kernels.fused_add_rmsnorm import fused_add_rmsnorm_cute as flashinfer
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward as liger
    from quack.rmsnorm import rmsnorm_fwd as quack

    peers: Contenders = {
        "quack": lambda x, residual, weight: quack(x, weight, residual=residual),
        "liger": lambda x, residual, weight: liger(x, residual, weight, EPS, 0.0, "llama"),
        "flashinfer": flashinfer,
        "flashinfer_pdl": lambda *inputs: flashinfer(*inputs, enable_pdl=True),
    }
    sets, calls = input_sets(rows, width)
    for peer in peers.values():  # they compile at their first call and tune nothing
        peer(*sets[0])
    with card.exclusive(), fused_norm.record() as report:
        times = microseconds(both_backends(add_rms_norm) | peers, sets, calls)
    best_peer = min(time for name, time in times.items() if name != "ours")
    return times | {"ours/best": round(times["ours"] / best_peer, 3), "fused": report.sites[0].fused}


def beside_stock(form: str, dtype: str, width: int) -> dict:
    """Speed-up over stock with default settings, at row counts from decode to prefill. `*` marks a declined site."""
    row_counts = {"1 row": 1, "64 rows": 64, "4M elements": 2**22 // width, "64M elements": 2**26 // width}
    results = {}
    for label, rows in row_counts.items():
        with card.exclusive(), fused_norm.record() as report:
            times = microseconds(both_backends(FORMS[form]), *input_sets(rows, width, getattr(torch, dtype)))
        results[label] = f"{times['inductor'] / times['ours']:.2f}{'' if report.sites[0].fused else '*'}"
    return results
