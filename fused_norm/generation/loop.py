"""Alternates between picking a token and the model's step."""

import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from fused_norm.generation.decoder import Decoder
from fused_norm.generation.pickers import DevicePicker, HostPicker
from fused_norm.generation.request import Request

log = logging.getLogger(__name__)


def run(request: Request, backend: str | Callable[..., Any]) -> Any:
    if obstacle := request.obstacle():
        _warn_once(obstacle)
        shared = request.prompt, request.processors, request.criteria, request.config, request.synced_gpus
        return request.model._sample(*shared, request.streamer, **request.inputs)

    with torch.cuda.device_of(next(request.model.parameters())):
        decoder = Decoder(request, backend)
        picker = (DevicePicker if DevicePicker.can_serve(request) else HostPicker)(request, decoder)
        picker.pick()
        # Some versions switch a mixture of experts to a product that suits single tokens.
        with getattr(request.model, "_optimize_model_for_decode", contextlib.nullcontext)():
            while not picker.has_ended():
                decoder.step()
                picker.pick()
    if request.streamer is not None:
        request.streamer.end()
    return picker.sequences().to(request.prompt.device)


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("fused_norm.generate leaves this call to transformers' own loop, since %s", obstacle)
