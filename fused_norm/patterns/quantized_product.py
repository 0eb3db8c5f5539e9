"""Products of quantized operands: PyTorch's and torchao's ops, and weights that are dequantized on their way in."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fused_norm.kernels.gemm.quantization import BLOCK, INT4, INT4_GROUPS, Quantization
from fused_norm.kernels.gemm.spec import GEMM_DTYPES
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import equal, hint, is_row_major, same_shape
from fused_norm.patterns.nodes import (
    CAST,
    RESHAPE_LIKE,
    argument,
    aten,
    dtype_name,
    is_cast,
    is_op,
    is_pointwise,
    is_tensor,
    is_view,
    is_widening,
    operand,
    pads_rows,
    sole_reader,
    strip,
    value,
)
from fused_norm.patterns.products import factors_of
from fused_norm.program.recipe import FP8
from fused_norm.reasons import Cause

_BYTES = *FP8, "int8"
_BY_TENSOR_OR_ROW = [0], [1]  # of `ScalingType`


@dataclass(frozen=True)
class QuantizedProduct:
    """Its operands are as the graph has them. The scales lie in row-major order."""

    quantization: Quantization  # without the scales' dtypes
    dtype: torch.dtype
    result: Node
    a: Node
    weight: Node
    scales: Node | None
    a_scales: Node | None = None
    bias: Node | None = None
    is_transposed: bool = False  # the weight and its scales have N first
    scales_sums: bool = False  # the weight's scales apply after the product


def quantized_product_at(node: Node) -> QuantizedProduct | str | None:
    """Or why the one there is cannot be taken."""
    read = _READERS.get(str(node.target)) if node.op == "call_function" else None
    found = read and read(node)
    if isinstance(found, QuantizedProduct) and found.dtype not in GEMM_DTYPES:
        return Cause.DTYPE(
            f"it is not rounded to 16 bits after its scales and bias, but stays {dtype_name(found.result)}"
        )
    return found


def _scaled_mm(node: Node) -> QuantizedProduct | str:
    a, weight, a_scales, scales = (operand(node, index) for index in range(4))
    if argument(node, 5, "scale_result") is not None:
        return Cause.QUANTIZER("it scales its result, which our GEMM does not")
    return _scaled(node, a, weight, a_scales, scales, argument(node, 4, "bias"), argument(node, 7, "use_fast_accum"))


def _scaled_mm_v2(node: Node) -> QuantizedProduct | str:
    a, weight, (a_scales, *_), a_kind, _, (scales, *_), kind = (operand(node, index) for index in range(7))
    if a_kind not in _BY_TENSOR_OR_ROW or kind not in _BY_TENSOR_OR_ROW or argument(node, 10, "contraction_dim"):
        return Cause.LAYOUT("its scales are neither for each tensor nor for each row and column")
    return _scaled(node, a, weight, a_scales, scales, argument(node, 8, "bias"), argument(node, 11, "use_fast_accum"))


def _scaled(
    node: Node, a: Node, weight: Node, a_scales: Node, scales: Node, bias: Node | None, is_fast: bool
) -> QuantizedProduct | str:
    if not {dtype_name(a), dtype_name(weight)} <= set(FP8) or {dtype_name(a_scales), dtype_name(scales)} != {"float32"}:
        return Cause.DTYPE("our GEMM takes e4m3 and e5m2 with scales in float32, and no MX or NVFP4 format")
    m, (k, n), shapes = value(a).shape[0], value(weight).shape, (value(a_scales).shape, value(scales).shape)
    quantization = Quantization(dtype_name(weight), a=dtype_name(a), promotes=not is_fast)
    pairs = zip((a_scales, scales), shapes, ((m, 1), (1, n)), strict=True)
    if all(_is_single(each) or same_shape(shape, whole) for each, shape, whole in pairs):
        quantization = replace(quantization, span=int(not _is_single(scales)))
    elif all(map(same_shape, shapes, [(m, k // BLOCK), (k // BLOCK, (n + BLOCK - 1) // BLOCK)])):
        quantization = replace(quantization, span=BLOCK, group=BLOCK, promotes=True)
    else:
        return Cause.LAYOUT(f"its scales are neither for each tensor, nor each row, nor each {BLOCK} x {BLOCK} block")
    return QuantizedProduct(quantization, value(node).dtype, node, a, weight, scales, a_scales, bias)


def _blockwise_fp8_gemm(node: Node) -> QuantizedProduct | str:
    """torchao's, which goes by addresses."""
    a, a_scales, weight, scales = (operand(node, index) for index in range(4))
    n, k = value(weight).shape
    fits = value(a).ndim == 2 and equal(value(a_scales).numel(), value(a).shape[0] * (k // BLOCK))
    fits = fits and same_shape(value(scales).shape, ((n + BLOCK - 1) // BLOCK, k // BLOCK))
    if argument(node, 4, "block_size", BLOCK) != BLOCK or not fits or not {dtype_name(a), dtype_name(weight)} <= {*FP8}:
        return Cause.LAYOUT(f"its blocks are not {BLOCK} x {BLOCK} in FP8")
    quantization = Quantization(dtype_name(weight), span=BLOCK, group=BLOCK, a=dtype_name(a), promotes=True)
    quantization = replace(quantization, has_library=False)
    return QuantizedProduct(quantization, value(node).dtype, node, a, weight, scales, a_scales, is_transposed=True)


def _int4pack_mm(node: Node) -> QuantizedProduct | str:
    a, weight, group, scales = (operand(node, index) for index in range(4))
    if list(map(hint, value(weight).shape[2:])) != [32, 4] or not is_row_major(value(weight)):
        return Cause.LAYOUT("its INT4 weights are not packed with 8 inner k-tiles")
    if group not in INT4_GROUPS or not is_row_major(value(scales)):
        return Cause.LAYOUT(f"its INT4 scales are not dense, for groups of {', '.join(map(str, INT4_GROUPS))}")
    if {dtype_name(a), dtype_name(scales)} != {"bfloat16"}:
        return Cause.DTYPE("our GEMM takes INT4 weights only with bfloat16")
    if is_op(a, aten.constant_pad_nd.default) and not argument(a, 2, "value"):
        before, after, *others = operand(a, 1)
        a = operand(a) if before == 0 and isinstance(after, int) and after >= 0 and not others else a
    return QuantizedProduct(Quantization(INT4, group=group), torch.bfloat16, node, a, weight, scales)


def _int8pack_mm(node: Node) -> QuantizedProduct:
    a, weight, scales = (operand(node, index) for index in range(3))
    return QuantizedProduct(
        Quantization("int8"), value(a).dtype, node, a, weight, scales, is_transposed=True, scales_sums=True
    )


def _int_mm(node: Node) -> QuantizedProduct | str:
    a, weight = operand(node), operand(node, 1)
    if {dtype_name(a), dtype_name(weight)} != {"int8"}:
        return Cause.DTYPE("our GEMM takes signed INT8")
    found = _completed(
        QuantizedProduct(Quantization("int8", a="int8", has_library=False), torch.int32, node, a, weight, None)
    )
    return found or Cause.QUANTIZER(
        "its sums are not just scaled for each row and column and rounded, as with a zero point"
    )


def _dequantizing(node: Node) -> QuantizedProduct | str | None:
    bias = operand(node) if is_op(node, aten.addmm.default) else None
    if not (factors := (operand(node, 1), operand(node, 2)) if bias else factors_of(node, rank=2)):
        return None
    a, result, (weight, scales, is_transposed) = factors[0], node, _undone(factors[1])
    if dtype_name(weight) not in _BYTES:
        reason = "its weights have a zero point, a scale for each group, or another step that our GEMM lacks"
        return Cause.QUANTIZER(reason) if _has_codes(weight) else None
    if is_op(node, aten.sum.dim_IntList) and is_cast(a):
        a = operand(a)
    elif pads_rows(a) and (cut := sole_reader(node)) and _cuts_rows(cut, operand(a)):
        a, result = operand(a), cut
    if node.kwargs or (bias and not (scales and same_shape(value(bias).shape, value(node).shape[1:]))):
        return Cause.QUANTIZER("it has a coefficient, adds a matrix, or adds its bias before its scale")
    operands = a, weight, scales, None, bias, is_transposed, not scales
    found = _completed(QuantizedProduct(Quantization(dtype_name(weight)), value(a).dtype, result, *operands))
    return found or Cause.QUANTIZER("no tensor of one scale, or of one for each column, leads to a result in 16 bits")


def _undone(weight: Node) -> tuple[Node, Node | None, bool]:
    """What a weight is before casts, transposes and one scale for each column."""
    scales, is_transposed = None, False
    while dtype_name(weight) not in _BYTES:
        if is_op(weight, aten.permute.default) and value(weight).ndim == 2:
            weight, is_transposed = operand(weight), is_transposed != (operand(weight, 1)[0] % 2 == 1)
        elif is_op(weight, CAST) and value(weight).is_floating_point() and value(weight).itemsize > 1:
            weight = operand(weight)
        elif not scales and (split := _split_scaled(weight, axis=0 if is_transposed else 1)):
            weight, scales = split
        else:
            break
    return weight, scales, is_transposed


def _split_scaled(weight: Node, axis: int) -> tuple[Node, Node] | None:
    pairs = ((whole, _factor_on(whole, weight)) for whole in weight.all_input_nodes)
    return next(((whole, factor) for whole, factor in pairs if factor and _is_along(factor, weight, axis)), None)


def _has_codes(weight: Any) -> bool:
    while is_tensor(weight) and value(weight).itemsize > 1 and (is_pointwise(weight) or is_view(weight)):
        weight = operand(weight)
    return is_tensor(weight) and value(weight).itemsize == 1 and value(weight).dtype != torch.bool


def _completed(product: QuantizedProduct) -> QuantizedProduct | None:
    """With the steps that apply the scales that it lacks, as far as its result is in 16 bits."""
    was_bfloat16 = False
    while not (_has_scales(product) and value(product.result).dtype in GEMM_DTYPES):
        if not (longer := _with_next_step(product)):
            break
        product, was_bfloat16 = longer, was_bfloat16 or value(longer.result).dtype == torch.bfloat16
    # Of a cast to 16 bits and straight back, torch 2.11 leaves one that does nothing.
    is_merged_cast = is_widening(product.result) and value(operand(product.result)).dtype == torch.float32
    dtype = torch.bfloat16 if is_merged_cast and was_bfloat16 and product.a_scales else value(product.result).dtype
    if not _has_scales(product) or not (product.quantization.a or dtype == value(product.a).dtype):
        return None
    assert product.scales is not None
    quantization = replace(product.quantization, span=int(not _is_single(product.scales)))
    return replace(product, quantization=quantization, dtype=dtype, scales=_stored_vector(product.scales))


def _has_scales(product: QuantizedProduct) -> bool:
    return bool(product.scales and (product.a_scales or not product.quantization.a))


def _with_next_step(product: QuantizedProduct) -> QuantizedProduct | None:
    if not is_tensor(step := sole_reader(product.result)):
        return None
    longer, shape = replace(product, result=step), value(step).shape
    if is_op(step, *RESHAPE_LIKE):
        return longer if same_shape(shape[-1:], value(product.result).shape[-1:]) else None
    if is_op(step, CAST):
        return longer if value(step).dtype in DTYPES else None
    if factor := _factor_on(product.result, step):
        is_of_rows = _is_single(factor) or same_shape(value(factor).shape, (*shape[:-1], 1))
        if product.quantization.a and not product.a_scales and is_of_rows:
            return replace(longer, a_scales=factor)
        return replace(longer, scales=factor) if not product.scales and _is_along(factor, step, -1) else None
    if is_op(step, aten.add.Tensor) and not step.kwargs and _has_scales(product) and not product.bias:
        bias = strip(operand(step, int(operand(step) is product.result)))
        is_vector = is_tensor(bias) and same_shape(value(bias).shape, value(product.result).shape[-1:])
        return replace(longer, bias=bias) if is_vector and value(bias).dtype in GEMM_DTYPES else None
    return None


def _factor_on(whole: Node, product: Node) -> Node | None:
    """The other tensor of that product, before it was expanded."""
    if not is_op(product, aten.mul.Tensor) or len(others := set(product.all_input_nodes) - {whole}) != 1:
        return None
    factor = strip(others.pop(), lambda each: is_op(each, aten.expand.default))
    if not (is_tensor(factor) and is_tensor(whole) and same_shape(value(whole).shape, value(product).shape)):
        return None
    return factor if value(factor).dtype in DTYPES and value(factor).device == value(product).device else None


def _is_single(node: Node) -> bool:
    return equal(value(node).numel(), 1)


def _is_along(factor: Node, whole: Node, axis: int) -> bool:
    """One number, or one for each index of that dimension."""
    own, axis = value(factor).shape, axis % value(whole).ndim - value(whole).ndim
    size = value(whole).shape[axis]
    return _is_single(factor) or (len(own) >= -axis and equal(own[axis], size) and equal(value(factor).numel(), size))


def _stored_vector(scales: Node) -> Node:
    """Before the casts that Inductor would not perform, and the views that change nothing in a vector."""

    def is_transparent(node: Node) -> bool:
        is_vector = is_op(node, *RESHAPE_LIKE, aten.permute.default) and any(
            equal(size, value(node).numel()) for size in (1, *value(operand(node)).shape)
        )
        return is_vector or is_cast(node)

    return strip(scales, is_transparent)


def _cuts_rows(cut: Any, a: Node) -> bool:
    is_prefix = is_op(cut, aten.slice.Tensor) and cut.args[1:3] == (0, 0) and len(cut.args) == 4
    return is_prefix and equal(value(cut).shape[0], value(a).shape[0])


# By name, since torchao's op exists only once that has used it.
_READERS = {
    "aten._scaled_mm.default": _scaled_mm,
    "aten._scaled_mm_v2.default": _scaled_mm_v2,
    "ao.blockwise_fp8_gemm.default": _blockwise_fp8_gemm,
    "aten._weight_int4pack_mm.default": _int4pack_mm,
    "aten._weight_int8pack_mm.default": _int8pack_mm,
    "aten._int_mm.default": _int_mm,
    **dict.fromkeys(("aten.mm.default", "aten.addmm.default", "aten.sum.dim_IntList"), _dequantizing),
}
