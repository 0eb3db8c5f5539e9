"""For the functions that we compile ourselves."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo import lookup_backend
from torch._dynamo.exc import FailOnRecompileLimitHit, Unsupported, UserError

__all__ = ["CANNOT_COMPILE", "lookup_backend", "many_recompiles"]

CANNOT_COMPILE = FailOnRecompileLimitHit, Unsupported, UserError  # into one graph


def many_recompiles() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=max(64, torch._dynamo.config.recompile_limit))
