"""Keeps our rewrites from raising peak memory through Inductor's scheduler.

The scheduler merges independent kernels that are at most 64 nodes apart. Our launches stand for several nodes each, so
they bring layers closer, and it would build the attention masks of several layers at once.
"""

import bisect
import functools
from typing import Any
from weakref import WeakKeyDictionary

from fused_norm.passes.launch import Launch

_LARGE_BYTES = 4 * 2**20  # below this, a saved launch is worth more than the memory
_BYTES_HELD_PER_BYTE_SAVED = 8


class NoHoistingPastLaunches:
    """Stands in for Inductor's `V.choices`, and changes nothing in a graph that has no launch of ours."""

    def __init__(self, choices: Any) -> None:
        self._choices = choices
        self._positions: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choices, name)

    def can_fuse_horizontal(self, scheduler: Any, one: Any, other: Any, bytes_saved: int) -> bool:
        if not self._choices.can_fuse_horizontal(scheduler, one, other, bytes_saved):
            return False
        if scheduler not in self._positions:
            launches = (node for node in scheduler.nodes if isinstance(node.node, Launch))
            self._positions[scheduler] = sorted(node.min_order for node in launches)
        launches_before = functools.partial(bisect.bisect, self._positions[scheduler])
        earlier, later = sorted((one, other), key=lambda node: node.min_order)
        if launches_before(earlier.min_order) == launches_before(later.min_order):
            return True
        return later.get_write_buffer_sizes() < max(_LARGE_BYTES, _BYTES_HELD_PER_BYTE_SAVED * bytes_saved)
