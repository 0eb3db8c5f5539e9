"""The GEMMs that read one tensor, with the pointwise work that follows them, grouped into launches."""

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch.fx import Node

from fused_norm.kernels.gemm.spec import MOST_WEIGHTS, VECTOR
from fused_norm.ops.shapes import equal, hint, k_major, row_stride, same_shape, symbols
from fused_norm.patterns.nodes import (
    SPLITS,
    aten,
    inner_readers,
    is_op,
    is_tensor,
    keeps_rows,
    operand,
    pads_rows,
    path,
    readers,
    readers_through_views,
    strip,
    value,
)
from fused_norm.patterns.products import Products
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.gemm.fused import FusedGemm
from fused_norm.planning.gemm.linear import PRODUCTS, Linear
from fused_norm.planning.layouts import can_change_layouts
from fused_norm.planning.region import Region
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.rule import Context
from fused_norm.planning.saving import is_result
from fused_norm.program import parts
from fused_norm.program.recipe import dtype_named
from fused_norm.reasons import Cause

_SLICES = aten.slice.Tensor, *SPLITS


@dataclass(frozen=True)
class Readers:
    launches: tuple[FusedGemm, ...]
    others: tuple[tuple[Node, Node], ...] = ()  # a form of the tensor, and a reader of it that is no such GEMM

    @classmethod
    def of(cls, forms: Sequence[Node], context: Context) -> Self:
        """`forms` are equal in value and dtype."""
        linears, others = [], []
        for source, reader in _uses(forms):
            linear = Linear.starting_at(reader) if is_op(reader, *PRODUCTS) else None
            sources = [strip(each, pads_rows) for each in linear.operands] if linear else []
            if linear and linear.a is source and sources.count(source) == 1:
                linears.append(linear)
            else:
                others.append((source, reader))
        adapters = [linear.adapter.rows for linear in linears if linear.adapter]
        for linear in [each for each in linears if editing.depends_on(adapters, each.steps)]:
            linears.remove(linear)
            others.append((linear.a, linear.steps[0]))
        return cls(tuple(_grouped(sorted(linears, key=lambda linear: linear.steps[0]), context)), tuple(others))

    @classmethod
    def alone(cls, linear: Linear, context: Context) -> Self:
        """Its epilogue may then read what the tensor's other products lead to."""
        return cls(tuple(_grouped([linear], context)))

    @property
    def linears(self) -> list[Linear]:
        return [linear for launch in self.launches for linear in launch.linears]

    @property
    def paddings(self) -> tuple[Node, ...]:
        return tuple(linear.padding for linear in self.linears if linear.padding)

    def check_cycle(self) -> str | None:
        parameters = [node for launch in self.launches for node in launch.parameters]
        if editing.depends_on(parameters, [node for launch in self.launches for node in launch.nodes]):
            return Cause.DEPENDENCY("one of the next GEMMs has a weight or bias that is computed from another's output")
        return None


def check_launch(launch: FusedGemm, called: str = "the next GEMM") -> str | None:
    """One that `Readers` found. Its region has passed already."""
    if reason := launch.check_linears(called):
        return reason
    if any(linear.bias and value(linear.bias).ndim != 1 for linear in launch.linears):
        return Cause.LAYOUT(f"{called} adds a matrix, not a bias")
    return None if launch.rows else editing.crossed_boundary(launch.nodes) or checkpoints.crossed(launch.nodes)


def absorbed_by(launch: FusedGemm) -> set[str]:
    quantization = launch.linears[0].quantization
    quantizes = launch.program.quantize or (quantization and quantization.recipe)
    return {"next_gemm", *["activation"] * launch.activates, *["quant"] * bool(quantizes)}


def _uses(sources: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    for source in sources:
        for reader in readers(source):
            if keeps_rows(reader):
                yield from _uses([reader])
            else:
                yield from ((source, each) for each in (readers(reader) if pads_rows(reader) else [reader]))


def _grouped(linears: list[Linear], context: Context) -> Iterator[FusedGemm]:
    kinds = {linear: _kind(linear, context) for linear in linears}
    remaining, taken = dict(kinds), set[Node]()
    for linear in linears:
        launch = _with_epilogue(linear, kinds, context) if linear in remaining else None
        if launch and taken.isdisjoint(launch.nodes):
            yield launch
            taken.update(launch.nodes)
            remaining = {each: kind for each, kind in remaining.items() if each not in launch.linears}
    alike: dict[Any, list[Linear]] = {}
    for linear, kind in remaining.items():
        alike.setdefault(kind, []).append(linear)
    for group in alike.values():
        while group:
            count = max(count for count in range(1, MOST_WEIGHTS + 1) if _holds_little_early(group[:count]))
            yield FusedGemm(context, tuple(group[:count]))
            group = group[count:]


def _holds_little_early(linears: list[Linear]) -> bool:
    """A shared launch has all its outputs alive at once. Keys and values are anyway; several wide heads need not be."""
    *narrower, _ = sorted(hint(linear.n) or 0 for linear in linears)
    return sum(narrower) <= 2 * (hint(value(linears[0].a).shape[1]) or 0)


def _kind(linear: Linear, context: Context) -> tuple[Any, ...]:
    """What products must have in common to share a launch. One that fails a guard stays apart."""
    weight, bias_rank = value(linear.weight), linear.bias and value(linear.bias).ndim
    codes = linear.quantization, linear.dtype, linear.scales[1:], linear.adapter and linear.adapter.rank
    return hint(weight.shape[0]), k_major(weight), bias_rank, linear.coefficients, codes, linear.check(context)


def _with_epilogue(linear: Linear, kinds: dict[Linear, Any], context: Context) -> FusedGemm | None:
    """Where a program can take all that Inductor would compute from its result, alone or with one other product."""
    if hint(value(linear.result).shape[-1]) is None:
        return None  # a program has one width, and this one depends on data
    halves = _column_slices(_shaped(linear.result))
    by_result = {each.result: each for each in kinds}
    first, *_ = sources = list(halves) if len(halves) == 2 else [linear.result, *by_result]
    region = _grown(Products.of(linear.steps[0], _shaped(first), sources), linear, context)
    if not region or not (region.results or region.quantizer):
        return None
    products = tuple(dict.fromkeys(node for node in sources if node in region.operands))
    rows = RowFusion(context, region, products)
    options: dict[str, Any] = {"h_dtype": dtype_named(region.quantizer.recipe.precision)} if region.quantizer else {}
    if len(halves) == 2:
        options["merged"] = (hint(value(first).shape[-1]), *halves.values())
    linears = (linear,) if len(halves) == 2 else tuple(map(by_result.__getitem__, products))
    launch = FusedGemm(context, linears, rows, tuple(options.items()))
    if linear.quantization and any(start % (linear.quantization.span or 1) for start in halves.values()):
        return None  # a tile has one block's scale
    are_alike = all(kinds[each] == kinds[linear] for each in launch.linears)
    widths = {hint(value(each).shape[-1]) for each in products}
    if not are_alike or len(widths) > 1 or len(products) > 2 or len(products) < len(halves) == 2:
        return None
    if launch.check_region() or editing.depends_on(launch.parameters, by_result):
        return None
    if region.quantizer and not parts.around_first_reduction(launch.program, region.quantizer.recipe.precision):
        return None
    if len(halves) == 2 and parts.copies_of(launch.program, 2) and not _may_lie_apart(halves, context):
        return None
    # A padding for the next GEMM is either dropped with that GEMM, or a copy that is no dearer than the activation.
    paddings = [each for result in region.results for each in readers_through_views(result) if pads_rows(each)]
    return None if context.checks_profit and launch.check_neighbours(paddings) else launch


def _may_lie_apart(halves: Collection[Node], context: Context) -> bool:
    """For the backward. Any other that is kept would have to be a view of the whole."""
    return context.may_be_recomputed and not any(map(is_result, halves)) and can_change_layouts(min(halves).graph)


def _grown(anchor: Products, linear: Linear, context: Context) -> Region | None:
    """In a quantized model it may end in a quantizer, which the row kernel then runs."""
    may_quantize = linear.quantization and "activation_quant" not in context.switches_off
    for to_quantizer in (False, True) if may_quantize else (False,):
        if (region := Region(anchor, context.traffic)).grow_forward(to_quantizer):
            return region
    return None


def _shaped(result: Node) -> Node:
    """As the model sees it. Only a backward reads the matrix."""
    while len(following := inner_readers(result)) == 1 and keeps_rows(following[0]):
        result = following[0]
    return result


def _column_slices(whole: Node) -> dict[Node, int]:
    """Where each reader's columns start, if all readers take aligned slices of every row."""
    if any(len(readers(operand(view))) > 1 for view in path(strip(whole, keeps_rows), whole)):
        return {}  # another shape of the whole is needed, which the halves cannot give
    slices = []
    for reader in readers(whole):
        if not is_op(reader, *_SLICES):
            return {}
        slices += [reader] if is_tensor(reader) else [each for each in readers(reader) if is_op(each, operator.getitem)]
    starts = {}
    for part in filter(readers, slices):
        inner, outer = value(part), value(whole)
        offset = inner.storage_offset() - outer.storage_offset()
        if not symbols(offset) | symbols(inner.shape[-1]) <= symbols(outer.shape[-1]):
            return {}  # only the weight's sizes are specialised
        stride = row_stride(inner, range(inner.ndim - 1))
        takes_all_rows = same_shape(inner.shape[:-1], outer.shape[:-1]) and stride is not None
        start, width = hint(offset), hint(inner.shape[-1])
        if not takes_all_rows or not equal(inner.stride(-1), 1) or None in (start, width) or (start | width) % VECTOR:
            return {}
        starts[part] = start
    return starts
