"""Builds kernels, and says why where that fails."""

import contextlib
import contextvars
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fused_norm.context_variables import bound
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS, Chip
from fused_norm.ops.target import Target, summarize

log = logging.getLogger(__name__)


class Kernel(NamedTuple):
    class_name: str
    parameters: tuple[Any, ...]
    chip: Chip

    def load(self) -> Callable[..., None]:
        return loader(self) if (loader := _loader.get()) else cache.load_kernel(*self)


_loader = contextvars.ContextVar[Callable[[Kernel], Any] | None]("loader", default=None)


def loading_by(loader: Callable[[Kernel], Any]) -> contextlib.AbstractContextManager[None]:
    """For kernels that C++ will launch."""
    return bound(_loader, loader)


def is_for_cpp() -> bool:
    return _loader.get() is not None


failures: dict[Kernel, str] = {}  # of this process, which does not try again for every layer
on_failure: list[Callable[[], None]] = []  # for caches around Inductor's, which must keep no graph that lacks a kernel


def build_problem(kernel: Kernel) -> str | None:
    """Builds the kernel, or says why it cannot be built."""
    if kernel not in failures:
        callers_error = sys.exc_info()[1]
        try:
            kernel.load()
        except Exception as error:
            log.debug("cannot build %s", kernel, exc_info=True)
            failures[kernel] = f"a kernel could not be built ({summarize(_first_cause(error, callers_error))})"
            for callback in on_failure:
                callback()
    return failures.get(kernel)


def _first_cause(error: BaseException, unrelated: BaseException | None) -> BaseException:
    """The DSL wraps what the system raised, such as a full disk."""
    earlier = error.__cause__ or error.__context__
    if earlier is None or earlier is unrelated or isinstance(error, OSError):
        return error
    return _first_cause(earlier, unrelated)


def first_build_problem(kernels: Iterable[Kernel]) -> str | None:
    return next(filter(None, map(build_problem, kernels)), None)


def build_problem_for(target: Target, kernels: Iterable[Kernel]) -> str | None:
    """An emulated target runs the references, and builds nothing."""
    return None if target.emulated else first_build_problem(kernels)


_before_launchers = contextvars.ContextVar[Callable[[], None]]("before_launchers", default=lambda: None)


def before_launchers(wait: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `wait` whenever a launcher is about to be made."""
    return bound(_before_launchers, wait)


def usable_chip(name: str | None, kernels: Callable[[Chip], Iterable[Kernel]]) -> Chip | None:
    """`None` asks for the references: when emulating, and when a cached graph's kernel no longer builds."""
    _before_launchers.get()()
    if name is None:
        return None
    if problem := first_build_problem(kernels(CHIPS[name])):
        log.warning("%s; until then its much slower reference runs", problem)
        return None
    return CHIPS[name]
