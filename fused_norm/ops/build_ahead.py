"""Builds kernels in other processes, while a compile goes on as if they were there.

Those processes only fill the cache. The compile builds whatever they have not, so it never depends on them.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from fused_norm.kernels import cache
from fused_norm.kernels.units import ceil_div
from fused_norm.ops import building
from fused_norm.ops.building import Kernel
from fused_norm.progress import progress

log = logging.getLogger(__name__)

_MOST_BUILDERS = 8  # on a machine. Each takes seconds and hundreds of MB to import PyTorch
# It skips the package's `__init__`, which sets up Inductor and would double the time to start.
_BUILDER = f"""
import importlib.util, sys
sys.modules["fused_norm"] = importlib.util.module_from_spec(importlib.util.find_spec("fused_norm"))
importlib.import_module("{__name__}").serve(sys.argv[1])
"""


class Orders(contextlib.ExitStack):
    """The kernels that one compile counts on. Closing it ends its processes."""

    def __init__(self, cores: int) -> None:
        super().__init__()
        self._most_builders = ceil_div(min(cores - 1, _MOST_BUILDERS), int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
        self._was_missing: dict[Kernel, bool] = {}
        self._builders: list[subprocess.Popen[bytes]] = []
        self._queue: str | None = None

    @property
    def missing(self) -> list[Kernel]:
        """Those that the cache lacked when they were added."""
        return [kernel for kernel, was_missing in self._was_missing.items() if was_missing]

    def add(self, kernel: Kernel) -> str | None:
        """Why it cannot be built, if that is known already."""
        if kernel not in self._was_missing and kernel not in building.failures:
            self._was_missing[kernel] = not cache.is_intact(cache.path_of(*kernel))
            if self._was_missing[kernel] and self._most_builders > 0:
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
        if missing and any(codes := [builder.poll() for builder in self._builders]):
            log.info("a builder failed, so the compile built in its place; the exit codes were %s", codes)
        return [kernel for kernel in ordered if building.build_problem(kernel)]

    def _hand_out(self, kernel: Kernel) -> None:
        cache.cache_dir().mkdir(parents=True, exist_ok=True)
        cache.path_of(*kernel).with_suffix(".lock").touch()  # a builder is of no use where it cannot write
        log.info("ordering %s%s for %s", kernel.class_name, kernel.parameters, kernel.chip.arch)
        self._queue = self._queue or self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        staged = Path(self._queue, f"{len(self._was_missing):06}")
        staged.write_bytes(pickle.dumps(kernel))
        staged.rename(staged.with_suffix(".order"))
        # The compile builds one itself sooner than a builder starts.
        wanted = min(len(self.missing) - 1, self._most_builders)
        if sum(builder.poll() is None for builder in self._builders) < wanted:
            self._start_builder(self._queue, kernel.chip.arch)

    def _start_builder(self, queue: str, arch: str) -> None:
        """Not by `multiprocessing`, which would run the user's script again."""
        environment = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": queue, "CUDA_VISIBLE_DEVICES": ""}
        environment["CUTE_DSL_ARCH"] = arch  # or the DSL asks a driver that shows no GPU, which takes it 15 s
        builder = subprocess.Popen(
            [sys.executable, "-P", "-c", _BUILDER, queue],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._builders.append(builder)
        self.callback(builder.wait)
        self.callback(builder.kill)


def serve(queue: str) -> None:
    while order := min(Path(queue).glob("*.order"), default=None):
        with contextlib.suppress(FileNotFoundError):  # another builder took it first
            building.build_problem(pickle.loads(order.rename(order.with_suffix(".taken")).read_bytes()))
