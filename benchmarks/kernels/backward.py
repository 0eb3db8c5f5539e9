"""add + RMSNorm, forward and backward: beside stock Inductor, QuACK, Liger and the memory floor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.kernels.quant import BYTES_A_MICROSECOND
from benchmarks.kernels.rows import EPS, add_rms_norm, both_backends, input_sets
from fused_norm.cli.timing import Contenders, microseconds


def step(fn: Callable[..., Any], x: Tensor, residual: Tensor, weight: Tensor, dy: Tensor, dh: Tensor) -> Any:
    leaves = [each.detach().requires_grad_() for each in (x, residual, weight)]
    return torch.autograd.grad(fn(*leaves), leaves, (dy, dh))


def beside_peers(rows: int, width: int) -> dict:
    """The floor is eight passes over bf16 rows."""
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from quack.rmsnorm import rmsnorm

    peers: Contenders = {
        "quack": lambda x, residual, weight: rmsnorm(x, weight, residual=residual, prenorm=True),
        "liger": lambda *inputs: LigerFusedAddRMSNormFunction.apply(*inputs, EPS),
    }
    sets, calls = input_sets(rows, width)
    sets = [(*inputs, torch.randn_like(inputs[0]), torch.randn_like(inputs[0])) for inputs in sets]
    for peer in peers.values():  # they compile at their first call
        step(peer, *sets[0])
    with card.exclusive(), fused_norm.record() as report:
        contenders = {name: partial(step, fn) for name, fn in (both_backends(add_rms_norm) | peers).items()}
        times = microseconds(contenders, sets, calls, rounds=15)
    assert "backward" in report.sites[0].absorbed, report
    floor = 16 * rows * width / BYTES_A_MICROSECOND
    return times | {
        "ours/floor": round(times["ours"] / floor, 3),
        "speed-up": round(times["inductor"] / times["ours"], 2),
    }
