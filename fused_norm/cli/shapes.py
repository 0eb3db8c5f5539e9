"""The size of a model's input: what the flags ask for, and what describes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fused_norm.cli.errors import CommandError


@dataclass(frozen=True)
class Sizes:
    """None leaves one to the model."""

    batch: int
    tokens: int | None
    side: int | None
    cached: int | None

    def allow_only(self, subject: str, *flags: str) -> None:
        for flag, value in {"--tokens": self.tokens, "--size": self.side, "--cache": self.cached}.items():
            if value and flag not in flags:
                raise CommandError(f"{flag} does not apply to {subject}")


class Inputs(NamedTuple):
    description: str
    make: Callable[[], dict[str, Any]]  # keyword arguments, on the default device and in the default dtype
    tokens: int | None = None  # in each sequence, if the model reads nothing else


def describe_shape(name: str, shape: tuple[int, ...]) -> str:
    return f"{name} of {' x '.join(map(str, shape))}"
