"""Puts one op in the place of each quantized product for the rules, and restores those that none of them took."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.gemm.candidates import SKINNY_ROWS, quantizes_on_the_way_in
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.ops.gemm.stand_in import QuantizedMm, quantized_mm
from fused_norm.ops.shapes import hint, same_shape, symbols
from fused_norm.patterns.nodes import CAST, ancestors, aten, dtype_name, is_op, is_tensor, read_outside, value
from fused_norm.patterns.quantized_product import QuantizedProduct, quantized_product_at
from fused_norm.patterns.quantized_rows import rows_quantized_for
from fused_norm.planning import editing
from fused_norm.planning.costs import Costs
from fused_norm.planning.gemm.fused import FusedGemm
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.repeats import merge_repeats
from fused_norm.planning.rule import Context
from fused_norm.planning.traffic import is_stored
from fused_norm.reasons import Cause

_ORIGINAL = "fused_norm_original"  # a graph of the steps that it stands for


def stand_in_for_products(graph: Graph, context_of: Callable[[Node], Context | str]) -> dict[Node, str]:
    """Returns the products that fail a guard, with the reasons."""
    declined = {}
    for node in list(graph.nodes):
        if not (product := quantized_product_at(node)) or isinstance(context := context_of(node), str):
            continue
        if reason := product if isinstance(product, str) else _stand_in(product, context):
            declined[node] = reason
    calls = [QuantizedMm(*node.args) for node in _stand_ins(graph)]  # type: ignore[arg-type]
    merge_repeats(node for call in calls for node in (call.a, *call.scales[1:]))
    return declined


def restore_products(graph: Graph) -> None:
    for node in _stand_ins(graph):
        with graph.inserting_before(node):
            node.replace_all_uses_with(copy_original(node, graph, lambda each: each))
        _erase(node)


def copy_original(stand_in: Node, graph: Graph, copy_of: Callable[[Node], Any]) -> Node:
    """Adds the steps that it stands for to `graph`, and returns the last."""
    original, call = stand_in.meta[_ORIGINAL], QuantizedMm(*stand_in.args)  # type: ignore[arg-type]
    inputs = map(copy_of, (call.a, *call.others, *call.sizes))
    return graph.graph_copy(original, dict(zip(original.find_nodes(op="placeholder"), inputs, strict=True)))  # type: ignore[return-value]


def _stand_ins(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=quantized_mm)


def _stand_in(product: QuantizedProduct, context: Context) -> str | None:
    """Steps around a product stay where our GEMM would not pay, since a rule could otherwise fuse them."""
    assert product.scales is not None
    if symbols(value(product.weight).numel() * value(product.scales).numel()):
        return Cause.DYNAMIC_SIZE("its weight's sizes are dynamic, and a kernel is built for one weight shape")
    if not (product.quantization.a or is_stored(product.weight)):
        return Cause.NEIGHBOUR("Inductor computes or gathers its codes in the kernel that dequantizes them")
    product, graph = _with_quantizer(product, context), product.result.graph
    if reason := _check_writing_out(product, steps := _steps(product)):
        return reason
    with graph.inserting_before(product.result.next):
        node = _add_op(product, steps)
        linear = Linear.ending_at(node)
        assert linear is not None
        reason = editing.crossed_boundary(steps) or linear.check(context, "the GEMM")
        is_one_call = len(steps) == 1 or product.quantization.is_int4
        if reason := reason or (None if is_one_call else _check_profit(linear, context)):
            _erase(node)
            return reason
    with graph.inserting_before(node.next):
        editing.substitute([product.result], node, reshapes=True)
    editing.erase_unused(steps)
    return None


def _steps(product: QuantizedProduct) -> list[Node]:
    inputs = {product.a, product.weight, product.scales, product.a_scales, product.bias}

    def stays(node: Node) -> bool:
        return node in inputs or node.op != "call_function" or isinstance(value(node), torch.SymInt)

    return sorted(ancestors([product.result], stays))


def _with_quantizer(product: QuantizedProduct, context: Context) -> QuantizedProduct:
    rows, k = value(product.a).shape
    if not product.a_scales or symbols(rows * k) or not quantizes_on_the_way_in(hint(rows), hint(k)):
        return product
    if not context.target.chip.has_wgmma:
        return product
    found = {"norm_quant", "activation_quant"}.isdisjoint(context.switches_off) and rows_quantized_for(product)
    if not found:
        return product
    source, recipe = found
    quantization = replace(product.quantization, recipe=recipe, rows=hint(rows))
    return replace(product, quantization=quantization, a=source, a_scales=None)


def _check_writing_out(product: QuantizedProduct, steps: list[Node]) -> str | None:
    """For more rows than one tile holds, the weight may be written out with its scales."""
    rows = value(product.a).shape[0]
    if product.quantization.a or (not symbols(rows) and hint(rows) <= SKINNY_ROWS[-1]):
        return None
    if product.scales_sums and product.dtype == torch.float16:
        return Cause.NUMERICS("in float16, a scale that follows the product could take the weights out of range")
    of_weight = (step for step in steps if not editing.depends_on([step], [product.a]))
    if read_outside((step for step in of_weight if editing.depends_on([step], [product.weight])), steps):
        return Cause.NOT_FASTER("not faster: Inductor dequantizes its weight once for several readers")
    return None


def _check_profit(linear: Linear, context: Context) -> str | None:
    launch, fitted = FusedGemm(context, (linear,)), replace(context, costs=Costs())
    verdict = fitted.choose([launch.stage()], launch.m).gain_at(launch.m) if context.checks_profit else 0.0
    return verdict if isinstance(verdict, str) else None


def _add_op(product: QuantizedProduct, steps: list[Node]) -> Node:
    like, (*_, k) = product.result, value(product.a).shape
    a = _matrix(product.a, [-1, k], like)
    quantization, weight, scales = _laid_out(product, hint(k))
    read = dict.fromkeys(each for step in steps for each in step.all_input_nodes if each not in (*steps, product.a))
    others, sizes = [each for each in read if is_tensor(each)], [each for each in read if not is_tensor(each)]
    arguments = QuantizedMm(a, weight, scales, product.bias, quantization.to_text(), product.dtype, others, sizes)
    node = editing.call(quantized_mm, *arguments, like=steps[-1])
    node.meta[_ORIGINAL] = _extracted(product, steps, [*others, *sizes], node)
    return node


def _laid_out(product: QuantizedProduct, k: int) -> tuple[Quantization, Node, list[Node]]:
    assert product.scales is not None
    quantization, weight, scales, like = product.quantization, product.weight, product.scales, product.result
    if quantization.is_int4:
        weight, scales = (_matrix(each, [value(each).shape[0], -1], like) for each in (weight, scales))
    elif not quantization.group:
        scales = _matrix(scales, [1, -1], like)
    elif product.is_transposed:
        scales = editing.arranged(scales, [1, 0])
    weight = editing.arranged(weight, [1, 0]) if product.is_transposed or quantization.is_int4 else weight
    quantization = replace(quantization, scale_dtype=dtype_name(scales))
    if not product.a_scales:
        is_int8pack = product.scales_sums and (quantization.weights, product.dtype) == ("int8", torch.bfloat16)
        return replace(quantization, is_int8pack=is_int8pack), weight, [scales]
    a_scales = _matrix(product.a_scales, [-1, k // (quantization.group or k)], like)
    return replace(quantization, a_scale_dtype=dtype_name(a_scales)), weight, [scales, a_scales]


def _matrix(node: Node, sizes: Sequence[int], like: Node) -> Node:
    own = value(node).shape
    fits = len(own) == 2 and all(
        size == -1 or same_shape([size], [each]) for size, each in zip(sizes, own, strict=True)
    )
    return node if fits else editing.call(aten.reshape.default, node, list(sizes), like=like)


def _extracted(product: QuantizedProduct, steps: Iterable[Node], inputs: Sequence[Node], stand_in: Node) -> Graph:
    """From the stand-in's `a` and the other inputs, to a result like its own."""
    graph = Graph()

    def fitted(node: Node, tensor: torch.Tensor, like: torch.Tensor, sizes: Sequence[int]) -> Node:
        if tensor.ndim != like.ndim:
            node = graph.call_function(aten.reshape.default, (node, list(sizes)))
            with like.fake_mode:  # type: ignore[attr-defined]
                node.meta["val"] = like.new_empty(like.shape, dtype=tensor.dtype)
        if tensor.dtype != like.dtype:
            node = graph.call_function(CAST, (node, like.dtype))
            node.meta["val"] = like
        return node

    a = QuantizedMm(*stand_in.args).a  # type: ignore[arg-type]
    copies = {product.a: fitted(graph.placeholder("a"), value(a), value(product.a), value(product.a).shape)}
    copies |= {node: graph.placeholder(f"input{number}") for number, node in enumerate(inputs)}
    for step in steps:
        copies[step] = graph.node_copy(step, copies.__getitem__)
    graph.output(fitted(copies[product.result], value(product.result), value(stand_in), [-1, value(stand_in).shape[1]]))
    return graph


def _erase(stand_in: Node) -> None:
    """With the views that were made for it."""
    views = (node for node in stand_in.all_input_nodes if is_op(node, aten.reshape.default, aten.permute.default))
    editing.erase_unused(
        [stand_in, *ancestors(views, lambda node: not is_op(node, aten.reshape.default, aten.permute.default))]
    )
