"""What Dynamo may and may not be asked to treat as a constant for the kernels' sake."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fused_norm import compat
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import alignment, hint, symbols

_ADDS = operator.add, operator.iadd, torch.add, "add", "add_"
_CLAMPS = torch.clamp, torch.clip, torch.clamp_min, torch.clamp_max, "clamp", "clamp_", "clip", "clamp_min", "clamp_max"
_ROOTS = torch.rsqrt, torch.sqrt, torch.pow, operator.pow, "rsqrt", "rsqrt_", "sqrt", "sqrt_", "pow"


def dynamic_symbols(gm: GraphModule, example_inputs: Sequence[Any]) -> frozenset[str]:
    """The sizes that must stay symbolic. Each new width recompiles, and Dynamo gives up if that happens too often."""
    if compat.is_ahead_of_time():  # where nothing would check a guard
        inputs = (node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder"))
        return frozenset().union(*(symbols(size) for each in inputs for size in getattr(each, "shape", [each])))
    if compat.is_near_recompile_limit():
        return frozenset().union(*(symbols(each) for each in example_inputs if isinstance(each, torch.SymInt)))
    return frozenset().union(*map(symbols, compat.sizes_marked_dynamic()))


def changing_symbols() -> frozenset[str]:
    return frozenset().union(*map(symbols, compat.sizes_seen_to_change()))


def input_alignments(example_inputs: Sequence[Any]) -> tuple[int, ...]:
    """Kernels are chosen for the offsets and symbolic strides of the first call, which Inductor's cache key lacks."""
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor) and each.dtype in DTYPES]
    return tuple(_alignment(each) for each in tensors if each.layout == torch.strided and not each.is_nested)


def _alignment(tensor: torch.Tensor) -> int:
    sizes, strides = ([hint(each) or 0 for each in sizes] for sizes in (tensor.shape, tensor.stride()))
    is_dense = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) == math.prod(sizes)
    steps = [] if is_dense else [stride for stride in strides if stride != 1]  # dense strides follow from the sizes
    return alignment([tensor.storage_offset(), *steps])


def specialize_eps(gm: GraphModule) -> None:
    """Has Dynamo trace again with eps as a guarded constant, since a CUDA graph would freeze a dynamic one.

    This only has to catch the usual spellings: a norm whose eps stays dynamic is declined.
    """
    if not compat.is_near_recompile_limit():
        reads = gm.graph.find_nodes(op="call_method", target="item")
        compat.restart_with_constant_floats([node.meta.get("example_value") for node in reads if _is_eps(node)])


def _is_eps(node: Node) -> bool:
    return any(add.target in _ADDS and any(root.target in _ROOTS for root in add.users) for add in node.users)


def specialize_code_bounds(gm: GraphModule) -> None:
    """The same for the floats that a quantizer clamps to, which tell its encoding. Torch 2.16 leaves them dynamic."""
    values = (node.meta.get("example_value") for node in gm.graph.nodes)
    quantizes = any(
        isinstance(each, torch.Tensor) and each.itemsize == 1 and each.dtype != torch.bool for each in values
    )
    if quantizes and not compat.is_near_recompile_limit():
        reads = gm.graph.find_nodes(op="call_method", target="item")
        compat.restart_with_constant_floats([node.meta.get("example_value") for node in reads if _is_bound(node)])


def _is_bound(node: Node) -> bool:
    return any(user.target in _CLAMPS or (user.target is operator.neg and _is_bound(user)) for user in node.users)
