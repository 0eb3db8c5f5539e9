"""The private PyTorch names that only a dry run needs."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import convert_frame, eval_frame, pgo, trace_rules
from torch._dynamo.utils import CleanupManager, counters
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

outside_of_fake_mode = unset_fake_temporarily
COMPILERS = "torch._dynamo.convert_frame.", "torch._inductor."  # every compile has one of these on its stack


def new_fake_mode() -> FakeTensorMode:
    """One that writes to no real tensor. Left to itself, it takes `real += 1` for a constant and computes it."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    dispatch = mode.dispatch

    def fake_if_real(tensor: Tensor) -> Tensor:
        return mode.from_tensor(tensor) if type(tensor) in (Tensor, torch.nn.Parameter) else tensor

    def dispatch_on_fakes(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            args, kwargs = tree_map_only(Tensor, fake_if_real, (args, kwargs))
        return dispatch(func, types, args, kwargs or {})

    mode.dispatch = dispatch_on_fakes  # type: ignore[method-assign]  # higher-order ops would not know a subclass
    return mode


def fake_like(tensor: Tensor, fake_mode: FakeTensorMode) -> Tensor | None:
    """With its subclass, gradient and base. The CPU stands for the meta device, where some ops decompose otherwise."""

    def make_fake(make_meta: Callable[[], Tensor], device: Any) -> FakeTensor:
        with no_dispatch():
            return FakeTensor(fake_mode, make_meta(), torch.device("cpu" if str(device) == "meta" else device))

    convert: Any = fake_mode.fake_tensor_converter.meta_converter
    try:
        fake = convert(tensor, callback=make_fake)
    except (AssertionError, RuntimeError):  # a nested tensor, say
        return None
    if isinstance(fake, FakeTensor) and fake.is_meta:  # a view is given its original's device
        fake.fake_device = torch.device("cpu")
    return None if fake is NotImplemented else fake


class CompileArguments(NamedTuple):
    """Of a call to `torch.compile`."""

    wrapped: Any
    mode: str | None = None
    options: dict[str, Any] | None = None
    dynamic: bool | None = None
    fullgraph: bool = False


def compile_arguments(function: Any) -> CompileArguments | None:
    """If `function` is what `torch.compile` returned. The options of a backend that is not Inductor's are left out."""
    if type(function) is not FunctionType or function.__code__.co_filename != eval_frame.__file__:
        return None
    variables = inspect.getclosurevars(function).nonlocals
    if not isinstance(context := variables.get("self"), eval_frame.OptimizeContext) or "fn" not in variables:
        return None
    backend: Any = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    settings: dict[str, Any] = {}
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        settings = {"options": backend.config}
    elif isinstance(backend, torch._TorchCompileWrapper) and backend.compiler_name.startswith("fused_norm"):
        settings = backend.kwargs
    wrapped = variables["fn"]
    if getattr(wrapped, "__globals__", None) is vars(torch._dynamo.external_utils):  # a frame for one of torch.nn's
        wrapped = inspect.getclosurevars(wrapped).nonlocals.get("fn", wrapped)
    return CompileArguments(wrapped, **settings, dynamic=context._dynamic, fullgraph=context.fullgraph)


def compiled_as(model: Any) -> CompileArguments | None:
    """The arguments with which a call to `model` would be compiled."""
    return next(filter(None, map(compile_arguments, _entry_points(model))), None)


def _entry_points(model: Any) -> list[Any]:
    if issubclass(type(model), torch.nn.Module):
        return [model._compiled_call_impl, *_entry_points(getattr(model, "forward", None))]
    return [model.__func__ if type(model) is MethodType else model]


def users_globals() -> list[tuple[dict[str, Any], list[str]]]:
    """The variables in which PyTorch keeps the hooks for all modules and all optimizers, and parametrized weights."""
    modules = torch.nn.modules.module, sys.modules[torch.optim.Optimizer.__module__]
    hooks = [(vars(module), [name for name in vars(module) if name.startswith("_global_")]) for module in modules]
    return [*hooks, (vars(torch.nn.utils.parametrize), ["_cache"])]


def is_registered_with_dynamo(function: FunctionType) -> bool:
    """By its id, as with `allow_in_graph`."""
    return (
        trace_rules.is_callable_allowed(function)
        or trace_rules.is_callable_disallowed(function)
        or id(function) in trace_rules._polyfilled_function_ids
    )


def never_trace(function: Callable[..., Any]) -> None:
    """Unlike `torch.compiler.disable`, this adds nothing to the cost of a call."""
    eval_frame.skip_code(function.__code__)


def native_writers() -> list[tuple[Any, str]]:
    """The methods in which `torch.save`, `torch.export.save` and `torch.jit.save` open their files."""
    scripts = [getattr(torch._C, name, None) for name in ("ScriptModule", "ScriptFunction")]  # deprecated
    savers = [(kind, name) for kind in scripts for name in ("save", "_save_for_mobile")]
    return [(torch._C.PyTorchFileWriter, "__init__"), *savers]


def compiling_backward_at_once(enabled: bool) -> Any:
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=enabled)


def traced_code() -> list[CodeType]:
    """The frame being compiled, and the functions that it inlines."""
    return TracingContext.get_traced_code() or []


@contextlib.contextmanager
def forgetful_dynamo() -> Iterator[None]:
    """Dynamo starts with no shapes in mind, and afterwards remembers only what it did before."""
    shapes, counted, seen = pgo._CODE_STATE, copy.deepcopy(counters), convert_frame.input_codes
    pgo._CODE_STATE, convert_frame.input_codes = None, convert_frame.Tracker()
    with_globals, backends = set(CleanupManager.instance.values), set(eval_frame.cached_backends)
    try:
        yield
    finally:
        for reference in convert_frame.input_codes.seen:
            if (code := reference()) and code not in seen:
                eval_frame.reset_code(code)
        for code_id in CleanupManager.instance.values.keys() - with_globals:
            CleanupManager.instance._remove_id(code_id)  # takes its compiled functions out of the user's globals
        for backend_id in eval_frame.cached_backends.keys() - backends:
            del eval_frame.cached_backends[backend_id]
        pgo._CODE_STATE, convert_frame.input_codes = shapes, seen
        counters.clear()
        counters.update(counted)


def needs_real_tensors(error: Exception) -> bool:
    """Of a model that ran on fake ones, which have no history, and which `Module.to` cannot swap once traced."""
    refusals = "_apply(): Couldn't swap", "Internal error: Tried to backward() through example input"
    is_refused = isinstance(error, RuntimeError) and str(error).startswith(refusals)
    return is_refused or isinstance(error, DataDependentOutputException | DynamicOutputShapeException)
