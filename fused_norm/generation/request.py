"""What transformers' `generate` asks for, and whether our loop can do it."""

import inspect
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, distributed
from transformers import GenerationMixin, MaxLengthCriteria, StaticCache, cache_utils
from transformers.generation import GenerationMode
from transformers.generation.utils import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fused_norm.compat import dynamo

_CACHE_NAMES = "cache", "past_key_values"  # transformers has renamed it
_KNOWN_INPUTS = *_CACHE_NAMES, "attention_mask", "position_ids", "logits_to_keep", "use_cache"
_STEP_METHODS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
_PLAIN_LAYERS = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
_WINDOWED_MASKS = "create_sliding_window_causal_mask", "create_chunked_causal_mask"


@dataclass(frozen=True)
class Request:
    model: Any
    prompt: Tensor
    processors: Any
    criteria: Any
    config: Any
    inputs: dict[str, Any]  # the model's other arguments
    streamer: Any
    synced_gpus: bool

    @classmethod
    def of(cls, model: Any, prompt: Tensor, processors: Any, criteria: Any, config: Any, inputs: Any) -> Self:
        """Raises for what neither our loop nor transformers' plain one can do."""
        withheld = _arguments_of_generate()
        mode = config.get_generation_mode(withheld["assistant_model"])
        if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            asked = mode.value.replace("_", " ")
            raise ValueError(f"fused_norm.generate does greedy search and sampling, not {asked}: drop custom_generate")
        if (synced_gpus := withheld["synced_gpus"]) is None:
            is_sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
            synced_gpus = is_sharded and distributed.is_initialized() and distributed.get_world_size() > 1
        return cls(model, prompt, processors, criteria, config, inputs, withheld["streamer"], synced_gpus)

    @property
    def cache_name(self) -> str:
        return next((name for name in _CACHE_NAMES if name in self.inputs), "")

    @cached_property
    def max_length(self) -> int:
        """transformers gives one token even where the prompt has reached it."""
        limits = (each.max_length for each in self.criteria if isinstance(each, MaxLengthCriteria))
        return max(self.prompt.shape[1] + 1, min(limits, default=sys.maxsize))

    @cached_property
    def max_positions(self) -> int:
        return getattr(self._text_config, "max_position_embeddings", None) or sys.maxsize

    @property
    def _text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    def obstacle(self) -> str | None:
        """Why a step is not one token through the model and a cache of keys and values, if it is not."""
        return self._obstacle_in_call() or self._obstacle_in_model()

    def _obstacle_in_call(self) -> str | None:
        config, cache = self.config, self.inputs.get(self.cache_name)
        if others := [name for name, given in self.inputs.items() if name not in _KNOWN_INPUTS and given is not None]:
            return f"the model also takes {others[0]}"
        if cache is None or not config.use_cache or config.cache_implementation not in (None, "dynamic", "static"):
            return "the call has no cache, or an offloaded or quantized one"
        if getattr(cache, "_is_user_defined", False) or config.return_dict_in_generate:
            return "the caller keeps the cache, by passing one or with return_dict_in_generate"
        if config.disable_compile or self.model.training or torch.is_autocast_enabled(self.model.device.type):
            return "the call has disable_compile or autocast, or the model is in training mode"
        return None

    def _obstacle_in_model(self) -> str | None:
        model, text, modules = self.model, self._text_config, list(self.model.modules())
        methods = ((getattr(model, name), getattr(GenerationMixin, name)) for name in _STEP_METHODS)
        has_own_steps = any(getattr(own, "__func__", None) is not usual for own, usual in methods)
        if has_own_steps or getattr(self.inputs.get("position_ids"), "ndim", 0) != 2:
            return "the model prepares its own inputs for each step"
        quantizer = getattr(model, "hf_quantizer", None)
        can_compile = model._can_compile_fullgraph and (quantizer is None or quantizer.is_compileable)
        if not can_compile or text._attn_implementation not in ("sdpa", "eager"):
            return "the model, its quantizer or its attention does not compile into one graph"
        layers = StaticCache(config=text, max_cache_len=self.max_length).layers  # which allocate at their first use
        if any(type(layer) not in _PLAIN_LAYERS for layer in layers):
            return "the model's cache holds more than keys and values"
        if any(layer.max_cache_len < self.max_length for layer in layers) and not _masks_a_window(modules):
            return "the config has a window that only the cache applies, and the model has no mask for it"
        owners = (getattr(hook, "__module__", None) or "" for hook in dynamo.forward_hooks(modules))
        if not all(owner.startswith("transformers.") for owner in owners):
            return "the model has forward hooks, which a replayed step would skip"
        places = {(each.device, hasattr(each, "device_mesh")) for each in dynamo.parameters_of(modules)}
        if places != {(model.device, False)} or self.synced_gpus:
            return "the model lies on several devices"
        return None


def _masks_a_window(modules: list[torch.nn.Module]) -> bool:
    sources = map(inspect.getmodule, set(map(type, modules)))
    return any(hasattr(source, name) for source in sources for name in _WINDOWED_MASKS)


def _arguments_of_generate() -> dict[str, Any]:
    """transformers hands a custom loop neither its streamer nor its assistant, so they are read from its frame."""
    frame, code = inspect.currentframe(), inspect.unwrap(GenerationMixin.generate).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    if frame is None:
        raise TypeError("call it as model.generate(..., custom_generate=fused_norm.generate)")
    return frame.f_locals
