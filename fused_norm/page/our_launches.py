"""The launches behind each of our ops. An op that is not listed is drawn as one launch under its own name."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from torch.fx import Node

from fused_norm.ops.attention import AttentionCall, attention
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.dropout import dropout_mask
from fused_norm.ops.gemm.call import GemmCall, gemm
from fused_norm.ops.gemm.launchers import FinalReduce, OurGemm
from fused_norm.ops.head import HeadCall, head
from fused_norm.ops.norm_rope import NormRopeCall, norm_rope
from fused_norm.ops.placing import cat_in_place, stored
from fused_norm.ops.plan import Work
from fused_norm.ops.row_launcher import RowPass
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import hint
from fused_norm.page.buffers import buffer_of, producer
from fused_norm.page.figures import Buffer, Launch
from fused_norm.patterns.nodes import is_ours, operand, value
from fused_norm.program.ir import PARTIALS, Program
from fused_norm.program.pointwise import POINTWISE
from fused_norm.program.recipe import name_of


def our_launches(node: Node, whole: Launch) -> list[Launch]:
    """`whole` reads all the op's arguments and writes all its outputs."""
    whole = replace(whole, author="ours")
    return _SPLITS[node.target](node, whole) if node.target in _SPLITS else [whole]


def _row(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(RowsCall, node.args, node.kwargs)
    detail = _joined(*_outline(call.program))
    tables = (each for each, own in zip(operand(node), call.program.operands, strict=True) if own.rows == "indexed")
    count = (hint(call.rows) or 0) * call.width * max(map(call.program.terms, range(len(call.inputs))))
    looked_up = {buffer_of(each).name: count * value(each).itemsize for each in tables}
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
            yield "lookup" if operand.wraps else "embedding"
        elif op in ("norm", "rotate_half", *PARTIALS) or (op in POINTWISE and all(sources)):
            yield {"mul": "gate", "rotate_half": "rotation", "squares": "sums of squares"}.get(op, op)
    if program.quantize:
        yield "quantize"


def _rope(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(NormRopeCall, node.args, node.kwargs)
    norms = call.normalises and _counted(len(call.xs[:2]), "norm")
    return [replace(whole, title="RoPE kernel", detail=_joined(norms, "rotation", call.keys is not None and "cache"))]


def _attention(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(AttentionCall, node.args, node.kwargs)
    steps = call.normalises and "norms", call.rotated and "rotation", call.new and "cache", "attention"
    return [
        replace(
            whole,
            title="attention kernel",
            detail=_joined(*steps),
            writes=whole.writes[: 1 if call.updatable else None],
        )
    ]


def _gemm(node: Node, whole: Launch) -> list[Launch]:
    """The route that its plan takes at the row count of the call being compiled."""
    call = from_nodes(GemmCall, node.args, node.kwargs)
    plan, m = call.plan(), hint(math.prod(call.a.shape[:-1])) or 0
    route, read = plan.route_at(m), {buffer.name: buffer for buffer in whole.reads}
    sources = GemmCall(*node.args, **node.kwargs).plan_inputs  # type: ignore[arg-type]
    buffers = {name: read[buffer_of(each).name] for name, each in zip(plan.inputs, sources, strict=True)}  # type: ignore[arg-type]
    buffers |= dict(zip(plan.outputs, whole.writes, strict=True))
    for name, width, dtype in route.scratch:
        shape = str(m), str(width)
        buffers[name] = Buffer(f"{node.name}.{name}", name_of(dtype), shape, m * width * dtype.itemsize)
    return [
        Launch(
            *_described(launch.work),
            tuple(dict.fromkeys(buffers[each.buffer] for each in launch.inputs)),
            tuple(buffers[name] for name in launch.outputs),
            whole.nodes,
        )
        for launch in route.launches
    ]


def _head(node: Node, whole: Launch) -> list[Launch]:
    call = from_nodes(HeadCall, node.args, node.kwargs)
    steps = "GEMM", "softmax", call.labels is not None and "in chunks", call.gradient and "gradients"
    return [replace(whole, title="head", detail=_joined(*steps))]


def _cat(node: Node, whole: Launch) -> list[Launch]:
    """Only the parts that no kernel of ours writes are copied."""
    copied = [part for part in operand(node) if not is_ours(producer(part))]
    names = {buffer_of(part).name for part in copied}
    reads = tuple(each for each in whole.reads if each.name in names)
    writes = (replace(whole.writes[0], moved=sum(each.moved for each in reads)),)
    return [Launch("inductor", "pointwise", "cat", reads, writes, whole.nodes)] if copied else []


def _described(work: Work) -> tuple[Literal["library", "ours"], str, str]:
    if isinstance(work, OurGemm):
        spec = work.spec
        first = spec.quantizes_rows and "quantize", spec.decodes and "dequantize", _counted(len(spec.weight_ns), "GEMM")
        steps = *first, spec.rank and "adapter", spec.scales_rows and "row scale", *_outline(spec.epilogue)
        return "ours", "fused GEMM", _joined(*steps)
    if isinstance(work, RowPass):
        return "ours", "row kernel", _joined(*_outline(work.spec.program))
    if isinstance(work, FinalReduce):
        return "ours", "final reduce", _joined(work.tile_widths and "mean", "rstd")
    return "library", "GEMM", "mm"


def _outputs(call: Any, whole: Launch) -> dict[str, Buffer]:
    return dict(zip(call.output_dtypes(), whole.writes, strict=True))


def _without(buffers: Iterable[Buffer], others: Iterable[Buffer]) -> tuple[Buffer, ...]:
    dropped = set(others)
    return tuple(buffer for buffer in buffers if buffer not in dropped)


def _joined(*steps: Any) -> str:
    return " + ".join(step for step, _ in itertools.groupby(filter(None, steps)))


def _counted(count: int, noun: str) -> str:
    return noun if count == 1 else f"{count} {noun}s"


_SPLITS: dict[Any, Callable[[Node, Launch], list[Launch]]] = {
    rows: _row,
    norm_rope: _rope,
    attention: _attention,
    gemm: _gemm,
    head: _head,
    dropout_mask: lambda _, whole: [replace(whole, title="dropout mask", detail="Philox")],
    cat_in_place: _cat,
    stored: lambda _, whole: [replace(whole, author="inductor", title="pointwise", detail="transpose")],
}
