"""Lets benchmark processes compile side by side while only one at a time uses the GPU."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from unittest import mock

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch._inductor.runtime.benchmarking import benchmarker

_LOCK = Path(tempfile.gettempdir(), "fused_norm_benchmarks.lock")


class _Card:
    def __init__(self, lock: IO[str]) -> None:
        self._lock, self._is_held, self._benchmark = lock, False, benchmarker.benchmark_gpu

    def acquire(self, _: CallbackArgs | None = None) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._is_held = True

    def release(self, args: CallbackArgs | None = None) -> None:
        if args is None or args.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            self._is_held = False

    def benchmark(self, *args: Any, **kwargs: Any) -> Any:
        """Inductor times products in the middle of a compile, to decide whether to pad them."""
        with contextlib.ExitStack() as stack:
            if not self._is_held:
                self.acquire()
                stack.callback(self.release)
            return self._benchmark(*args, **kwargs)


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Holds the GPU, except while a graph compiles. Triton tunes at a graph's first run, so it tunes undisturbed."""
    with _LOCK.open("w") as lock:
        card = _Card(lock)
        torch.zeros(1, device="cuda")
        card.acquire()
        release = callback_handler.register_start_callback(card.release)
        acquire = callback_handler.register_end_callback(card.acquire)
        try:
            with mock.patch.object(benchmarker, "benchmark_gpu", card.benchmark):
                yield
        finally:
            callback_handler.remove_start_callback(release)
            callback_handler.remove_end_callback(acquire)
            card.release()
