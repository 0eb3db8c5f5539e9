"""The model's step, on tensors that stay where they are."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer

from fused_norm.compat import dynamo
from fused_norm.generation.replay import CompiledStep
from fused_norm.generation.request import Request
from fused_norm.kernels.units import round_up
from fused_norm.ops.target import summarize

log = logging.getLogger(__name__)

_CACHE_STEP = 256  # positions; so that similar lengths share a graph


class Decoder:
    """Runs the prompt at once. After that, `step` turns `token` into the `scores` of the next."""

    def __init__(self, request: Request, max_length: int, backend: str | Callable[..., Any]) -> None:
        model, (batch, prompt_length) = request.model, request.prompt.shape
        length = round_up(max_length, _CACHE_STEP)
        cache = request.static_cache(length)
        # A sliding layer counts in Python, which no replay would repeat. The mask has the window too.
        cache.layers = [StaticLayer(max_cache_len=length) for _ in cache.layers]
        logits = model._prefill(request.prompt, request.config, request.inputs | {request.cache_name: cache}).logits

        self.scores = logits[:, -1].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        self.token = torch.zeros(batch, 1, dtype=torch.long, device=logits.device)
        mask = torch.ones(batch, length, dtype=torch.bool, device=logits.device)
        if (padding := request.inputs.get("attention_mask")) is not None:
            mask[:, :prompt_length] = padding
        positions = request.inputs["position_ids"][:, -1:].to(logits.device) + torch.ones_like(self.token)
        inputs = {"input_ids": self.token, "position_ids": positions, "attention_mask": mask, request.cache_name: cache}
        self._arguments = model, inputs, self.scores
        self._run: Callable[[], None] = CompiledStep(_step, backend, *self._arguments)

    def step(self) -> None:
        try:
            self._run()
        except dynamo.CANNOT_COMPILE as error:
            log.warning("fused_norm.generate runs this model's step uncompiled (%s)", summarize(error))
            self._run = lambda: _step(*self._arguments)
            self._run()


def _step(model: Any, inputs: dict[str, Any], scores: Tensor) -> None:
    scores.copy_(model(**inputs, use_cache=True, return_dict=True).logits[:, -1])
    inputs["position_ids"].add_(1)
