"""`explain`: the report, from fake tensors."""

import contextvars
import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from fused_norm import compat, config
from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.compat.dry_run import CompileArguments
from fused_norm.compat.torchao import as_on_a_gpu
from fused_norm.ops.target import summarize
from fused_norm.passes import hook
from fused_norm.passes.findings import Findings, wanted
from fused_norm.report import Report, record
from fused_norm.sandbox.out_of_bounds import UsedUp
from fused_norm.sandbox.running import sandboxed
from fused_norm.sandbox.stand_ins import StandIns


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The report that compiling `model(*args, **kwargs)` would give. Nothing is computed, built or changed.

    Tensors on the CPU or the meta device stand for tensors on the chip in `config.emulate`, by default sm_90.
    """
    return dry_run(model, args, kwargs, Findings())


def dry_run(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    findings: Findings,
    dynamic: bool | None = None,
) -> Report:
    """`explain`, which also fills in `findings`."""
    # With every setting patched, what the model assigns to one ends with the patch.
    with record() as report, config.patch(config.current(), emulate=config.emulate or "sm_90"), as_on_a_gpu():
        try:
            contextvars.copy_context().run(_trace, model, args, kwargs, findings, dynamic)
        except (RuntimeError, UsedUp) as error:
            if isinstance(error, RuntimeError) and not dry_run_compat.needs_real_tensors(error):
                raise
            cause = summarize(error) if isinstance(error, RuntimeError) else error
            warnings.warn(f"the report stops where the model needs real values ({cause})", stacklevel=3)
    return report


def _trace(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], findings: Findings, dynamic: bool | None
) -> None:
    wanted.set(findings)
    compiled = dry_run_compat.compiled_as(model)
    dynamic, fullgraph = (compiled.dynamic, compiled.fullgraph) if compiled else (dynamic, False)
    stand_ins = StandIns()
    model, args, kwargs = stand_ins.of((model, args, kwargs))
    callees = _compiled_callees(stand_ins)

    def backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal compiled
        compiled = compiled or next(filter(None, map(callees.get, map(id, dry_run_compat.traced_code()))), None)
        untouched = GraphModule(gm, copy.deepcopy(gm.graph))
        # A backward graph is otherwise compiled at its first use, which never comes.
        with dry_run_compat.compiling_backward_at_once(findings.wants_kernels):
            compat.compile_fx(gm, example_inputs, inner_compile=run_passes_only, config_patches=_patches(compiled))
        return untouched.forward

    # After a graph break, code may call `torch.compile` itself. A forced backend would turn `fullgraph` off.
    with sandboxed(stand_ins), torch.compiler.set_stance(force_backend=None if fullgraph else backend):
        torch.compile(_call, backend=backend, dynamic=dynamic, fullgraph=fullgraph)(model, args, kwargs)


def _call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _compiled_callees(stand_ins: StandIns) -> dict[int, CompileArguments]:
    """The compiled models and functions within reach, by the id of the code that their stand-ins run."""
    callees = {}
    for original in stand_ins.originals():
        if arguments := dry_run_compat.compiled_as(original):
            fn = stand_ins.of(arguments.wrapped)
            if issubclass(type(original), nn.Module):  # any other `__call__` is one that a model may merely hold
                owner = getattr(fn, "__self__", fn)
                fn = getattr(owner, "forward", fn)
            callees[id(getattr(fn, "__code__", None))] = arguments
    return callees


def _patches(compiled: CompileArguments | None) -> dict[str, Any]:
    options = compat.stock_backend(compiled.mode, compiled.options or {}).config if compiled else {}
    return {hook.FLAG: True, **options, "fx_graph_cache": False, "fx_graph_remote_cache": False}


def run_passes_only(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """In the place of Inductor's inner compile."""
    if not options.get("is_backward") or ((findings := wanted.get()) and findings.wants_kernels):
        compat.run_post_grad_passes(gm, example_inputs, options.get("is_inference", False))
    return compat.never_called()
