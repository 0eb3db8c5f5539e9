"""Whole calls of transformers' `generate`, by the wall clock, and a pretrained model's error over a long answer."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.jobs.steps import floor, language_model, tokens

PROMPT, NEW, ROUNDS = 128, 128, 5
_SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.1}


@torch.no_grad()
def beside_stock(architecture: str, layers: int) -> dict:
    """Microseconds for each new token, the prompt included."""
    torch._inductor.config.compile_threads = 4
    with card.exclusive():
        model = language_model(architecture, layers)
        theirs = partial(model.generate, tokens(1, PROMPT), min_new_tokens=NEW, max_new_tokens=NEW, do_sample=False)
        ours = partial(theirs, custom_generate=fused_norm.generate)
        compiling = transformers.CompileConfig(backend="inductor", mode="reduce-overhead", fullgraph=True)
        calls = {
            "ours": ours,
            "ours, sampling": partial(ours, **_SAMPLING),
            "inductor in our loop": partial(ours, backend="inductor"),
            "inductor in their loop": partial(theirs, cache_implementation="static", compile_config=compiling),
        }
        for call in [*calls.values()] * 2:
            call()
    times, least = wall_microseconds(calls), floor(model, 1, PROMPT + NEW // 2)
    return times | {
        "floor": least,
        "floor/ours": round(least / times["ours"], 3),
        "transformers": transformers.__version__,
    }


def wall_microseconds(calls: dict[str, Callable[[], Tensor]]) -> dict[str, int]:
    def seconds(call: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        call().cpu()
        return time.perf_counter() - start

    with card.exclusive(), torch.compiler.set_stance("fail_on_recompile"):
        rounds = {name: [seconds(call) for _ in range(ROUNDS)] for name, call in calls.items()}
    return {name: round(statistics.median(each) * 1e6 / NEW) for name, each in rounds.items()}


@torch.no_grad()
def error_over_eagers(checkpoint: str, count: int) -> dict:
    """Of the logits against float64's, on the tokens that our loop chose."""
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoint)("The sky is blue because", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda().eval()
    logits: list[Tensor] = []

    def keep_and_sample(_: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores)
        return scores - torch.empty_like(scores).exponential_().log()

    options: dict[str, Any] = {"max_new_tokens": count, "eos_token_id": None, "logits_processor": [keep_and_sample]}
    torch.manual_seed(0)
    with card.exclusive():
        chosen = model.generate(
            prompt.input_ids.cuda(), do_sample=False, custom_generate=fused_norm.generate, **options
        )
        eager, exact = (
            each(chosen[:, :-1]).logits[0, -len(logits) :] for each in (model, copy.deepcopy(model).double())
        )
    ours, theirs = ((each - exact).square().sum(1) for each in (torch.cat(logits), eager))
    ratios = {"all": slice(None), "the last 128": slice(-128, None)}
    return {"tokens": len(logits)} | {
        name: round((ours[part].sum() / theirs[part].sum()).sqrt().item(), 3) for name, part in ratios.items()
    }
