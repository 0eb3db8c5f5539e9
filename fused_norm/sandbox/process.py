"""The state that belongs to the process, and that a model or a training step may change."""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    settings: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.get_num_threads, torch.set_num_threads),
        (_anomaly_mode, lambda mode: torch.set_anomaly_enabled(*mode)),
        *(_attribute(torch.backends.cudnn, name) for name in ("allow_tf32", "benchmark", "deterministic", "enabled")),
        (os.environ.copy, _set_environment),
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        for read, write in settings:
            with contextlib.suppress(RuntimeError):  # the precision has no one value once it is set for each backend
                stack.callback(_restore, read, write, read())
        yield


def _anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _restore(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    """Only if it has changed, since setting one of these sets others."""
    with contextlib.suppress(RuntimeError):
        if read() == value:
            return
    write(value)


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())
