"""Failures that the user can mend."""

import contextlib
import importlib
import shlex
import tempfile
from collections.abc import Iterator
from typing import Any

from fused_norm.kernels import cache
from fused_norm.ops.target import summarize

USE_THE_API = "call fused_norm.explain on it from Python"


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


def optional_package(name: str, needed_by: str, versions: str = "") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if error.name != name:  # it is there, and broken
            raise CommandError(f"{needed_by} needs {name}, which does not import ({summarize(error)})") from error
        raise CommandError(f"{needed_by} needs {name}: pip install {shlex.quote(name + versions)}") from error


def cache_problem() -> str | None:
    folder = cache.cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror}): set FUSED_NORM_CACHE_DIR to another folder"
    return None
