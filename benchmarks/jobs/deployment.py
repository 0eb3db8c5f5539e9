"""Llama 1B away from the usual path: on a GPU that the cost rule was not fitted to, and as an AOTInductor package."""

import contextlib
import copy
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import fused_norm
from benchmarks import card
from benchmarks.jobs import steps
from benchmarks.jobs.decoders import prepare
from fused_norm.cli.timing import microseconds
from fused_norm.kernels.chips import CHIPS
from fused_norm.planning import cost_rule
from fused_norm.tuning import table
from fused_norm.tuning.tuned_costs import TunedCosts


class _WithCacheAsInputs(torch.nn.Module):
    """Export takes tensors alone."""

    def __init__(self, step: steps.Step) -> None:
        super().__init__()
        names = "keys", "values", "cumulative_length"
        self.step = step
        self.inputs = *step.inputs, [{name: getattr(layer, name) for name in names} for layer in step.cache.layers]

    def forward(self, token: torch.Tensor, position: torch.Tensor, cached: list[dict]) -> torch.Tensor:
        layers = list(map(copy.copy, self.step.cache.layers))
        for layer, tensors in zip(layers, cached, strict=True):
            vars(layer).update(tensors)
        return self.step(token, position, transformers.Cache(layers=layers))


def _job(name: str) -> Any:
    if name == "step":
        return steps.Step(steps.language_model("llama-1b", 16), 1, 512, 1024)
    return steps.Prompt(steps.language_model("llama-1b", 4), 4, 2048)


@contextlib.contextmanager
def _posing_as(chip: str) -> Iterator[list[float]]:
    """With that chip's limits and an empty table. It gives the seconds of each check."""
    seconds, check = [], TunedCosts._new_entry

    def timed(*arguments: Any) -> Any:
        start, entry = time.perf_counter(), check(*arguments)
        seconds.append(time.perf_counter() - start)
        return entry

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(CHIPS, sm_90=replace(CHIPS[chip], name="sm_90", arch=CHIPS["sm_90"].arch)),
        mock.patch.object(cost_rule, "is_fitted_to", lambda _: False),
        mock.patch.object(table, "folder", lambda: Path(folder)),
        mock.patch.object(TunedCosts, "_new_entry", timed),
        torch._inductor.config.patch(fx_graph_cache=False),  # whose key has the real GPU
    ):
        yield seconds


@torch.no_grad()
def posing(chip: str, name: str) -> dict:
    """Beside stock, or as an unknown Hopper beside the fitted choice."""
    prepare("llama-1b")
    with card.exclusive():
        job, other = _job(name), fused_norm.fused_norm_backend if chip == "sm_90" else "inductor"
        contenders = {"other": torch.compile(lambda *inputs: job(*inputs), backend=other, dynamic=False)}
        contenders["posing"] = torch.compile(job, backend=fused_norm.fused_norm_backend, dynamic=False)
        with _posing_as(chip) as seconds, fused_norm.record() as report:
            contenders["posing"](*job.inputs)
        times = microseconds(contenders, [job.inputs], calls=2, rounds=21)
    return times | {
        "other/posing": round(times["other"] / times["posing"], 3),
        "checks": len(seconds),
        "their seconds": round(sum(seconds), 1),
        "fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}",
    }


@torch.no_grad()
def packaged(name: str) -> dict:
    prepare("llama-1b")
    job = _job(name)
    exported = _WithCacheAsInputs(job) if name == "step" else job
    with tempfile.TemporaryDirectory() as folder, fused_norm.record() as report:
        program, path = torch.export.export(exported, exported.inputs), f"{folder}/job.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs={"fused_norm": True})
        package = torch._inductor.aoti_load_package(path, run_single_threaded=True)  # or it cannot be captured
    with card.exclusive():
        compiled = torch.compile(job, backend=fused_norm.fused_norm_backend, dynamic=False)
        contenders = {"compiled": partial(compiled, *job.inputs), "package": partial(package, *exported.inputs)}
        difference = (contenders["package"]().float() - (logits := contenders["compiled"]().float())).norm()
        times = microseconds(contenders, [()], calls=2, rounds=21)
    return times | {
        "package/compiled": round(times["package"] / times["compiled"], 3),
        "difference of logits": round((difference / logits.norm()).item(), 5),
        "fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}",
    }
