"""Tells attention that its mask is causal, where the graph builds that mask from constants.

transformers does so when it is traced without an `attention_mask`. The kernel then skips half of the scores.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.ops.shapes import equal, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import ATTENTION_BACKWARDS, ATTENTIONS, BIAS_NAMES, bias_of, named_arguments
from fused_norm.patterns.masks import mask_of
from fused_norm.patterns.nodes import is_op, is_tensor, op_name, value
from fused_norm.planning import editing

_MOST_BYTES = 2**28  # of a step, which is computed on the CPU once for a graph
_RULES_OUT = -65504.0  # what PyTorch makes of a boolean mask for cuDNN, and anything lower


def flag_causal_masks(graph: Graph) -> None:
    is_causal = functools.cache(_is_lower_triangle)
    for call in [node for node in graph.nodes if is_op(node, *ATTENTIONS, *ATTENTION_BACKWARDS)]:
        if not (bias := bias_of(call)) or not (fills := (mask := mask_of(bias)).fills):
            continue
        queries, keys = (value(named_arguments(call)[name]).shape[-2] for name in ("query", "key"))
        is_square = equal(queries, keys) and not symbols(queries)
        if is_square and max(fills) == 0 and min(fills) <= _RULES_OUT and is_causal(mask.source, not fills[0], queries):
            _assign(call, dict.fromkeys(BIAS_NAMES) | {"is_causal": True})
            editing.erase_unused(nodes.ancestors([bias], lambda node: not nodes.holds_data(node)))


def _is_lower_triangle(mask: Node, is_kept: bool, tokens: Any) -> bool:
    """Whether it has that value on and below the diagonal, and nowhere else."""
    steps = sorted(nodes.ancestors([mask]))
    if not all(map(_is_constant_step, steps)) or tuple(value(mask).shape[-2:]) != (tokens, tokens):
        return False
    known: dict[Node, Any] = {}
    with compat.outside_of_compilation():
        for step in steps:
            args, kwargs = torch.fx.map_arg((step.args, step.kwargs), known.__getitem__)
            kwargs = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
            is_moved = step.target is torch.ops.prims.device_put.default
            known[step] = args[0] if is_moved else step.target(*args, **kwargs)  # type: ignore[operator]
        triangle = torch.ones(tokens, tokens, dtype=torch.bool, device="cpu").tril_()
        return torch.equal(known[mask], (triangle if is_kept else ~triangle).expand_as(known[mask]))


def _is_constant_step(node: Node) -> bool:
    """In integers, which the CPU computes as the GPU does."""
    if not is_tensor(node) or getattr(node.target, "namespace", None) not in ("aten", "prims") or node.is_impure():
        return False
    tensor, is_unset = value(node), "empty" in op_name(node) or "rand" in op_name(node)
    is_small = not symbols(tensor.numel()) and tensor.numel() * tensor.itemsize <= _MOST_BYTES
    return is_small and not (
        is_unset or tensor.is_floating_point() or any(compat.mutates(user.target) for user in node.users)
    )


def _assign(call: Any, changes: dict[str, Any]) -> None:
    for index, name in enumerate(compat.argument_names(call.target)):
        if name in changes and index < len(call.args):
            call.update_arg(index, changes[name])
        elif name in changes:
            call.update_kwarg(name, changes[name])
