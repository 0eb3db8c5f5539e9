"""Our pass's share of a cold compile."""

import time
from typing import Any
from unittest import mock

import torch
from torch._dynamo.callback import callback_handler

import fused_norm
from benchmarks import card
from benchmarks.jobs.decoders import VOCABULARY, build, prepare
from fused_norm.kernels import cache
from fused_norm.passes import fusion, hook


def pass_share(layers: int, rows: int) -> dict:
    """Importing the DSL and building kernels are counted apart: they do not grow with the model."""
    prepare("smollm2-135m")
    spent, marks = [], []
    callback_handler.register_start_callback(lambda _: marks.append(time.perf_counter()))
    callback_handler.register_end_callback(lambda _: marks.append(time.perf_counter()))

    def timed(owner: Any, name: str) -> Any:
        original = getattr(owner, name)

        def wrapper(*args: Any) -> Any:
            start = time.perf_counter() - cache.counters.seconds
            result = original(*args)
            spent.append(time.perf_counter() - cache.counters.seconds - start)
            return result

        return mock.patch.object(owner, name, wrapper)

    with (
        card.exclusive(),
        timed(fusion.FusionPass, "__call__"),
        timed(fusion.FusionPass, "uuid"),
        timed(hook, "Origins"),
        torch._inductor.utils.fresh_cache(),
        torch.no_grad(),
        fused_norm.record() as report,
    ):
        model, tokens = (
            build("smollm2-135m", layers, "cuda"),
            torch.randint(VOCABULARY, (rows // 128, 128), device="cuda"),
        )
        torch.compile(model, backend=fused_norm.fused_norm_backend, fullgraph=True)(tokens)
    total = marks[1] - marks[0]
    return {
        "compile s": round(total, 1),
        "pass s": round(sum(spent), 3),
        "pass %": round(100 * sum(spent) / total, 2),
        "DSL s": round(cache.counters.seconds, 2),
        "fused": sum(site.fused for site in report.sites),
    }
