"""Seconds from `torch.compile` to Llama 1B's first result, in a new process with empty caches."""

import os
import subprocess
import sys
import tempfile
import time

import torch

import fused_norm
from benchmarks.jobs import steps

_CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FUSED_NORM_CACHE_DIR"


def beside_stock(job: str) -> dict:
    seconds = {side: _in_a_new_process(side, job) for side in ("inductor", "ours")}
    return seconds | {"ours/inductor": round(seconds["ours"] / seconds["inductor"], 2)}


def _in_a_new_process(side: str, job: str) -> float:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | {name: f"{folder}/{name}" for name in _CACHES}
        environment.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
        printed = subprocess.check_output([sys.executable, "-m", __name__, side, job], env=environment, text=True)
    return float(printed.split()[-1])


def _first_result(side: str, job: str) -> float:
    trains = job == "training step"
    model, ids = steps.language_model("llama-1b", 16).train(trains), steps.tokens(2 if trains else 4, 2048)
    if job == "dynamic prompt":
        torch._dynamo.mark_dynamic(ids, 1)
    start = time.perf_counter()
    compiled = torch.compile(model, backend=fused_norm.fused_norm_backend if side == "ours" else side)
    if trains:
        compiled(ids, labels=ids, use_cache=False).loss.backward()
    else:
        torch.no_grad()(compiled)(ids, use_cache=False, logits_to_keep=1)
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 1)


if __name__ == "__main__":
    print(_first_result(*sys.argv[1:]))
