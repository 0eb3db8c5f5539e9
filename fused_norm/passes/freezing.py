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
from fused_norm.patterns import editing
from fused_norm.patterns.gemm_chain import GemmChain
from fused_norm.patterns.nodes import MUL, RESHAPE_LIKE, is_cast, is_op, is_tensor, strip
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.patterns.rule import Context


def fold_norm_weights(gm: GraphModule, context_of: Callable[[Norm], Context | str]) -> None:
    for root in list(filter(root_power, gm.graph.nodes)):
        norm = recognise(root)
        if isinstance(norm, Norm) and _frozen(gm, norm.weight) is not None and not norm.weight_offset:
            if isinstance(context := context_of(norm), str):
                continue
            chain = GemmChain.match(replace(norm, weight=None), context)
            if chain and context.check(chain) is None and chain.first_call.h_stands_for_y:
                _fold(gm, norm, chain)
    gm.recompile()


def _fold(gm: GraphModule, norm: Norm, chain: GemmChain) -> None:
    def is_gamma(arg: Any) -> bool:
        return strip(arg, lambda node: is_cast(node) or is_op(node, *RESHAPE_LIKE)) is norm.weight

    site = chain.producer.rows.site
    products = [
        node for node in site if is_op(node, *MUL) and all(map(is_tensor, node.args)) and any(map(is_gamma, node.args))
    ]
    linears = [linear for projection in chain.readers.projections for linear in projection.linears]
    if len(products) != 1 or not _only_reaches(products[0], norm.outputs, site):
        return
    with compat.outside_of_compilation():
        folded = [_scaled(_frozen(gm, linear.weight), _frozen(gm, norm.weight)) for linear in linears]
    if any(weight is None for weight in folded):
        return
    for linear, weight in zip(linears, folded, strict=True):
        with gm.graph.inserting_before(linear.steps[0]):
            linear.steps[0].replace_input_with(linear.weight, compat.add_frozen(gm, weight, like=linear.weight))
    (product,) = products
    with gm.graph.inserting_before(product):
        editing.substitute([product], next(arg for arg in product.all_input_nodes if not is_gamma(arg)))
    editing.erase_unused([*site, *(linear.weight for linear in linears)])
    for linear in linears:
        if not gm.graph.find_nodes(op="get_attr", target=linear.weight.target) and hasattr(
            gm, str(linear.weight.target)
        ):
            delattr(gm, str(linear.weight.target))


def _only_reaches(node: Node, outputs: tuple[Node, ...], site: dict[Node, None]) -> bool:
    return node in outputs or (node in site and all(_only_reaches(user, outputs, site) for user in node.users))


def _frozen(gm: GraphModule, node: Node | None) -> Any:
    tensor = getattr(gm, str(node.target), None) if node and node.op == "get_attr" else None
    return tensor if compat.is_frozen(tensor) else None


def _scaled(weight: torch.Tensor | None, gamma: torch.Tensor) -> Any:
    """`None` where the product would overflow or lose digits, which float16 can."""
    if weight is None:
        return None
    exact = weight.float() * gamma.float().reshape(-1, 1)
    rounded = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device).copy_(exact)
    error = (rounded - exact).norm(dim=0)
    return rounded if bool((error <= torch.finfo(weight.dtype).eps / 2 * exact.norm(dim=0)).all()) else None
