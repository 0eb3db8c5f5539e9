"""Spares our compiles two of Dynamo's graph breaks. Under any other backend, Dynamo does as it did."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.inductor import inductor
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SkipFunctionVariable, UserDefinedObjectVariable, VariableTracker

INDUCTOR = inductor


def install(is_ours: Callable[[], bool]) -> None:
    _trace_through_hub_kernel_scopes(is_ours)
    if torch.__version__ < "2.13":
        _trace_through_find_spec(is_ours)


def current_backend() -> tuple[Any, dict[str, Any]]:
    """What Dynamo is tracing for, less its wrappers, and with which options."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    options: dict[str, Any] = {}
    while not isinstance(backend, torch._TorchCompileInductorWrapper):
        if isinstance(backend, torch._TorchCompileWrapper):
            backend, options = backend.compiler_fn, options or backend.kwargs.get("options") or {}
        elif isinstance(backend, functools.partial):
            backend, options = backend.func, options or backend.keywords.get("options") or {}
        elif hasattr(backend, "__wrapped__"):
            backend = backend.__wrapped__
        elif hasattr(getattr(backend, "__self__", None), "backend_compile_fn"):  # DDP's, which splits the graph
            backend = backend.__self__.backend_compile_fn
        else:
            return backend, options
    return INDUCTOR, backend.config


def _trace_through_hub_kernel_scopes(is_ours: Callable[[], bool]) -> None:
    """The `kernels` package sets a global for the length of each attention call in transformers, and then restores it.
    Inside a checkpoint Dynamo takes that for a lasting change, and leaves every layer uncompiled."""
    check = SideEffects.check_allowed_side_effect

    @functools.wraps(check)
    def check_allowed_side_effect(self: SideEffects, item: Any) -> bool:
        kind = type(item.value if isinstance(item, UserDefinedObjectVariable) else None)
        is_scope = kind.__name__ == "CompileableContextVar" and kind.__module__.startswith("kernels.")
        return (is_scope and is_ours()) or check(self, item)

    SideEffects.check_allowed_side_effect = check_allowed_side_effect  # type: ignore[method-assign]


def _trace_through_find_spec(is_ours: Callable[[], bool]) -> None:
    """Dynamo breaks the graph where torchao asks whether a package is installed, which parts a norm from its quantizer.
    From 2.13 it takes the answer as a constant."""
    call = SkipFunctionVariable.call_function

    @functools.wraps(call)
    def call_function(self: SkipFunctionVariable, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        is_question = self.value is importlib.util.find_spec and not kwargs
        if is_question and all(each.is_python_constant() for each in args) and is_ours():
            spec = self.value(*(each.as_python_constant() for each in args))
            return UserDefinedObjectVariable(spec) if spec else VariableTracker.build(tx, None)
        return call(self, tx, args, kwargs)

    SkipFunctionVariable.call_function = call_function  # type: ignore[method-assign]
