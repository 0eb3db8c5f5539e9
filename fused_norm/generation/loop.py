"""Alternates between picking a token and the model's step."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from fused_norm.generation.decoder import Decoder
from fused_norm.generation.pickers import DevicePicker, HostPicker
from fused_norm.generation.request import Request

log = logging.getLogger(__name__)

_TURN = threading.RLock()  # while one thread captures a graph, PyTorch lets no other draw random numbers


def run(request: Request, backend: str | Callable[..., Any]) -> Any:
    if obstacle := request.obstacle():
        _warn_once(obstacle)
        shared = request.prompt, request.processors, request.criteria, request.config, request.synced_gpus
        return request.model._sample(*shared, request.streamer, **request.inputs)

    start = request.prompt.shape[1]
    max_length = max(start + 1, min(each.max_length for each in request.criteria if hasattr(each, "max_length")))
    with torch.cuda.device_of(next(request.model.parameters())):
        decoder = Decoder(request, max_length, backend)
        is_quick = DevicePicker.can_serve(request)
        picker = DevicePicker(request, decoder, max_length) if is_quick else HostPicker(request, decoder)
        # Some versions switch a mixture of experts to a product that suits single tokens.
        with getattr(request.model, "_optimize_model_for_decode", contextlib.nullcontext)():
            for length in range(start, max_length):
                with _TURN:
                    if length > start:
                        decoder.step()
                    picker.pick()
                if picker.has_ended():
                    break
    if request.streamer is not None:
        request.streamer.end()
    return picker.sequences().to(request.prompt.device)


@functools.cache
def _warn_once(obstacle: str) -> None:
    log.warning("fused_norm.generate leaves this call to transformers' own loop, since %s", obstacle)
