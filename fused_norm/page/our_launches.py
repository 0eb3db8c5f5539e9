"""The launches behind each of our ops. An op that is not listed is drawn as one launch under its own name."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fused_norm.kernels.recipe import name_of
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm_norm import GemmNormCall, gemm_norm
from fused_norm.ops.gemm_routes import from_numbers, router
from fused_norm.ops.norm_gemm import NormGemmCall, norm_gemm
from fused_norm.ops.norm_rope import norm_rope
from fused_norm.ops.row_norm import RowNormCall, row_norm, row_quant
from fused_norm.ops.shapes import hint
from fused_norm.page.buffers import buffer_of
from fused_norm.page.figures import Buffer, Launch
from fused_norm.patterns.nodes import operand


def our_launches(node: Node, whole: Launch) -> list[Launch]:
    """`whole` reads all the op's arguments and writes all its outputs."""
    whole = replace(whole, author="ours")
    return _SPLITS[node.target](node, whole) if node.target in _SPLITS else [whole]


def _row(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(RowNormCall, node.args, node.kwargs)
    add = call.residual is not None and ("gate" if call.gate else "add")
    steps = [call.activation, add] if call.activation else ["norm", add] if call.residual_is_late else [add, "norm"]
    detail = _joined(call.branch_eps is not None and "norm", *steps, call.recipe and "quantize")
    last = replace(whole, title="row kernel", detail=detail)
    if (maxima := _outputs(call, whole).get("maxima")) is None:
        return [last]
    first = replace(last, detail="the tensor's maximum", writes=(maxima,))
    return [first, replace(last, reads=(*last.reads, maxima), writes=_without(last.writes, [maxima]))]


def _rope(node: Node, whole: Launch) -> list[Launch]:
    return [replace(whole, title="RoPE kernel", detail=_joined(_counted(len(operand(node)), "norm"), "rotation"))]


def _gemm_norm(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(GemmNormCall, node.args, node.kwargs)
    outputs, add = _outputs(call, whole), call.residual is not None and "add"
    if not _takes_our_gemm(call, call.a):
        operands = _among(whole.reads, node.args[:3])
        product = _product(node, call.a, call.width)
        writes = tuple(buffer for name, buffer in outputs.items() if name != "partials")
        reads = (product, *_without(whole.reads, operands))
        row = replace(whole, title="row kernel", detail=_joined(add, "norm"), reads=reads, writes=writes)
        return [Launch("library", "GEMM", "mm", operands, (product,), whole.nodes), row]
    if not call.spec().sums_squares:
        vectors, h = _among(whole.reads, node.args[4:6]), outputs["h"]
        gemm = replace(whole, title="fused GEMM", detail=_joined("GEMM", add), reads=_without(whole.reads, vectors))
        row = replace(whole, title="row kernel", detail="norm", reads=(h, *vectors), writes=_without(whole.writes, [h]))
        return [replace(gemm, writes=(h,)), row]
    unwritten = [outputs[name] for name, holds in (("y", call.h_stands_for_y), ("rstd", call.reduces)) if holds]
    detail = _joined("GEMM", add, "sums of squares")
    gemm = replace(whole, title="fused GEMM", detail=detail, writes=_without(whole.writes, unwritten))
    if not call.reduces:
        return [gemm]
    reads, writes = (outputs["partials"],), (outputs["rstd"],)
    return [gemm, replace(whole, title="final reduce", detail="rstd", reads=reads, writes=writes)]


def _norm_gemm(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(NormGemmCall, node.args, node.kwargs)
    activation = call.activation, call.gated and "gate"
    if _takes_our_gemm(call, call.y):
        detail = _joined(_counted(len(call.weights), "GEMM"), call.statistics is not None and "row scale", *activation)
        unread = _among(whole.reads, [operand(node)] if call.h is not None else [])
        return [replace(whole, title="fused GEMM", detail=detail, reads=_without(whole.reads, unread))]
    gemms = []
    for index, weight in enumerate(operand(node, 1)):
        width = hint(call.weights[index].shape[1])
        product = _product(weight, call.y, width) if call.activation else whole.writes[index]
        reads = _among(whole.reads, [operand(node), weight, *operand(node, 2)[index : index + 1]])
        gemms.append(Launch("library", "GEMM", "mm", reads, (product,), whole.nodes))
    if not call.activation:
        return gemms
    products = tuple(gemm.writes[0] for gemm in gemms)
    return [*gemms, replace(whole, title="pointwise", detail=_joined(*activation), reads=products)]


def _takes_our_gemm(call: GemmNormCall | NormGemmCall, matrix: Any) -> bool:
    """At the row count of the call being compiled."""
    config_for = router(call.spec(), from_numbers(call.routes), lambda _, config: config)
    return config_for(hint(matrix.shape[0]) or 0) is not None


def _product(named_after: Node, matrix: Any, width: int) -> Buffer:
    rows, dtype = hint(matrix.shape[0]) or 0, name_of(matrix.dtype)
    return Buffer(f"{named_after.name}.product", dtype, (str(rows), str(width)), rows * width * matrix.itemsize)


def _outputs(call: Any, whole: Launch) -> dict[str, Buffer]:
    return dict(zip(call.output_dtypes(), whole.writes, strict=True))


def _among(buffers: Iterable[Buffer], arguments: Iterable[Any]) -> tuple[Buffer, ...]:
    names = {buffer_of(each).name for each in arguments if isinstance(each, Node)}
    return tuple(buffer for buffer in buffers if buffer.name in names)


def _without(buffers: Iterable[Buffer], others: Iterable[Buffer]) -> tuple[Buffer, ...]:
    dropped = set(others)
    return tuple(buffer for buffer in buffers if buffer not in dropped)


def _joined(*steps: Any) -> str:
    return " + ".join(filter(None, steps))


def _counted(count: int, noun: str) -> str:
    return noun if count == 1 else f"{count} {noun}s"


_SPLITS: dict[Any, Callable[[Node, Launch], list[Launch]]] = {
    row_norm: _row,
    row_quant: _row,
    norm_rope: _rope,
    gemm_norm: _gemm_norm,
    norm_gemm: _norm_gemm,
}
