"""Lets benchmark processes compile side by side while only one at a time uses the GPU."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

_LOCK = Path(tempfile.gettempdir(), "fused_norm_benchmarks.lock")


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Holds the GPU, except while a graph compiles. Triton tunes at a graph's first run, so it tunes undisturbed."""
    compiling = CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD
    with _LOCK.open("w") as lock:

        def release(args: CallbackArgs) -> None:
            if args.callback_trigger in compiling:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                fcntl.flock(lock, fcntl.LOCK_UN)

        def acquire(args: CallbackArgs) -> None:
            fcntl.flock(lock, fcntl.LOCK_EX)

        torch.zeros(1, device="cuda")
        fcntl.flock(lock, fcntl.LOCK_EX)
        callback_handler.register_start_callback(release)
        callback_handler.register_end_callback(acquire)
        try:
            yield
        finally:
            callback_handler.remove_start_callback(release)
            callback_handler.remove_end_callback(acquire)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
