"""Stops the dry run where it would use up or change what cannot be copied."""

import contextlib
import copy
import functools
import io
import sys
from typing import Any

import torch

from fused_norm.sandbox.culprit import is_the_dry_runs

_DESCRIPTIONS = "closed", "encoding", "mode", "name"
_ONLY_LOOKING = "done", "is_set", "isatty", "wait"


class UsedUp(BaseException):
    """The code would have taken something from the user. No `except Exception` of its own hides this."""


class OutOfBounds:
    """Other threads and logging may find it in a global, and for them it acts as the original."""

    def __init__(self, original: Any) -> None:
        self._original = original
        for name in _DESCRIPTIONS:
            with contextlib.suppress(Exception):
                setattr(self, name, getattr(original, name))
        if isinstance(original, io.TextIOWrapper):
            self.buffer = OutOfBounds(original.buffer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self.forward_call, name)

    def __iter__(self) -> "OutOfBounds":
        return self

    def __next__(self) -> Any:
        return self.forward_call("__next__")

    def __enter__(self) -> Any:
        return self.forward_call("__enter__")

    def __exit__(self, *error: object) -> Any:
        return self.forward_call("__exit__", *error)

    def __getitem__(self, key: Any) -> Any:
        return self.forward_call("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.forward_call("__setitem__", key, value)

    @torch.compiler.disable
    def forward_call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name not in _ONLY_LOOKING and is_the_dry_runs():
            raise UsedUp(f"its {type(self._original).__name__} cannot be copied")
        return getattr(self._original, name)(*args, **kwargs)


def for_stream(stream: Any) -> Any:
    """What is read from a generator or a file is gone, and what is written stays."""
    if isinstance(stream, io.BytesIO | io.StringIO) and not stream.closed:
        return copy.copy(stream)
    consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    is_console = any(stream is it or stream is getattr(it, "buffer", None) for it in consoles)
    return stream if is_console else OutOfBounds(stream)
