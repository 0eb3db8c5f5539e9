"""The state that belongs to the process, and that a model or a training step may change."""

import contextlib
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    settings: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (random.getstate, random.setstate),
        (numpy.random.get_state, numpy.random.set_state),
        (torch.get_rng_state, torch.set_rng_state),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (os.environ.copy, _set_environment),
    ]
    if torch.cuda.is_initialized():
        settings.append((torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
    with contextlib.ExitStack() as stack:
        for read, write in settings:
            stack.callback(write, read())
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())
