"""The process that runs one case."""

import os
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch


def measure(benchmark: Callable[..., dict], arguments: tuple, timeout: int, results: Connection) -> None:
    signal.alarm(timeout)  # a hung kernel must not keep the GPU from the other cases
    torch._dynamo.config.recompile_limit = 64
    torch.compile(lambda x: x)  # its first call imports much, which should not happen while a case holds the GPU
    try:
        results.send(benchmark(*arguments))
    except Exception as error:
        traceback.print_exc()
        results.send({"error": repr(error)[:100]})
    os._exit(0)  # frees the GPU's memory at once
