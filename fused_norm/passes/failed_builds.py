"""Keeps a graph whose kernels could not be built from being served to a later process that can build them.

A cache key is made before the passes run. So the compile starts over, under a key that names the failures.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.fx import Graph

from fused_norm.ops import building
from fused_norm.passes.snapshot import Snapshot

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class _StartOver(BaseException):
    """No `Exception`, which Inductor would report as an error of its own."""


def key() -> list[str]:
    return sorted(map(repr, building.failures))


@contextlib.contextmanager
def watching(graph: Graph) -> Iterator[None]:
    """Around a pass that builds kernels."""
    snapshot, known = Snapshot(graph), dict(building.failures)
    yield
    for cause in set(building.failures.values()) - set(known.values()):
        log.warning("%s. What needs it is left to Inductor; the next process will try again", cause)
    if len(building.failures) > len(known):
        snapshot.restore()
        raise _StartOver


def retrying(compile_graph: Callable[[], Result]) -> Result:
    """This ends, since a process tries each kernel only once."""
    while True:
        with contextlib.suppress(_StartOver):
            return compile_graph()
