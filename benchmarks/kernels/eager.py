"""The kernels without a compiler: the host time of a call, and `override_aten` beside ATen's own kernels."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import fused_norm
from benchmarks import card
from fused_norm.cli.timing import microseconds

CALLS, ROUNDS = 100, 9


def host_time(rows: int, width: int) -> dict:
    from quack.rmsnorm import rmsnorm_fwd

    x, residual = torch.randn(2, rows, width, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn_like(x[0])
    contenders = {
        "rms_norm": lambda: fused_norm.rms_norm(x, weight, 1e-6),
        "fused_add_rms_norm": lambda: fused_norm.fused_add_rms_norm(x, residual, weight, 1e-6),
        "QuACK": lambda: rmsnorm_fwd(x, weight),
        "QuACK with the add": lambda: rmsnorm_fwd(x, weight, residual=residual),
    }
    with card.exclusive():
        rounds = [{name: _wall_clock(fn) for name, fn in contenders.items()} for _ in range(1 + ROUNDS)]
    return {name: round(statistics.median(each[name] for each in rounds[1:]), 1) for name in contenders}


def override(rows: int, width: int) -> dict:
    """Each cell is ours over ATen's: in GPU time, and on the wall clock, where the host may be what limits it."""
    x, dy = torch.randn(2, rows, width, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn_like(x[0])

    def step() -> Any:
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(F.rms_norm(leaves[0], (width,), leaves[1]), leaves, dy)

    results, scopes = {}, {"aten": contextlib.nullcontext, "ours": fused_norm.override_aten}
    with card.exclusive():
        for name, fn in {"forward": lambda: F.rms_norm(x, (width,), weight), "with backward": step}.items():
            gpu, wall = {}, {}
            for side, scope in scopes.items():
                with scope():
                    gpu |= microseconds({side: fn}, [()], calls=8)
                    wall[side] = statistics.median(_wall_clock(fn) for _ in range(5))
            results[f"{name}, GPU"] = f"{gpu['ours']:.0f} / {gpu['aten']:.0f}"
            results[f"{name}, wall"] = f"{wall['ours']:.0f} / {wall['aten']:.0f}"
    return results


def _wall_clock(fn: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        fn()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / CALLS
