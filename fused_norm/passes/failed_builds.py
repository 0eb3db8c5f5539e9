"""Lets a compile count on kernels that are still being built, and starts it over where one cannot be.

A graph that lacks a kernel must not be served to a later process that can build it. A cache key is made before the
passes run, so the new start is under a key that names the failures.
"""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeVar

from torch.fx import Graph

from fused_norm.compat.settings import wants_cpp
from fused_norm.context_variables import bound
from fused_norm.cpp.library import library_of
from fused_norm.ops import building
from fused_norm.ops.build_ahead import Orders
from fused_norm.ops.building import Kernel
from fused_norm.passes.snapshot import Snapshot

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class _StartOver(BaseException):
    """No `Exception`, which Inductor would report as an error of its own."""


class _Attempt(NamedTuple):
    orders: Orders
    traces_anew: bool  # or it cannot start over once Inductor has gone on with its graph


_attempt = contextvars.ContextVar[_Attempt | None]("attempt", default=None)


def key() -> list[str]:
    return sorted(map(repr, building.failures))


def expect_orders() -> None:
    if (attempt := _attempt.get()) and not wants_cpp():
        attempt.orders.start_builders()


def order(kernels: Iterable[Kernel], at_once: bool = False) -> str | None:
    """For a plan that is picked. Returns why they cannot be built, as far as that is known."""
    if wants_cpp():
        with building.loading_by(library_of):
            return building.first_build_problem(kernels)
    attempt = None if at_once else _attempt.get()
    return next(filter(None, map(attempt.orders.add if attempt else building.build_problem, kernels)), None)


@contextlib.contextmanager
def watching(graph: Graph) -> Iterator[None]:
    """Around a pass that orders kernels."""
    snapshot, known = Snapshot(graph), set(building.failures)
    with building.before_launchers(lambda: None):  # those that the pass times
        yield
    if (attempt := _attempt.get()) and not attempt.traces_anew:
        attempt.orders.collect()
    if failed := building.failures.keys() - known:
        snapshot.restore()
        _start_over_if(failed)


def retrying(compile_graph: Callable[[], Result], cores: int, traces_anew: bool = False) -> Result:
    """This ends, since a process tries each kernel only once."""
    while True:
        with contextlib.suppress(_StartOver), Orders(cores) as orders:
            return _compiled(compile_graph, _Attempt(orders, traces_anew))


def _compiled(compile_graph: Callable[[], Result], attempt: _Attempt) -> Result:
    def collect() -> None:
        _start_over_if(attempt.orders.collect())

    # Generated code makes its launchers as it is loaded, which is before Inductor caches it.
    with bound(_attempt, attempt), building.before_launchers(collect):
        compiled = compile_graph()
    collect()  # for a backward, if the forward launches nothing of ours
    return compiled


def _start_over_if(failed: Collection[Kernel]) -> None:
    causes = {building.failures[kernel] for kernel in failed}
    for cause in causes - {cause for kernel, cause in building.failures.items() if kernel not in failed}:
        log.warning("%s. What needs it is left to Inductor; the next process will try again", cause)
    if causes:
        raise _StartOver
