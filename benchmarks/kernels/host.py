"""Host time of a graph with eight add+norm sites, run without CUDA graphs."""

import statistics
import time

import torch
from torch import Tensor

import fused_norm
from benchmarks.kernels.rows import add_rms_norm, both_backends

CALLS, ROUNDS = 200, 9


def eight_sites(rows: int, width: int) -> dict:
    x, residual = torch.randn(2, rows, width, device="cuda", dtype=torch.bfloat16)
    weight, projection = torch.randn_like(x[0]), 0.01 * torch.randn(64, width, device="cuda", dtype=torch.bfloat16)

    def layers(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(8):
            x, residual = add_rms_norm(x, residual, weight)
            x = x[:, :64] @ projection
        return x, residual

    contenders = both_backends(layers)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with fused_norm.record() as report:
        for _ in range(1 + ROUNDS):
            for name, fn in contenders.items():
                start = time.perf_counter()
                for _ in range(CALLS):
                    fn(x, residual)
                torch.cuda.synchronize()
                samples[name].append((time.perf_counter() - start) * 1e6 / CALLS)
    times = {name: round(statistics.median(each[1:]), 1) for name, each in samples.items()}
    ratio = round(times["ours"] / times["inductor"], 3)
    return times | {"ours/inductor": ratio, "fused": sum(site.fused for site in report.sites)}
