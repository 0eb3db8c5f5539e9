"""Imports Inductor without starting the CUDA driver, which would break CUDA in processes forked afterwards.

Inductor asks `torch.cuda.is_available()` while it loads. With this variable set, NVML answers in place of the driver.
"""

import importlib
import os

_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"


def import_inductor() -> None:
    previous = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = "1"
    try:
        importlib.import_module("fused_norm.compat")
    finally:
        if previous is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = previous


import_inductor()
