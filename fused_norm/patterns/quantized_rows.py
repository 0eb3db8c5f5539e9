"""Finds, from a product's codes, the 16-bit rows and the recipe that they come from."""

from dataclasses import replace

from torch.fx import Node

from fused_norm.ops.shapes import equal, hint
from fused_norm.patterns.nodes import dtype_name, is_pointwise, is_tensor, strip, value
from fused_norm.patterns.quant_reader import RecipeReader, Values
from fused_norm.patterns.quantized_product import QuantizedProduct
from fused_norm.patterns.terms import Unreadable, keeps_order
from fused_norm.program.recipe import AMAX, TENSOR_AMAX, Recipe, missing_operation

_FURTHEST = 24  # steps back from the codes


def rows_quantized_for(product: QuantizedProduct) -> tuple[Node, Recipe] | None:
    """Where the recipe needs nothing but the rows, and its one scale is the product's."""
    codes, (rows, k) = strip(product.a, keeps_order), value(product.a).shape
    pending = {codes}
    for _ in range(_FURTHEST):
        if not pending:
            break
        pending.remove(node := max(pending))
        has_rows = value(node).dtype == product.dtype and equal(value(node).shape[-1], k)
        if has_rows and (recipe := _recipe(product, node, codes)):
            return node, recipe
        if is_pointwise(node) or keeps_order(node):
            inputs = filter(is_tensor, node.all_input_nodes)
            pending.update(each for each in inputs if value(each).ndim and equal(value(each).numel(), rows * k))
    return None


def _recipe(product: QuantizedProduct, source: Node, codes: Node) -> Recipe | None:
    assert product.a_scales is not None
    if codes not in (values := Values(source, dims=1)).codes():
        return None
    try:
        recipe = (reader := RecipeReader(values)).recipe(codes)
        scale = reader.read(product.a_scales)
    except Unreadable:
        return None
    rows, k = map(hint, value(product.a).shape)
    group, count = product.quantization.group or k, hint(value(product.a_scales).numel())
    recipe = replace(recipe, scales=((scale, "rows" if count > 1 else "scalar"),))
    statistics = {leaf for leaf in recipe.leaves() if leaf[0] != "constant"}
    fits = (statistics, count) in [({AMAX}, rows * k // group), *[({TENSOR_AMAX}, 1)] * (group == k)]
    is_exact = recipe.precision == dtype_name(source) and not missing_operation(scale)
    return recipe if fits and is_exact and recipe.group == group and value(product.a_scales).is_contiguous() else None
