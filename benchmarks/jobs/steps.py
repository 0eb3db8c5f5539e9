"""Language models with their heads: a decode step over a KV cache, and a prompt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fused_norm
from benchmarks import card
from benchmarks.jobs import recipes
from benchmarks.jobs.decoders import build, prepare
from fused_norm.cli.timing import microseconds, peak_bytes

_VOCABULARIES = {"llama-1b": 128256, "llama-8b": 128256, "qwen3-0.6b": 151936}
_BYTES_A_MICROSECOND = 3e6  # which a copy reaches on an H100
_TUNED = {"coordinate_descent_tuning": True}


def language_model(architecture: str, layers: int, recipe: str = "", tied: bool = False) -> Any:
    """A recipe leaves the head in bf16."""
    config = build(architecture, layers, "meta").config
    config.update(
        {"vocab_size": _VOCABULARIES[architecture], "use_cache": True, "pad_token_id": 0, "tie_word_embeddings": tied}
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if recipe:
        recipes.quantize(model.model.layers, recipe)
    return model


def floor(model: Any, batch: int, filled: int) -> int:
    """Microseconds to read the layers, the head and the filled part of the cache once."""
    config, weights = model.config, (*model.model.layers.parameters(), model.lm_head.weight)
    cache = 4 * batch * filled * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return round((sum(map(recipes.stored_bytes, weights)) + cache) / _BYTES_A_MICROSECOND)


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1, 50000, shape, device="cuda")


class Step(torch.nn.Module):
    """One token over a cache that stays as full as it is."""

    def __init__(self, model: Any, batch: int, filled: int, length: int) -> None:
        super().__init__()
        self.model, self.cache = model, transformers.StaticCache(config=model.config, max_cache_len=length)
        for piece in tokens(batch, filled).split(4096, 1):
            model.model(piece, past_key_values=self.cache)
        self.inputs = tokens(batch, 1), torch.full((1, 1), filled, device="cuda")

    def forward(self, token: torch.Tensor, position: torch.Tensor, cache: Any = None) -> torch.Tensor:
        cache = self.cache if cache is None else cache
        logits = self.model(token, position_ids=position, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
        return logits


class Prompt(torch.nn.Module):
    def __init__(self, model: Any, batch: int, length: int) -> None:
        super().__init__()
        self.model, self.inputs = model, (tokens(batch, length),)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False, logits_to_keep=1).logits


@torch.no_grad()
def decode(architecture: str, layers: int, batch: int, filled: int, length: int, variant: str = "") -> dict:
    """`variant` is a recipe, or "tuned" to give both sides coordinate descent."""
    prepare(architecture)
    with card.exclusive():
        model = language_model(architecture, layers, variant.removeprefix("tuned"))
        step = Step(model, batch, filled, length)
        times = _beside_stock(step, step.inputs, calls=5, options=_TUNED if variant == "tuned" else None)
    return times | {"floor": (least := floor(model, batch, filled)), "floor/ours": round(least / times["ours"], 3)}


@torch.no_grad()
def prompt(architecture: str, layers: int, batch: int, length: int, recipe: str = "") -> dict:
    prepare(architecture)
    with card.exclusive():
        job = Prompt(language_model(architecture, layers, recipe), batch, length)
        return _beside_stock(job, job.inputs, calls=2)


def _beside_stock(fn: Callable[..., Any], inputs: tuple, calls: int, options: dict | None = None) -> dict:
    backends = {"inductor": "inductor", "ours": fused_norm.fused_norm_backend}
    contenders = {
        name: partial(torch.compile(fn, backend=each, dynamic=False, options=options), *inputs)
        for name, each in backends.items()
    }
    with fused_norm.record() as report:
        times = microseconds(contenders, [()], calls, rounds=21)
    return times | {
        "speed-up": round(times["inductor"] / times["ours"], 3),
        **{f"{name} MiB": peak_bytes(each) >> 20 for name, each in contenders.items()},
        "fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}",
    }
