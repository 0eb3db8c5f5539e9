"""Under Inductor's `freezing`, folds a norm's weight into the GEMMs after it, so that only `h` has to be stored.

This runs before Inductor looks in its cache. A cached graph finds frozen tensors by name in the graph that it is given,
so one that our pass made would be missing on a hit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fused_norm import compat
from fused_norm.patterns.nodes import MUL, RESHAPE_LIKE, is_cast, is_op, is_tensor, strip
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.planning import RULES, editing
from fused_norm.planning.choice import best_plan
from fused_norm.planning.gemm.chain import GemmChain
from fused_norm.planning.rule import Context

_WIDEST = 16  # times the norm's width. Beyond it, as for a vocabulary, the store is not worth a copy of the weights.
_COLUMNS_AT_ONCE = 2048


def fold_norm_weights(gm: GraphModule, context_of: Callable[[Norm], Context | str]) -> None:
    for root in list(filter(root_power, gm.graph.nodes)):
        norm = recognise(root)
        if isinstance(norm, Norm) and _frozen(gm, norm.weight) is not None and not norm.weight_offset:
            if norm.centered or isinstance(context := context_of(norm), str):
                continue
            bare = replace(norm, weight=None)
            # Choosing builds kernels, and only a chain's would ever run.
            plan = best_plan(RULES, bare, context) if any(GemmChain.plans(bare, context)) else None
            if isinstance(plan, GemmChain) and plan.first.y_stands_in:
                _fold(gm, norm, plan)


def _fold(gm: GraphModule, norm: Norm, chain: GemmChain) -> None:
    site = chain.producer.rows.region.site
    linears = chain.readers.linears
    weights = [_frozen(gm, linear.weight) for linear in linears]
    if any(weight is None for weight in weights) or not (found := _product_with_gamma(norm, site)):
        return
    if sum(weight.shape[1] / weight.shape[0] for weight in weights) > _WIDEST:
        return
    with compat.outside_of_compilation():
        folded = [_scaled(weight, _frozen(gm, norm.weight)) for weight in weights]
    if any(weight is None for weight in folded):
        return
    for linear, weight in zip(linears, folded, strict=True):
        with gm.graph.inserting_before(linear.steps[0]):
            linear.steps[0].replace_input_with(linear.weight, compat.add_frozen(gm, weight, like=linear.weight))
    product, without_gamma = found
    with gm.graph.inserting_before(product):
        editing.substitute([product], without_gamma)
    editing.erase_unused([*site, *(linear.weight for linear in linears)])


def _product_with_gamma(norm: Norm, site: dict[Node, None]) -> tuple[Node, Node] | None:
    """The one multiplication by gamma and its other operand, if only the norm's output depends on it."""
    found = [
        (node, other)
        for node in site
        if is_op(node, *MUL)
        for gamma, other in (node.args, node.args[::-1])
        if is_tensor(other) and strip(gamma, lambda each: is_cast(each) or is_op(each, *RESHAPE_LIKE)) is norm.weight
    ]
    return found[0] if len(found) == 1 and _only_reaches(found[0][0], norm.outputs, site) else None


def _only_reaches(node: Node, outputs: tuple[Node, ...], site: dict[Node, None]) -> bool:
    return node in outputs or (node in site and all(_only_reaches(user, outputs, site) for user in node.users))


def _frozen(gm: GraphModule, node: Node | None) -> Any:
    tensor = getattr(gm, str(node.target), None) if node and node.op == "get_attr" else None
    return tensor if compat.is_frozen(tensor) else None


def _scaled(weight: torch.Tensor, gamma: torch.Tensor) -> Any:
    """`None` where the product would overflow or lose digits, which float16 can.

    Each input channel must keep them too: a tiny gamma often belongs to a huge activation.
    """
    rounded = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
    for source, destination in zip(weight.split(_COLUMNS_AT_ONCE, 1), rounded.split(_COLUMNS_AT_ONCE, 1), strict=True):
        exact = source.float() * gamma.float().reshape(-1, 1)
        error, bound = destination.copy_(exact) - exact, torch.finfo(weight.dtype).eps / 2
        if not all((error.norm(dim=dim) <= bound * exact.norm(dim=dim)).all() for dim in (0, 1)):
            return None
    return rounded
