"""Restores the form in which the rules know a padded product: one whose added rows are cut off at once.

Under `freezing`, Inductor joins the products of one padded input. Each part of the result is then cut on its own.
"""

from torch.fx import Graph

from fused_norm.patterns.nodes import SPLITS, aten, is_op, operand, pads_rows, sole_reader
from fused_norm.planning import editing
from fused_norm.planning.gemm.linear import PRODUCTS


def cut_before_splitting(graph: Graph) -> None:
    """Only views change places, so every tensor keeps its layout."""
    for product in [node for node in graph.nodes if is_op(node, *PRODUCTS)]:
        padding, split = operand(product, -2), sole_reader(product)
        if not (pads_rows(padding) and is_op(split, *SPLITS) and split.args[2:] in ((1,), (-1,))):
            continue
        own_rows = 0, 0, -operand(padding, 1)[-1]
        cuts = [reader for part in split.users for reader in part.users]
        if all(is_op(cut, aten.slice.Tensor) and cut.args[1:] == own_rows for cut in cuts):
            for cut in cuts:
                cut.replace_all_uses_with(operand(cut))
                graph.erase_node(cut)
            with graph.inserting_before(split):
                editing.take_view_of(split, editing.call(aten.slice.Tensor, product, *own_rows))
