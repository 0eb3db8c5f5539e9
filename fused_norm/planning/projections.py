"""The GEMMs that read a norm's output, with their activations, grouped into launches."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import MOST_WEIGHTS, VECTOR
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.gemm_routes import ANY_ROUTES, Routes, to_numbers
from fused_norm.ops.norm_gemm import NormGemmCall, norm_gemm
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import equal, hint, k_major, row_stride, same_shape, symbols
from fused_norm.patterns.activation import Activation, activations_of
from fused_norm.patterns.nodes import (
    SPLITS,
    aten,
    inner_readers,
    is_op,
    is_returned,
    is_tensor,
    keeps_rows,
    operand,
    pads_rows,
    path,
    readers,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.costs import Stage
from fused_norm.planning.linear import PRODUCTS, Linear, last_reshape, leading_sizes
from fused_norm.planning.rule import Context
from fused_norm.program import library
from fused_norm.program.ir import Program

_SLICES = aten.slice.Tensor, *SPLITS


@dataclass(frozen=True)
class Projection:
    """One launch: plain products side by side, or one activation."""

    linears: tuple[Linear, ...]
    activation: Activation | None = None
    x: Node | None = None  # what the activation is applied to
    views: tuple[Node, ...] = ()  # between the products and the activation
    merged: tuple[int, ...] = ()  # see `NormGemmCall`

    @property
    def results(self) -> list[Node]:
        products = [linear.result for linear in self.linears]
        return [self.activation.output, *products * self.keeps_products] if self.activation else products

    @property
    def keeps_products(self) -> bool:
        """An activation's backward needs them."""
        before = (*(linear.result for linear in self.linears), *self.views)
        return self.activation is not None and any(map(is_returned, before))

    @property
    def nodes(self) -> list[Node]:
        steps = [node for linear in self.linears for node in linear.nodes]
        return [*steps, *self.views, *sorted(self.activation.nodes if self.activation else ())]

    @property
    def parameters(self) -> list[Node]:
        return [node for linear in self.linears for node in linear.operands[1:]]

    @property
    def row_count(self) -> Any:
        return value(self.linears[0].a).shape[0]

    @property
    def absorbed(self) -> set[str]:
        return {"next_gemm", "activation"} if self.activation else {"next_gemm"}

    def check(self, context: Context) -> str | None:
        for linear in self.linears:
            if reason := linear.check(context, called="the next GEMM"):
                return reason
            if linear.bias and value(linear.bias).ndim != 1:
                return "the next GEMM adds a matrix, not a bias"
        steps = self.activation.nodes if self.activation and self._recomputes_from_products else self.nodes
        return editing.crossed_boundary(self.nodes) or checkpoints.crossed(steps)

    def kernels(self, routes: Routes, chip: Chip) -> Iterator[Kernel]:
        call = self.call(routes)
        yield from call.plan().kernels(chip)
        if self._recomputes_from_products:
            yield from row_kernels(RowSpec(call.widths[0], self._activation_program), chip)
        elif checkpoints.is_recomputed(self.nodes):  # then only the recomputation keeps the products
            yield from call._replace(keeps_products=False).plan().kernels(chip)

    def stage(self, **changes: Any) -> Stage:
        spec = self.call().spec()
        widths = tuple(hint(value(linear.weight).shape[1]) for linear in self.linears)
        stock_pass = spec.ns[0] * spec.dtype.itemsize * (spec.weights_per_output + 1) if self.activation else 0
        return Stage(replace(spec, **changes), widths, stock_pass, replaced=set(self.nodes))

    def call(self, routes: Routes = ANY_ROUTES) -> NormGemmCall:
        return from_nodes(NormGemmCall, self._operands(), self._options(routes))

    def insert(self, routes: Routes, **deferred: Any) -> None:
        for linear in self.linears:
            linear.specialize()
        for view in map(value, filter(is_tensor, self.views if self.merged else ())):
            guard_int(view.storage_offset())  # a width that is a sum leaves its terms free
            guard_int(view.shape[-1])
        first = min(linear.steps[0] for linear in self.linears)
        leading = [leading_sizes(node) for node in ([self.x, *self.results[1:]] if self.x else self.results)]
        views_of_y = [linear.current_a for linear in self.linears]
        options = self._options(routes) | without_defaults(NormGemmCall, deferred)
        operands = self._operands()
        editing.delay(self.results, until=max(compat.tree_leaves(operands)))  # together, so that they keep their order
        with first.graph.inserting_before(min(self.results)):
            outputs = editing.call_ours(norm_gemm, NormGemmCall, operands, options, first, self.nodes)
            outputs |= self._recomputed(outputs)
            for result, output, sizes in zip(self.results, outputs.values(), leading, strict=True):
                editing.substitute([result], editing.unflatten_rows(output, sizes))
        editing.erase_unused([*self.nodes, *views_of_y])

    @property
    def _recomputes_from_products(self) -> bool:
        """As under a selective checkpoint that saves them."""
        products = [step for linear in self.linears for step in linear.steps]
        is_split = self.keeps_products and checkpoints.crossed(self.nodes)
        return bool(is_split) and not checkpoints.is_recomputed(products)

    @property
    def _activation_program(self) -> Program:
        assert self.activation is not None
        dtype = value(self.activation.output).dtype
        return library.activation(self.activation.name, dtype, gated=self.activation.factor is not None)

    def _recomputed(self, outputs: dict[str, Node]) -> dict[str, Node]:
        """The activation once more, from a second op that the forward graph drops after partitioning."""
        if not (self.activation and self._recomputes_from_products):
            return {}
        arguments: Any = list(outputs.values())[1:], self._activation_program.to_text(), [], [], []
        again = editing.call_ours(rows, RowsCall, arguments, {}, self.activation.output, self.activation.nodes)
        return checkpoints.repeating(outputs, again)

    def _operands(self) -> tuple[Any, ...]:
        y = min(self.linears, key=lambda linear: linear.steps[0]).current_a
        weights = [operand(linear.steps[0], -1) for linear in self.linears]
        return y, weights, [linear.bias for linear in self.linears if linear.bias]

    def _options(self, routes: Routes) -> dict[str, Any]:
        (alpha, beta), activation = self.linears[0].coefficients, self.activation
        options = {
            "routes": to_numbers(routes),
            "alpha": alpha,
            "beta": beta,
            "activation": activation and activation.name,
            "gated": bool(activation and activation.factor),
            "merged": self.merged,
            "keeps_products": self.keeps_products,
        }
        return without_defaults(NormGemmCall, options)


@dataclass(frozen=True)
class Readers:
    projections: tuple[Projection, ...]
    are_all: bool  # nothing else reads the norm's output

    @classmethod
    def of(cls, norm: Norm, context: Context) -> "Readers":
        linears, are_all = [], True
        for source, reader in _uses(norm.outputs if norm.dims == 1 else ()):
            linear = Linear.starting_at(reader) if is_op(reader, *PRODUCTS) else None
            if (
                linear
                and linear.a is source
                and [strip(each, pads_rows) for each in linear.operands].count(source) == 1
            ):
                linears.append(linear)
            else:
                are_all = False
        return cls(tuple(_grouped(sorted(linears, key=lambda linear: linear.steps[0]), context)), are_all)

    @property
    def paddings(self) -> tuple[Node, ...]:
        return tuple(linear.padding for each in self.projections for linear in each.linears if linear.padding)

    def check_cycle(self) -> str | None:
        parameters = [node for projection in self.projections for node in projection.parameters]
        if editing.depends_on(parameters, [node for projection in self.projections for node in projection.nodes]):
            return "one of the next GEMMs has a weight or bias that is computed from another's output"
        return None


def _uses(sources: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    for source in sources:
        for reader in readers(source):
            if keeps_rows(reader):
                yield from _uses([reader])
            else:
                yield from ((source, each) for each in (readers(reader) if pads_rows(reader) else [reader]))


def _grouped(linears: list[Linear], context: Context) -> Iterator[Projection]:
    remaining = dict.fromkeys(linears)
    for linear in linears:
        if linear in remaining and (activated := _activated(linear, list(remaining), context)):
            yield activated
            for taken in activated.linears:
                del remaining[taken]
    alike: dict[Any, list[Linear]] = {}
    for linear in remaining:
        alike.setdefault(_kind(linear, context), []).append(linear)
    for group in alike.values():
        while group:
            count = max(count for count in range(1, MOST_WEIGHTS + 1) if _holds_little_early(group[:count]))
            yield Projection(tuple(group[:count]))
            group = group[count:]


def _holds_little_early(linears: list[Linear]) -> bool:
    """A shared launch has all its outputs alive at once. Keys and values are anyway; several wide heads need not be."""
    *narrower, _ = sorted(hint(value(linear.weight).shape[1]) or 0 for linear in linears)
    return sum(narrower) <= 2 * (hint(value(linears[0].weight).shape[0]) or 0)


def _kind(linear: Linear, context: Context) -> tuple[Any, ...]:
    """What products must have in common to share a launch. One that fails a guard stays apart."""
    bias_rank = linear.bias and value(linear.bias).ndim
    return k_major(value(linear.weight)), bias_rank, linear.coefficients, linear.check(context)


def _activated(linear: Linear, others: list[Linear], context: Context) -> Projection | None:
    def pays(activation: Activation) -> bool:
        return context.traffic is None or context.traffic.must_be_stored(activation.output)

    x, views = _views_of(linear.result)
    for activation in filter(pays, activations_of(x)):
        if activation.factor is None:
            return Projection((linear,), activation, x, views)
        for other in others:
            factor, its_views = _views_of(other.result)
            is_partner = factor is activation.factor and _kind(other, context) == _kind(linear, context)
            if is_partner and _is_read_only_by(factor, activation):
                return Projection((linear, other), activation, x, (*views, *its_views))

    if len(halves := _column_slices(x)) == 2:
        for (gate, gate_start), (factor, factor_start) in (halves.items(), reversed(halves.items())):
            for activation in filter(pays, activations_of(gate)):
                if activation.factor is factor and _is_read_only_by(factor, activation):
                    between = (node for half in halves for node in path(x, half))
                    merged = hint(value(gate).shape[-1]), gate_start, factor_start
                    projection = Projection((linear,), activation, gate, (*views, *between), merged)
                    return None if projection.keeps_products else projection
    return None


def _views_of(result: Node) -> tuple[Node, tuple[Node, ...]]:
    last = result
    while len(following := inner_readers(last)) == 1 and keeps_rows(following[0]):
        last = following[0]
    return last, path(result, last)


def _is_read_only_by(factor: Node, activation: Activation) -> bool:
    def is_inside(reader: Node) -> bool:
        is_own_cast = strip(reader) is factor and reader is not factor
        return reader in activation.nodes or (is_own_cast and all(map(is_inside, readers(reader))))

    return all(map(is_inside, inner_readers(factor)))


def _column_slices(whole: Node) -> dict[Node, int]:
    """Where each reader's columns start, if all readers take aligned slices of every row."""
    parts = []
    for reader in readers(whole):
        if not is_op(reader, *_SLICES):
            return {}
        parts += [reader] if is_tensor(reader) else [each for each in readers(reader) if is_op(each, operator.getitem)]
    starts = {}
    for part in filter(readers, parts):
        inner, outer = value(part), value(whole)
        offset = inner.storage_offset() - outer.storage_offset()
        if not symbols(offset) | symbols(inner.shape[-1]) <= symbols(outer.shape[-1]):
            return {}  # only the weight's sizes are specialised
        stride = row_stride(inner, range(inner.ndim - 1))
        takes_all_rows = same_shape(inner.shape[:-1], outer.shape[:-1]) and stride is not None
        start, width = hint(offset), hint(inner.shape[-1])
        if not takes_all_rows or not equal(inner.stride(-1), 1) or None in (start, width) or (start | width) % VECTOR:
            return {}
        starts[last_reshape(part)] = start
    return starts
