"""Failures that the user can mend."""

import contextlib
from collections.abc import Iterator

from fused_norm.ops.target import summarize


class CommandError(Exception):
    """Shown as one line, with no traceback."""


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """For code that runs the user's model or config, which can raise anything."""
    try:
        yield
    except CommandError:
        raise
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo's wrappers say less
        raise CommandError(f"{what} ({summarize(cause)}); TORCH_LOGS=+fused_norm shows the traceback") from error
