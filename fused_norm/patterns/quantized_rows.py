"""Finds, from a product's codes, the 16-bit rows and the recipe that they come from."""

from dataclasses import replace

from torch.fx import Node

from fused_norm.kernels.gemm.config import GEMM_DTYPES
from fused_norm.ops.shapes import equal, hint
from fused_norm.patterns.nodes import ancestors, dtype_name, is_pointwise, is_tensor, strip, value
from fused_norm.patterns.quant_reader import RecipeReader, Values
from fused_norm.patterns.quantized_product import QuantizedProduct
from fused_norm.patterns.terms import Unreadable, keeps_order
from fused_norm.program.recipe import AMAX, TENSOR_AMAX, Recipe, missing_operation

_FURTHEST = 4  # of the 16-bit tensors before the codes


def rows_quantized_for(product: QuantizedProduct) -> tuple[Node, Recipe] | None:
    """Where the recipe needs nothing but the rows, and its one scale is the product's."""
    codes, count = strip(product.a, keeps_order), value(product.a).numel()

    def is_apart(node: Node) -> bool:
        return not (is_tensor(node) and equal(value(node).numel(), count) and (is_pointwise(node) or keeps_order(node)))

    steps = ancestors([codes], is_apart)
    inputs = {each for step in steps for each in step.all_input_nodes if is_tensor(each)}
    sources = (each for each in inputs if value(each).dtype == product.dtype in GEMM_DTYPES)
    sources = (each for each in sources if equal(value(each).numel(), count))
    for source in sorted(sources, reverse=True)[:_FURTHEST]:
        if equal(value(source).shape[-1], value(product.a).shape[1]) and (recipe := _recipe(product, source, codes)):
            return source, recipe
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
