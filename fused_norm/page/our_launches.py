"""The launches behind each of our ops. An op that is not listed is drawn as one launch under its own name."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm_norm import GemmNormCall, gemm_norm
from fused_norm.ops.gemm_routes import from_numbers, router
from fused_norm.ops.norm_gemm import NormGemmCall, norm_gemm
from fused_norm.ops.norm_rope import norm_rope
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import hint
from fused_norm.page.buffers import buffer_of
from fused_norm.page.figures import Buffer, Launch
from fused_norm.patterns.nodes import operand, value
from fused_norm.program.ir import Program
from fused_norm.program.pointwise import POINTWISE
from fused_norm.program.recipe import name_of


def our_launches(node: Node, whole: Launch) -> list[Launch]:
    """`whole` reads all the op's arguments and writes all its outputs."""
    whole = replace(whole, author="ours")
    return _SPLITS[node.target](node, whole) if node.target in _SPLITS else [whole]


def _row(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(RowsCall, node.args, node.kwargs)
    detail = _joined(*_outline(call.program), call.program.quantize and "quantize")
    tables = (each for each, own in zip(operand(node), call.program.operands, strict=True) if own.rows == "indexed")
    looked_up = {buffer_of(each).name: (hint(call.rows) or 0) * call.width * value(each).itemsize for each in tables}
    reads = tuple(replace(each, moved=min(each.moved, looked_up.get(each.name, each.moved))) for each in whole.reads)
    last = replace(whole, title="row kernel", detail=detail, reads=reads)
    if (maxima := _outputs(call, whole).get("maxima")) is None:
        return [last]
    first = replace(last, detail="the tensor's maximum", writes=(maxima,))
    return [first, replace(last, reads=(*last.reads, maxima), writes=_without(last.writes, [maxima]))]


def _outline(program: Program) -> Iterator[str]:
    """Its steps on whole rows, without those that only apply a weight, a bias or a number."""
    is_whole: list[bool] = []
    for op, arguments, parameter in program.steps:
        sources = [is_whole[each] for each in arguments]
        operand = program.operands[parameter] if op == "load" else None
        is_whole.append(operand.has_columns and operand.rows != "none" if operand else any(sources))
        if operand and operand.rows == "indexed":
            yield "embedding"
        elif op == "norm" or (op in POINTWISE and all(sources)):
            yield "gate" if op == "mul" else op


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
    count, dtype = hint(matrix.shape[0]) or 0, name_of(matrix.dtype)
    return Buffer(f"{named_after.name}.product", dtype, (str(count), str(width)), count * width * matrix.itemsize)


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
    rows: _row,
    norm_rope: _rope,
    gemm_norm: _gemm_norm,
    norm_gemm: _norm_gemm,
}
