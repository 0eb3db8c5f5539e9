"""Whether what is happening now is the doing of the code under the dry run."""

import contextlib
import inspect
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.context_variables import bound
from fused_norm.sandbox.reach import is_library, is_machinery

is_watched = ContextVar("fused_norm.sandbox.is_watched", default=False)  # so never in another thread
# These keep caches, or in tqdm's case a thread, of their own.
_TRUSTED = (*dry_run_compat.COMPILERS, "cutlass.", "triton.", "tvm_ffi.", "tqdm._monitor.")


def watching(enabled: bool) -> contextlib.AbstractContextManager[None]:
    return bound(is_watched, enabled)


def is_the_dry_runs() -> bool:
    """As opposed to another thread's, an import's or a log handler's."""
    return is_watched.get() and all(frame.f_code is not logging.Logger.handle.__code__ for frame in _frames())


def is_the_users_code() -> bool:
    """A library acts for whoever called it, and the compiler may call the user's code in turn."""
    if not is_the_dry_runs():
        return False
    for frame in _frames():
        module = str(frame.f_globals.get("__name__"))
        if f"{module}.".startswith(_TRUSTED):
            return False
        if not is_machinery(module) and not is_library(module):
            break
    return True


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
