"""Processes that build kernels into the cache. One imports PyTorch and the DSL, and the rest are forks of it."""

import contextlib
import gc
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import IO

from fused_norm.kernels import cache
from fused_norm.ops.building import Kernel, build_problem

log = logging.getLogger(__name__)

# It skips the package's `__init__`, which sets up Inductor and would double the time to start.
_MAIN = f"""
import gc, importlib.util, sys
gc.disable()
sys.modules["fused_norm"] = importlib.util.module_from_spec(importlib.util.find_spec("fused_norm"))
importlib.import_module("{__name__}").serve(int(sys.argv[1]))
"""
# Each build names its chip. With none here, the DSL asks a driver that shows no GPU, which takes it 15 s.
_WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": "sm_90a"}


@contextlib.contextmanager
def running(count: int) -> Iterator[IO[bytes]]:
    """Gives the pipe for `send`. Not by `multiprocessing`, which would run the user's script again."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TMPDIR": scratch}
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(count)],
            env=os.environ | environment | _WITHOUT_A_GPU,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as first:
            try:
                assert first.stdin
                yield first.stdin
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(first.pid, signal.SIGKILL)
    if first.returncode != -signal.SIGKILL:
        log.info("the builders ended with code %s, so the compile built in their place", first.returncode)


def send(kernel: Kernel, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(kernel))


def serve(count: int) -> None:
    """Until the pipe closes, as it does when the compile's process dies."""
    cache.toolchain()
    gc.freeze()  # the imports are there to stay
    gc.enable()
    with multiprocessing.get_context("fork").Pool(count) as pool, contextlib.suppress(EOFError):
        while True:
            pool.apply_async(build_problem, [pickle.load(sys.stdin.buffer)])
