"""Adds our pass to each compilation that has Inductor's `fused_norm` flag on."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fused_norm import compat, config, report
from fused_norm.compat import V, flag, inductor_config, packages
from fused_norm.compat.settings import wants_batch_invariance
from fused_norm.compat.training import is_in_a_custom_forward
from fused_norm.context_variables import bound
from fused_norm.kernels import cache
from fused_norm.ops.target import Target, check_chip_name, find_target
from fused_norm.passes import failed_builds, findings, specialization
from fused_norm.passes.fusion import FusionPass
from fused_norm.passes.hoisting import NoHoistingPastLaunches
from fused_norm.passes.origins import Origins
from fused_norm.passes.training import BackwardPass, ForwardPass, JointPass
from fused_norm.planning.cost_rule import is_fitted_to

log = logging.getLogger(__name__)

FLAG = flag.FLAG
# Before Inductor's own patterns, which would move the add into an addmm, or an addmm's bias out of it.
_HOOK = "post_grad_custom_pre_pass"
_JOINT_HOOK = "joint_custom_post_pass"


def compile_fx(
    stock: compat.CompileFx,
    model_: GraphModule,
    example_inputs_: Sequence[Any],
    inner_compile: Callable[..., Any],
    config_patches: dict[str, Any],
    **kwargs: Any,
) -> Any:
    """Inductor's pass hooks belong to the user, who may assign them at any time, so ours join in for each compile."""
    patches = config_patches
    users_hook, users_joint_hook, cuda_graphs, cores = (
        patches.get(name, getattr(inductor_config, name))
        for name in (_HOOK, _JOINT_HOOK, "triton.cudagraphs", "compile_threads")
    )
    retrying = partial(failed_builds.retrying, cores=cores or 1)
    if config.emulate is not None:
        check_chip_name(config.emulate)
    gpus = _gpus(model_, example_inputs_)
    if (gpus or config.emulate) and isinstance(model_, GraphModule):
        specialization.specialize_code_bounds(model_)
        if cuda_graphs:
            specialization.specialize_eps(model_)
    # Another thread may assign them meanwhile, and a backward graph is compiled at its first use.
    our_settings = config.current()
    our_settings["batch_invariant"] = our_settings["batch_invariant"] or wants_batch_invariance(patches)
    fusion = FusionPass(
        Origins(model_),
        uses_gpu=bool(gpus),
        dynamic_symbols=specialization.dynamic_symbols(model_, example_inputs_),
        changing_symbols=specialization.changing_symbols(),
        input_alignments=specialization.input_alignments(example_inputs_),
        findings=findings.wanted.get(),
        may_be_recomputed=_may_be_a_reentrant_checkpoint(example_inputs_),
    )

    def compile_graph(joint_pass: JointPass, gm: GraphModule, *args: Any, **options: Any) -> Any:
        def compile_with(graph_pass: compat.CustomGraphPass) -> Any:
            with inductor_config.patch({_HOOK: compat.append_pass(users_hook, graph_pass)}):
                return inner_compile(gm, *args, **options)

        def compile_frozen() -> Any:
            fusion.prepare_frozen_graph(gm)
            return compile_with(fusion)

        # These two cannot be traced anew: Dynamo is done with the one, and the other's parameters may be gone.
        if options.get("is_backward"):
            with config.patch(our_settings), compat.with_settings_for_cpp():
                return retrying(partial(compile_with, BackwardPass(fusion)))
        with V.set_choices_handler(NoHoistingPastLaunches(V.choices)):
            if not options.get("is_inference"):
                return compile_with(ForwardPass(joint_pass))
            return retrying(compile_frozen) if inductor_config.freezing else compile_with(fusion)

    restore_signature = compat.signature_restorer(model_)

    def compile_all() -> Any:
        if gpus and not fusion.findings and _may_need_its_first_kernels(gpus):
            failed_builds.expect_orders()
        joint_pass = JointPass(fusion)
        hooks = {_HOOK: compat.append_pass(users_hook, fusion)}
        hooks[_JOINT_HOOK] = compat.append_pass(users_joint_hook, joint_pass)
        fusion.take_sites()  # of an earlier try
        restore_signature()
        compat.forget_empty_sources(model_)
        return stock(model_, example_inputs_, partial(compile_graph, joint_pass), patches | hooks, **kwargs)

    try:
        with config.patch(our_settings), bound(packages.is_ours, True):
            compiled = retrying(compile_all, traces_anew=True)
    finally:
        sites = fusion.take_sites()
        compat.forget_constant_floats()
    _announce(sites)
    return compiled


def _gpus(gm: torch.nn.Module, example_inputs: Sequence[Any]) -> set[torch.device]:
    values = [node.meta.get("example_value") for node in gm.graph.nodes] if isinstance(gm, GraphModule) else []
    return {each.device for each in (*example_inputs, *values) if isinstance(each, torch.Tensor) and each.is_cuda}


def _may_need_its_first_kernels(gpus: Iterable[torch.device]) -> bool:
    """A process that has some is likely to have the rest, and an unfitted GPU builds each as it checks it."""
    if cache.counters.loaded or not torch.cuda.is_available():  # fake tensors need no GPU
        return False
    targets = (find_target(gpu, config.emulate) for gpu in gpus)
    return any(isinstance(each, Target) and is_fitted_to(each) for each in targets)


def _may_be_a_reentrant_checkpoint(example_inputs: Sequence[Any]) -> bool:
    """That runs a function without gradients, on activations that have them, and later once more with them."""
    if is_in_a_custom_forward():  # where only the first graph's inputs have them
        return True
    tensors = (each for each in example_inputs if isinstance(each, torch.Tensor))
    return any(each.requires_grad and not isinstance(each, torch.nn.Parameter) for each in tensors)


def _announce(sites: list[report.Site]) -> None:
    for site in sites:
        outcome = "fused" if site.fused else "not fused"
        outcome += f", absorbing {sorted(site.absorbed)}" if site.fused or site.absorbed else ""
        reason = f": {site.reason}" if site.reason else ""
        log.info("%s %s at %s %s%s", site.kind, site.module, site.source, outcome, reason)
    compat.trace_artifact("fused_norm_report", "json", report.Report(sites).to_json)
    report.publish(sites)
