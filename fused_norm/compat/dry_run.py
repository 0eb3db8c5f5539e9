"""The private PyTorch names that only a dry run needs."""

from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode

__all__ = ["FakeTensorMode"]


def uncompiled(fn: Any) -> Any:
    """What was passed to `torch.compile`, or `fn` itself."""
    return fn._orig_mod if isinstance(fn, torch._dynamo.OptimizedModule) else torch._dynamo.eval_frame.innermost_fn(fn)


def replaying_side_effects(enabled: bool) -> Any:
    return torch._dynamo.config.patch(replay_side_effects=enabled)


def compiling_backward_at_once(enabled: bool) -> Any:
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=enabled)


def code_being_compiled() -> Any:
    return next(iter(TracingContext.get_traced_code() or ()))


def forget_compiled(code: Any) -> None:
    torch._dynamo.eval_frame.reset_code(code)


def needs_real_tensors(error: Exception) -> bool:
    """Of a model that ran on fake ones. `Module.to` swaps fake parameters, and cannot once they have been traced."""
    cannot_swap = isinstance(error, RuntimeError) and str(error).startswith("_apply(): Couldn't swap")
    return cannot_swap or isinstance(error, DataDependentOutputException | DynamicOutputShapeException)
