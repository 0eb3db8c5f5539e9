"""Builds kernels in other processes, while a compile goes on as if they were there.

Those processes only fill the cache. The compile builds whatever they have not, so it never depends on them.
"""

import contextlib
import logging
import os
import sys
from typing import IO

from fused_norm.kernels import cache
from fused_norm.kernels.units import ceil_div
from fused_norm.ops import builders, building
from fused_norm.ops.building import Kernel
from fused_norm.progress import progress

log = logging.getLogger(__name__)

_MOST_BUILDERS = 8  # on a machine. Each takes hundreds of MB while it builds


class Orders(contextlib.ExitStack):
    """The kernels that one compile counts on. Closing it ends its processes."""

    def __init__(self, cores: int) -> None:
        super().__init__()
        self._count = ceil_div(min(cores - 1, _MOST_BUILDERS), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        self._was_missing: dict[Kernel, bool] = {}
        self._pipe: IO[bytes] | None = None

    @property
    def missing(self) -> list[Kernel]:
        """Those that the cache lacked when they were added."""
        return [kernel for kernel, was_missing in self._was_missing.items() if was_missing]

    def start_builders(self) -> None:
        """The first missing kernel does so too, but they take seconds to get ready."""
        if self._count > 0 and not self._pipe:
            with contextlib.suppress(OSError):
                self._pipe = self.enter_context(builders.running(self._count))

    def add(self, kernel: Kernel) -> str | None:
        """Why it cannot be built, if that is known already."""
        if kernel not in self._was_missing and kernel not in building.failures:
            self._was_missing[kernel] = not cache.is_intact(cache.path_of(*kernel))
            if self._was_missing[kernel]:
                with contextlib.suppress(OSError):  # of a full or read-only disk, which `collect` names
                    self._hand_out(kernel)
        return building.failures.get(kernel)

    def collect(self, shows_progress_in_a_log: bool = False) -> list[Kernel]:
        """Loads them, and returns those that cannot be built."""
        missing, ordered, self._was_missing = self.missing, self._was_missing, {}
        is_shown = missing and sys.stderr and (shows_progress_in_a_log or sys.stderr.isatty())
        with progress(len(missing)) if is_shown else contextlib.nullcontext(lambda _: None) as advance:
            for kernel in reversed(missing):  # the builders start at the other end
                building.build_problem(kernel)
                advance("fused-norm is building kernels")
        return [kernel for kernel in ordered if building.build_problem(kernel)]

    def _hand_out(self, kernel: Kernel) -> None:
        cache.cache_dir().mkdir(parents=True, exist_ok=True)
        cache.path_of(*kernel).with_suffix(".lock").touch()  # a builder is of no use where it cannot write
        self.start_builders()
        if self._pipe:
            log.info("ordering %s%s for %s", kernel.class_name, kernel.parameters, kernel.chip.arch)
            builders.send(kernel, self._pipe)
