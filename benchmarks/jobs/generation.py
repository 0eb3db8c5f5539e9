"""A pretrained model through transformers' own `generate`, with a static KV cache and CUDA graphs."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import fused_norm
from benchmarks import card

PROMPT, TOKENS, ROUNDS = "The sky is blue because", 128, 7


@torch.no_grad()
def beside_stock(checkpoint: str) -> dict:
    torch._inductor.config.compile_threads = 4
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoint)(PROMPT, return_tensors="pt").input_ids.cuda()
    eager = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda().eval()
    models = {"inductor": copy.deepcopy(eager), "fused_norm": copy.deepcopy(eager)}

    def generate(backend: str, **options: Any) -> Any:
        options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
        config = transformers.CompileConfig(backend=backend, mode="reduce-overhead", fullgraph=True)
        return models[backend].generate(prompt, cache_implementation="static", compile_config=config, **options)

    def tokens_a_second(backend: str) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(backend)
        torch.cuda.synchronize()
        return TOKENS / (time.perf_counter() - start)

    with card.exclusive():
        with fused_norm.record() as report:
            for backend in [*models] * 2:
                generate(backend)
        with torch.compiler.set_stance("fail_on_recompile"):
            rounds = [{backend: tokens_a_second(backend) for backend in models} for _ in range(ROUNDS)]
            replays = {f"{each} graph µs": _graph_microseconds(partial(generate, each)) for each in models}
            outputs = {each: generate(each, output_logits=True, return_dict_in_generate=True) for each in models}
        exact = copy.deepcopy(eager).double()
        errors = {
            f"{backend} error/eager's": _error_over_eagers(output, eager, exact) for backend, output in outputs.items()
        }
    speeds = {backend: statistics.median(each[backend] for each in rounds) for backend in models}
    return {
        **{f"{backend} tokens/s": round(speed, 1) for backend, speed in speeds.items()},
        "speed-up": round(speeds["fused_norm"] / speeds["inductor"], 3),
        **replays,
        **errors,
        "fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}",
    }


def _graph_microseconds(generate: Callable[[], Any]) -> int:
    """The GPU's median time in the compiled step's CUDA graph. The rest of a token's time is transformers' own loop."""
    spans, replay = [], torch.cuda.CUDAGraph.replay

    def timed_replay(graph: torch.cuda.CUDAGraph) -> None:
        spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        spans[-1][0].record()
        replay(graph)
        spans[-1][1].record()

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
        generate()
    torch.cuda.synchronize()
    return round(1000 * statistics.median(start.elapsed_time(end) for start, end in spans))


def _error_over_eagers(output: Any, eager: Any, exact: Any) -> float:
    """Of the logits against float64's, on the tokens that this run chose."""

    def logits_of(model: Any) -> Tensor:
        return model(output.sequences[:, :-1], use_cache=False).logits[0, -TOKENS:].double()

    truth = logits_of(exact)
    return round(((torch.cat(output.logits) - truth).norm() / (logits_of(eager) - truth).norm()).item(), 3)
