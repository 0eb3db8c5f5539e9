"""Lowers each of our ops to a `Launch`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fused_norm import compat
from fused_norm.compat import V, ir
from fused_norm.ops import norm_backward
from fused_norm.ops.aiter_target import chip_to_launch_on
from fused_norm.ops.attention import AttentionCall, attention
from fused_norm.ops.attention_launcher import attention_launcher
from fused_norm.ops.backward_launcher import backward_launcher
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.dropout import DropoutMaskCall, dropout_mask, mask_launcher
from fused_norm.ops.gemm.call import GemmCall, gemm
from fused_norm.ops.head import HeadCall, head
from fused_norm.ops.head_launcher import head_launcher
from fused_norm.ops.norm_backward import NormBackwardCall
from fused_norm.ops.norm_rope import NormRopeCall, norm_rope
from fused_norm.ops.plan import plan_launcher
from fused_norm.ops.rope_launcher import rope_launcher
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.passes import in_place
from fused_norm.passes.launch import Launch, Launcher, expression, was_read
from fused_norm.patterns.gradient import is_backward
from fused_norm.planning.editing import AS_TRACED

Outputs = dict[str, torch.Tensor]
Describe = Callable[[Any, Any, Outputs], tuple[Any, list[Any]]]


def _lowers(op: Any, call_type: type[Any], make_launcher: Callable[..., Any]) -> Callable[[Describe], Describe]:
    """For a function that gives what `make_launcher` is made from, and the launch's arguments.

    It gets the call twice: with fake tensors, and with Inductor's buffers in their places. Then come its outputs.
    """

    def register(describe: Describe) -> Describe:
        @compat.register_lowering(op)
        def lower(*args: Any, **kwargs: Any) -> list[Any]:
            node = V.graph.current_node
            # A saved tensor reaches the backward graph with whatever strides Inductor gave it.
            as_traced = node.meta.get(AS_TRACED) if V.graph.is_backward else None
            call = as_traced or from_nodes(call_type, node.args, node.kwargs)
            with node.meta["val"][0].fake_mode:
                outputs = call.empty_outputs()
            outputs |= (places := in_place.places_for(node, call, list(outputs)))
            given = call_type(*args, **kwargs)
            buffers = call_type(*map(_as_traced, given, call))
            names, overwritten = list(outputs), in_place.overwritten_by(node, given, buffers, list(outputs))
            outputs = {name: output for name, output in outputs.items() if name not in overwritten}
            plan, arguments = describe(call, buffers, outputs)
            device = node.meta["val"][0].device
            chip = chip_to_launch_on(device)
            tuned = getattr(call, "tuned", None)
            launch = Launch(
                Launcher(make_launcher, (plan, chip, *filter(None, [tuned]))),
                arguments,
                outputs,
                bool(places) or not _has_large_gradients(node),
                list(overwritten.values()),
            )
            results = {name: ir.TensorBox.create(buffer) for name, buffer in launch.buffers.items()} | overwritten
            return [results[name] for name in names]

        return describe

    return register


def _has_large_gradients(node: Node) -> bool:
    """Inductor would keep one layer's for the next, on top of attention's workspace, which it does not count.

    In C++ it would be worse: what it has not planned is allocated at the start.
    """
    return node.target is gemm and is_backward(node) and not V.graph.cpp_wrapper


def _as_traced(lowered: Any, fake: Any) -> Any:
    """Puts an input in memory with the strides that the guards saw. Inductor may since have padded a saved tensor."""
    if isinstance(fake, list | tuple):
        return list(map(_as_traced, lowered, fake))
    if not isinstance(fake, torch.Tensor):
        return lowered
    return ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(lowered), fake.stride())


def _are_settled(weights: Sequence[Any], a: Any) -> bool:
    """Whether a kernel may load them while the kernel before it runs.

    Nothing in this graph has written them, and the kernel that computes `a` has waited for whatever did before.
    """
    return all(map(compat.is_untouched_input, weights)) and not compat.is_input(a)


@_lowers(rows, RowsCall, row_launcher)
def _rows(call: RowsCall, buffers: RowsCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    arguments = call.launch_arguments(buffers, list(outputs), expression, lambda *product: product)
    return call.spec(), [*arguments, *map(expression, call.spacings(outputs))]


@_lowers(norm_rope, NormRopeCall, rope_launcher)
def _norm_rope(call: NormRopeCall, buffers: NormRopeCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    return call.spec(), call.launch_arguments(buffers, list(outputs), (call.eps, buffers.eps_factor))


@_lowers(attention, AttentionCall, attention_launcher)
def _attention(call: AttentionCall, buffers: AttentionCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    caches, is_in_place = [buffers.keys, buffers.values], bool(call.new) and "keys" not in outputs
    is_settled = _are_settled(caches, buffers.q) and all(
        call.mask_is_settled and was_read(each) for each in buffers.mask
    )
    written = [*outputs, *caches * is_in_place]
    return call.spec(is_in_place), call.launch_arguments(buffers, written, (call.eps, buffers.eps_factor), is_settled)


@_lowers(gemm, GemmCall, plan_launcher)
def _gemm(call: GemmCall, buffers: GemmCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    if call.output_stride and not all(itertools.starmap(call.can_write, outputs.items())):
        call = call._replace(output_stride=0)
    plan = call.plan(_are_settled([*buffers.weights, *buffers.scales[: len(call.weights)]], buffers.a))
    return plan, call.launch_arguments(buffers, list(plan.outputs), expression, lambda *product: product)


@_lowers(norm_backward.norm_backward, NormBackwardCall, backward_launcher)
def _norm_backward(call: NormBackwardCall, buffers: NormBackwardCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    return call.plan(), call.launch_arguments(buffers, list(outputs), expression, lambda *product: product)


@_lowers(dropout_mask, DropoutMaskCall, mask_launcher)
def _dropout_mask(call: DropoutMaskCall, buffers: DropoutMaskCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    return call.probability, [buffers.seeds, call.seed, *outputs]


@_lowers(head, HeadCall, head_launcher)
def _head(call: HeadCall, buffers: HeadCall, outputs: Outputs) -> tuple[Any, list[Any]]:
    return call.plan(list(outputs)), call.launch_arguments(buffers, list(outputs))
