"""The model's step, on tensors that stay where they are."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import StaticLayer

from fused_norm.compat import dynamo
from fused_norm.generation.replay import TURN, CompiledStep
from fused_norm.generation.request import Request
from fused_norm.kernels.units import round_up
from fused_norm.ops.target import summarize

log = logging.getLogger(__name__)

_CACHE_STEP = 256  # positions; so that similar lengths share a graph
_FIRST_ROOM = 2048  # new tokens. A generous limit costs no memory until it is used
_uncompiled_models: weakref.WeakSet[Any] = weakref.WeakSet()


class Decoder:
    """Runs the prompt at once, as transformers does. After that, `step` turns `token` into the `scores` of the next."""

    def __init__(self, request: Request, backend: str | Callable[..., Any]) -> None:
        self._request, self._backend = request, backend
        (batch, self._length), cache = request.prompt.shape, DynamicCache()
        logits = request.model._prefill(
            request.prompt, request.config, request.inputs | {request.cache_name: cache}
        ).logits
        self.scores = logits[:, -1].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self.token = torch.zeros(batch, 1, dtype=torch.long, device=logits.device)
        mask = request.inputs.get("attention_mask")
        self._inputs = {
            "input_ids": self.token,
            "position_ids": request.inputs["position_ids"][:, -1:].to(logits.device) + torch.ones_like(self.token),
            "attention_mask": torch.ones_like(request.prompt) if mask is None else mask,
            request.cache_name: cache,
        }

    def step(self) -> None:
        if self._length == self._inputs["attention_mask"].shape[1]:
            self._make_room()
        self._length += 1
        model = self._request.model
        if model not in _uncompiled_models:
            try:
                with TURN:
                    return self._compiled()
            except dynamo.CANNOT_COMPILE as error:
                log.warning("fused_norm.generate runs this model's step uncompiled (%s)", summarize(error))
                _uncompiled_models.add(model)
        return _step(model, self._inputs, self.scores)

    def _make_room(self) -> None:
        """No layer slides: one that does counts in Python, which no replay would repeat. The mask has the window."""
        request, inputs, length = self._request, self._inputs, self._length
        capacity = round_up(min(request.max_length, length + max(_FIRST_ROOM, length // 2)), _CACHE_STEP)
        layers = inputs[request.cache_name].layers
        for index, old in enumerate(layers):
            layers[index] = StaticLayer(max_cache_len=capacity)
            layers[index].update(old.keys, old.values)
        mask = torch.ones(len(self.token), capacity, dtype=torch.bool, device=self.token.device)
        mask[:, :length] = inputs["attention_mask"]
        inputs |= {"attention_mask": mask, request.cache_name: Cache(layers=layers)}
        self._compiled = CompiledStep(_step, self._backend, request.model, inputs, self.scores)


def _step(model: Any, inputs: dict[str, Any], scores: Tensor) -> None:
    scores.copy_(model(**inputs, use_cache=True, return_dict=True).logits[:, -1])
    inputs["position_ids"].add_(1)
