"""Whether this PyTorch has the private names that we need. If not, every way in leaves the work to PyTorch.

Importing this module imports all of `compat`. Each module there that fails is replaced by an inert one, so that the
rest of the package can still be imported; whatever would call into it looks at `problem` first.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fused_norm import dotted_names, fork_safety

log = logging.getLogger(__name__)

problem: str | None = None


@functools.cache
def warn() -> None:
    """Once, and only in a process that uses us."""
    log.warning(
        "fused-norm does not work with torch %s (%s), so stock PyTorch runs in its place: "
        "upgrade fused-norm, or install an earlier torch",
        torch.__version__,
        problem,
    )


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Ends the block, and notes the problem, where a name is gone or takes other arguments."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        _note(error)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """The same for an attribute of one of PyTorch's objects, which nothing can check before there is such an object."""
    try:
        yield
    except Exception as error:
        if not (cause := _attribute_that_we_missed(error)):
            raise
        _note(cause)


def _attribute_that_we_missed(error: BaseException | None) -> AttributeError | None:
    """Inductor wraps what a lowering raises."""
    while error and not isinstance(error, AttributeError):
        error = error.__context__
    if error is None or not dotted_names.is_pytorchs(error.obj):
        return None
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return error if frame.f_globals.get("__name__", "").startswith(f"{__package__}.") else None


def _note(error: Exception) -> None:
    global problem
    log.debug("PyTorch lacks something that fused-norm needs", exc_info=error)
    problem = problem or f"{type(error).__name__}: {error}"


def _import_or_replace(name: str) -> None:
    with setting_up():
        dotted_names.check(importlib.import_module(name))
    if name not in sys.modules:
        spec: Any = importlib.util.find_spec(name)
        inert = sys.modules[name] = importlib.util.module_from_spec(spec)
        vars(inert)["__getattr__"] = functools.partial(getattr, mock.MagicMock())
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, inert)


def _import_compat() -> None:
    package = f"{__package__}.compat"
    with fork_safety.without_starting_cuda():
        _import_or_replace(package)
        for module in pkgutil.iter_modules([str(Path(__file__).with_name("compat"))], prefix=f"{package}."):
            _import_or_replace(module.name)


_import_compat()
