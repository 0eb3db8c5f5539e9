"""With `coordinate_descent_tuning`, Inductor spells a product of one row as a sum before our pass sees it.

Each becomes a GEMM again for the rules, and afterwards a sum again if none of them took it.
"""

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.gemm.config import GEMM_DTYPES
from fused_norm.ops.shapes import equal
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import CAST, aten, is_cast, is_widening, operand, sole_reader, value
from fused_norm.patterns.products import factors_of
from fused_norm.planning import editing
from fused_norm.planning.traffic import is_stored

_WAS_A_SUM = "fused_norm_was_a_sum"


def spell_sums_as_gemms(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if not (factors := factors_of(total, rank=2)) or not _was_widened_for_a_product(factors[1]):
            continue
        a, weight = nodes.strip(factors[0], is_widening), operand(factors[1])
        dtype, result = value(weight).dtype, reader if is_cast(reader := sole_reader(total)) else total
        # The sum would compute a weight on the fly, as from quantized values.
        if dtype in GEMM_DTYPES and equal(value(a).shape[0], 1) and is_stored(weight):
            with graph.inserting_before(total):
                narrow = a if value(a).dtype == dtype else editing.call(CAST, a, dtype, like=total)
                product = editing.call(aten.mm.default, narrow, weight, like=total)
            product.meta[_WAS_A_SUM] = True
            _replace(result, product, [a, weight])


def _was_widened_for_a_product(weight: Node) -> bool:
    """Then the product was in 16 bits, even where Inductor has since dropped the casts on either side of it."""
    return is_widening(weight) and str(weight.meta.get("original_aten")) == str(aten.mm.default)


def restore_sums(graph: Graph) -> None:
    for product in graph.find_nodes(op="call_function", target=aten.mm.default):
        if _WAS_A_SUM in product.meta:
            with graph.inserting_before(product):
                a, weight = (editing.call(CAST, each, torch.float32, like=product) for each in product.args)
                spread = (editing.call(aten.unsqueeze.default, *each) for each in ((a, 2), (weight, 0)))
                total = editing.call(aten.sum.dim_IntList, editing.call(aten.mul.Tensor, *spread), [1])
                _replace(product, editing.call(CAST, total, value(product).dtype), product.all_input_nodes)


def _replace(old: Node, new: Node, inputs: list[Node]) -> None:
    steps = nodes.between(inputs, [old])
    with old.graph.inserting_before(new.next):
        editing.substitute([old], new)
    editing.erase_unused(steps)
