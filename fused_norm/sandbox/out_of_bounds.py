"""Stops the dry run where it would use up what cannot be copied."""

import copy
import io
from typing import Any, NoReturn

import torch


class UsedUp(BaseException):
    """The code would have taken something from the user. No `except Exception` of its own hides this."""


class OutOfBounds:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __iter__(self) -> "OutOfBounds":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.refuse

    def __next__(self) -> Any:
        return self.refuse()

    @torch.compiler.disable
    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsedUp(f"its {self._kind} cannot be copied")


def for_stream(stream: Any) -> Any:
    """What is read from a generator or a file is gone."""
    if isinstance(stream, io.BytesIO | io.StringIO) and not stream.closed:
        return copy.copy(stream)
    is_output = isinstance(stream, io.IOBase) and (stream.closed or stream.writable())
    return stream if is_output else OutOfBounds(type(stream).__name__)
