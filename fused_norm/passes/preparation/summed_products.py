"""With `coordinate_descent_tuning`, Inductor spells a product of one row as a sum before our pass sees it.

Each becomes a GEMM again for the rules, and afterwards a sum again if none of them took it.
"""

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.gemm.spec import GEMM_DTYPES
from fused_norm.ops.shapes import equal
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import CAST, aten, is_cast, is_widening, operand, sole_reader, value
from fused_norm.patterns.products import factors_of
from fused_norm.planning import editing
from fused_norm.planning.traffic import is_stored

_WAS_A_SUM = "fused_norm_was_a_sum"


def spell_sums_as_gemms(graph: Graph) -> None:
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        factors, result = factors_of(total, rank=2), sole_reader(total)
        if not factors or not all(map(is_widening, factors)) or not is_cast(result):
            continue
        a, weight = map(operand, factors)
        is_plain = value(a).dtype == value(weight).dtype == value(result).dtype in GEMM_DTYPES
        # The sum would compute a weight on the fly, as from quantized values.
        if is_plain and equal(value(a).shape[0], 1) and is_stored(weight):
            with graph.inserting_before(total):
                product = editing.call(aten.mm.default, a, weight, like=total)
            product.meta[_WAS_A_SUM] = True
            _replace(result, product, [a, weight])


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
