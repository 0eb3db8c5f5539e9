"""Builds kernels into the cache, several at a time."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from fused_norm.cli.errors import CommandError
from fused_norm.kernels import cache
from fused_norm.ops.building import Kernel, build_problem
from fused_norm.progress import progress

_MOST_JOBS = 16


def cache_problem() -> str | None:
    folder = cache.cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder} ({error.strerror}): set FUSED_NORM_CACHE_DIR to another folder"
    return None


def build_all(kernels: Collection[Kernel], jobs: int | None = None) -> int:
    """Returns how many were not in the cache yet. One that fails does not stop the others."""
    if not kernels:
        return 0
    # The DSL holds the GIL, and this process may have started CUDA or threads, which a fork would not survive.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "cutlass.cute"])
    workers = min(len(kernels), jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS))
    pool = ProcessPoolExecutor(workers, context, _start_worker, (str(cache.cache_dir()),))
    built, problems = 0, []
    try:
        with progress(len(kernels)) as advance:
            futures = {pool.submit(_build, kernel): kernel for kernel in kernels}
            for future in as_completed(futures):
                is_new, problem = future.result()
                built += is_new
                problems += [problem] if problem else []
                state = "failed" if problem else "built" if is_new else "cached"
                advance(f"{futures[future].class_name.rpartition('.')[2]} {state}")
    except BrokenProcessPool as error:
        raise CommandError("a build process died, perhaps for lack of memory: try fewer --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)
    if problems:
        raise CommandError(f"{len(problems)} of {len(kernels)} kernels failed; {problems[0]}")
    return built


def _start_worker(cache_dir: str) -> None:
    os.environ["FUSED_NORM_CACHE_DIR"] = cache_dir  # the fork server keeps the environment of its first use
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback


def _build(kernel: Kernel) -> tuple[bool, str | None]:
    before = cache.counters.compiled
    problem = build_problem(kernel)
    return cache.counters.compiled > before, problem
