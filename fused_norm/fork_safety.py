"""Lets Inductor be imported without starting the CUDA driver, which would break CUDA in processes forked afterwards.

Inductor asks `torch.cuda.is_available()` while it loads. With this variable set, NVML answers in place of the driver.
"""

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def without_starting_cuda() -> Iterator[None]:
    previous = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = previous
