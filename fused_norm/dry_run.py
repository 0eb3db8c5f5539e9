"""`explain`: the report, from fake tensors."""

import copy
import inspect
import itertools
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fused_norm import compat, config
from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.fake_copy import fake_copy
from fused_norm.ops.target import summarize
from fused_norm.passes import hook
from fused_norm.passes.findings import Findings, wanted
from fused_norm.report import Report, record

_calls = itertools.count()


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """The report that compiling `model(*args, **kwargs)` would give. Nothing is computed and no kernel is built.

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
    fake_mode = dry_run_compat.FakeTensorMode(allow_non_fake_inputs=True)
    model, args, kwargs = fake_copy((dry_run_compat.uncompiled(model), args, kwargs), fake_mode)
    frames = []

    def call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        frames.append(dry_run_compat.code_being_compiled())
        stand_in = GraphModule(gm, copy.deepcopy(gm.graph))
        patches = {hook.FLAG: True, "fx_graph_cache": False, "fx_graph_remote_cache": False}
        # A backward graph is otherwise compiled at its first use, which never comes.
        with dry_run_compat.compiling_backward_at_once(findings.wants_kernels):
            compat.compile_fx(gm, example_inputs, inner_compile=run_passes_only, config_patches=patches)
        return stand_in.forward

    # A code object of its own gives each call a clean slate in Dynamo, which remembers shapes by code.
    entry = types.FunctionType(call.__code__.replace(co_name=f"explain_{next(_calls)}"), globals())
    token = wanted.set(findings)
    try:
        # What a plain function closes over was not copied, so its writes are dropped.
        side_effects = dry_run_compat.replaying_side_effects(not inspect.isfunction(model))
        with record() as report, config.patch(emulate=config.emulate or "sm_90"), side_effects, fake_mode:
            torch.compile(entry, backend=backend, dynamic=dynamic)(model, args, kwargs)
    except RuntimeError as error:
        if not dry_run_compat.needs_real_tensors(error):
            raise
        warnings.warn(f"the report stops where the model needs real values ({summarize(error)})", stacklevel=3)
    finally:
        wanted.reset(token)
        for code in frames:
            dry_run_compat.forget_compiled(code)
    return report


def run_passes_only(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """In the place of Inductor's inner compile."""
    if not options.get("is_backward") or ((findings := wanted.get()) and findings.wants_kernels):
        compat.run_post_grad_passes(gm, example_inputs, options.get("is_inference", False))
    return compat.never_called()
