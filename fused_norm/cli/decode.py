"""`--cache`: a KV cache of the kind that `fused_norm.generate` uses, which stays equally full from step to step."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fused_norm.cli.errors import CommandError
from fused_norm.kernels.units import round_up

_CACHE_STEP = 256  # positions
_CACHE_NAMES = "cache", "past_key_values"  # by the release of transformers


def cache_name(model_class: Any) -> str | None:
    accepted = inspect.signature(model_class.forward).parameters
    return next((name for name in _CACHE_NAMES if name in accepted), None)


@torch.no_grad()
def cache_arguments(model: Any, ids: Tensor, cached: int) -> dict[str, Any]:
    """Random keys and values, in the shapes that the model gives for one token."""
    from transformers import Cache, DynamicCache, StaticCache
    from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

    batch, tokens = ids.shape
    kinds = {type(layer) for layer in StaticCache(config=model.config, max_cache_len=cached).layers}
    if not kinds <= {StaticLayer, StaticSlidingWindowLayer}:
        raise CommandError(f"--cache does not apply to {type(model).__name__}, which keeps more than keys and values")
    name, probe, layers = str(cache_name(type(model))), DynamicCache(), []
    model(input_ids=ids[:1, :1], use_cache=True, **{name: probe})
    for sample in probe.layers:
        layers.append(StaticLayer(max_cache_len=round_up(cached + tokens, _CACHE_STEP)))
        states = (each.new_empty(batch, each.shape[1], cached, each.shape[3]) for each in (sample.keys, sample.values))
        layers[-1].update(*(each.normal_() for each in states))
    positions = torch.arange(cached, cached + tokens, device=ids.device).repeat(batch, 1)
    return {name: Cache(layers=layers), "position_ids": positions, "use_cache": True}


def rewind(inputs: dict[str, Any]) -> None:
    """In one launch, which a CUDA graph replays with the step."""
    (cache,) = (inputs[name] for name in _CACHE_NAMES if name in inputs)
    torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], inputs["input_ids"].shape[1])
