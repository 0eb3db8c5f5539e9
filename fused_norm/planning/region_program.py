"""Turns a region into a program, with the nodes that its operands and stores stand for."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.ops.addressing import address_of
from fused_norm.ops.rows import first_term
from fused_norm.ops.shapes import Size, equal, hint, is_dense, is_row_major, row_order, row_stride, same_shape
from fused_norm.patterns.activation import activation_through, is_gate
from fused_norm.patterns.activation_gradient import gradient_after
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import (
    ADD,
    RESHAPE,
    SUB,
    dtype_name,
    is_cast,
    is_op,
    keeps_rows,
    operand,
    readers,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import Apply, Formula, formula_of
from fused_norm.patterns.scalars import Scalar
from fused_norm.patterns.short_sum import Lookup, ShortSum, Terms, lookup_of
from fused_norm.planning.region import Region
from fused_norm.program.builder import Builder
from fused_norm.program.ir import Operand
from fused_norm.reasons import Cause

_UNEVEN = Cause.LAYOUT("the rows of its input are not contiguous and evenly spaced in memory")


class Unfit(Exception):
    """Says why no program computes the region."""


class Input(NamedTuple):
    node: Node
    sizes: tuple[Size, ...] | None = None  # to view it with, where it does not broadcast against the region as it is

    @property
    def tensor(self) -> torch.Tensor:
        tensor = value(self.node)
        if self.sizes is None:
            return tensor
        return tensor.as_strided(self.sizes, _viewed_strides(tensor, self.sizes), tensor.storage_offset())


class RegionProgram:
    def __init__(self, region: Region, rounds_sum: bool, products: Sequence[Node] = ()) -> None:
        """With `rounds_sum` the anchor normalises its input as that is stored. Raises `Unfit`.

        `products` become the first operands. They are not in memory, so those that the graph needs are stored last.
        """
        self._region, self._builder = region, Builder()
        self.order = row_order(value(region.anchor.input), region.dims)
        self.inputs: list[Input] = []
        self.scalars: list[Scalar] = []
        self.replaced: list[list[Node]] = []  # for each store
        self.stored_sum: Node | None = None
        self._period: Size | None = None
        self._steps: dict[Any, int] = {}
        self.activation_nodes: set[Node] = set()
        self._formulas = region.formulas | self._activations(products)

        self._products = products
        if products and self.is_permuted:
            raise Unfit(Cause.LAYOUT("its sum is permuted, and our GEMM stores rows in order"))
        for node in products:
            self.inputs.append(Input(node, tuple(region.shape)))
            self._steps[node] = self._builder.load(Operand(dtype_name(node)))
        if rounds_sum:
            self._round_sum()
        for node in (each for each in region.results if each not in products):
            self._store(self._step(node, region.shape), value(node).dtype, node)
            self._check_layout(node)
        for node, (name, norm) in region.statistics.items():
            self._store(self._builder.step(name, self._norm(norm)), torch.float32, node)
        self._store_totals()
        for node in filter(self._is_needed, products):
            self._store(self._steps[node], value(node).dtype, node)
        if region.quantizer and region.quantized:
            self.program = self._builder.finish(self._step(region.quantized, region.shape), region.quantizer.recipe)
        else:
            self.program = self._builder.finish()

    @property
    def is_permuted(self) -> bool:
        return self.order != sorted(self.order)

    def _activations(self, products: Sequence[Node]) -> dict[Node, Formula]:
        """Those among its members, and their gradients, each as a quick step in the place of many."""
        region, formulas = self._region, dict[Node, Formula]()
        gates = list(filter(is_gate, region.members))
        for x, found in filter(None, map(activation_through, gates)):
            if found.nodes <= region.members.keys():
                activated = Apply(
                    found.name, (x if x in region.members or x in region.operands else self._source_of(x),)
                )
                formulas[found.output] = (
                    Apply("mul", (activated, self._source_of(found.factor))) if found.factor else activated
                )
                self.activation_nodes |= found.nodes
        sources = filter(is_backward, (*products, *region.operands, *region.members)) if gates else ()
        for gradient in filter(None, map(gradient_after, sources)):
            if region.members.keys() >= set(gradient.nodes):
                formulas |= gradient.formulas
        return formulas

    def _store_totals(self) -> None:
        """With periods they are left in fp32, and Inductor rounds them in the kernel that reads them."""
        totals = self._region.totals
        steps = [self._builder.step(each.op, self._step(each.source, self._region.shape)) for each in totals.values()]
        for (node, total), step in zip(totals.items(), steps, strict=True):
            if total.period is not None and not (self._period is not None and equal(total.period, self._period)):
                raise Unfit(Cause.LAYOUT("it sums over other rows than its operands are broadcast over"))
            self._store(step, value(node).dtype if self._period is None else torch.float32, node)

    def _is_needed(self, node: Node) -> bool:
        region = self._region

        def passes_on(reader: Node) -> bool:
            is_form = keeps_rows(reader) or (reader in region.site and (is_cast(reader) or is_op(reader, *RESHAPE)))
            return is_form and reader not in region.results

        return any(self._is_needed(each) if passes_on(each) else each not in region.site for each in readers(node))

    def _round_sum(self) -> None:
        region = self._region
        total = strip(
            region.anchor.input, lambda node: node in region.members and (is_cast(node) or is_op(node, *RESHAPE))
        )
        stored_as = {value(node).dtype for node in region.results if strip(node) is total}
        is_worth_storing = stored_as or is_op(total, *ADD, *SUB)
        is_computed = total in region.members and total not in self._products
        if is_computed and is_worth_storing and stored_as <= {dtype := value(total).dtype}:
            self._steps[total] = self._builder.rounded(self._step(total, region.shape), dtype)
            self._store(self._steps[total], dtype)
            self.stored_sum = total

    def _store(self, step: int, dtype: torch.dtype, *replaced: Node) -> None:
        if dtype not in DTYPES:
            raise Unfit(Cause.DEPENDENCY("the graph also needs one of its comparisons"))
        if (number := self._builder.store(step, dtype)) == len(self.replaced):
            self.replaced.append([])
        self.replaced[number] += replaced

    def _step(self, formula: Formula, seen_as: Sequence[Size]) -> int:
        """`seen_as` is the shape of the whole node that reads it."""
        if isinstance(formula, Apply):
            return self._builder.step(formula.op, *(self._step(each, seen_as) for each in formula.arguments))
        is_broadcast = isinstance(formula, Node) and not self._region.is_whole(formula)
        key = (formula, tuple(map(str, seen_as))) if is_broadcast else formula
        if key not in self._steps:
            self._steps[key] = self._scalar(formula) if isinstance(formula, Scalar) else self._node(formula, seen_as)
        return self._steps[key]

    def _scalar(self, scalar: Scalar) -> int:
        self.scalars.append(scalar)
        return self._builder.scalar()

    def _node(self, node: Node, seen_as: Sequence[Size]) -> int:
        region = self._region
        seen_as = value(node).shape if region.is_whole(node) else seen_as
        if (source := strip(node, keeps_rows)) in self._products:
            return self._steps[source]
        if node in self._formulas:
            return self._step(self._formulas[node], seen_as)
        if node in region.vectors:
            return self._vector(node)
        if node in region.norms:
            return self._affine(region.norms[node])
        if node not in region.members:
            return self._builder.step("load", parameter=self._operand(node, seen_as))
        if node in region.sums:
            return self._short_sum(region.sums[node])
        if lookup := lookup_of(node):
            return self._lookup(lookup, seen_as)
        if is_op(node, *RESHAPE) and self.is_permuted:
            raise Unfit(Cause.LAYOUT("the sum is permuted and then reshaped"))
        formula: Any = operand(node) if is_op(node, *RESHAPE) else formula_of(node)
        return self._step(formula, seen_as)

    def _source_of(self, node: Node) -> Node:
        """The region's form of a value that a recogniser gave without its casts."""
        region = self._region
        known = (each for each in (*region.operands, *region.norms, *region.members) if strip(each) is strip(node))
        return next(known, node)

    def _norm(self, norm: Norm) -> int:
        x, eps = (self._step(each, self._region.shape) for each in (norm.input, norm.eps))
        return self._builder.norm(x, eps, norm.centered, norm.eps_is_floor, norm.moment_scale)

    def _affine(self, norm: Norm) -> int:
        step = self._norm(norm)
        if norm.weight:
            weight, offset = self._vector(norm.weight), Scalar(norm.weight_offset)
            weight = self._builder.step("add", weight, self._step(offset, ())) if offset else weight
            step = self._builder.step("mul", step, weight)
        return self._builder.step("add", step, self._vector(norm.bias)) if norm.bias else step

    def _vector(self, node: Node) -> int:
        """A weight or a bias, which may have any shape."""
        row = self._region.shape[-self._region.dims :]
        is_shaped = same_shape(value(node).shape[-len(row) :], row) and value(node).ndim <= len(self._region.shape)
        if node in self._region.members and is_shaped:
            return self._step(node, self._region.shape)
        if not is_row_major(value(node)):
            raise Unfit(Cause.LAYOUT("its weight or bias is not contiguous"))
        if ("vector", node) not in self._steps:
            self.inputs.append(Input(node, None if is_shaped else tuple(row)))
            self._steps["vector", node] = self._builder.load(Operand(dtype_name(node), "none"))
        return self._steps["vector", node]

    def _lookup(self, lookup: Lookup, seen_as: Sequence[Size]) -> int:
        index = Input(lookup.indices)
        if not same_shape(seen_as, self._region.shape):
            index = self._with_our_rows(lookup.indices)
        return self._load_through(lookup, lookup.table, self._add_input(index, missing=1))

    def _load_through(self, lookup: Lookup, table: Node, index: int) -> int:
        rows, columns = value(table).shape
        has_columns = equal(columns, self._region.shape[-1])
        if not equal(rows, value(lookup.table).shape[0]) or (has_columns and not equal(value(table).stride(1), 1)):
            raise Unfit(_UNEVEN)
        self.inputs.append(Input(table))
        return self._builder.load(Operand(dtype_name(table), "indexed", has_columns, index, lookup.wraps))

    def _short_sum(self, total: ShortSum) -> int:
        @functools.cache
        def index_of(lookup: Lookup) -> int:
            return self._add_input(self._with_our_rows(lookup.indices, total.length), missing=1, terms=total.length)

        @functools.cache
        def loaded(terms: Terms) -> int:
            tensor = value(terms.node)
            if terms.through and tensor.ndim == 2:
                return self._load_through(terms.through, terms.node, index_of(terms.through))
            if terms.through or not tensor.ndim:
                raise Unfit(_UNEVEN)
            viewed = self._with_our_rows(terms.node, total.length, tensor.shape[-1])
            return self._builder.step("load", parameter=self._add_input(viewed, terms=total.length))

        def term(formula: Any, number: int) -> int:
            if isinstance(formula, Apply):
                return self._builder.step(formula.op, *(term(each, number) for each in formula.arguments))
            if isinstance(formula, Terms):
                return self._builder.step("term", loaded(formula), parameter=number)
            return self._step(formula, ())

        terms = (term(total.term, number) for number in range(total.length))
        return functools.reduce(functools.partial(self._builder.step, "add"), terms)

    def _with_our_rows(self, node: Node, *trailing: Size) -> Input:
        """A tensor that has something for each of the region's rows, in their order."""
        sizes, tensor = (*self._region.shape[:-1], *trailing), value(node)
        if self.is_permuted or not equal(math.prod(sizes), tensor.numel()):
            raise Unfit(_UNEVEN)
        if same_shape(sizes, tensor.shape):
            return Input(node)
        if not is_row_major(tensor):
            raise Unfit(_UNEVEN)
        return Input(node, sizes)

    def _operand(self, node: Node, seen_as: Sequence[Size]) -> int:
        if value(node).dtype not in (*DTYPES, torch.bool):
            raise Unfit(
                Cause.DTYPE(f"its input is {dtype_name(node)}, and the kernels take float16, bfloat16 and float32")
            )
        shape, tensor = self._region.shape, value(node)
        if same_shape(seen_as, shape) or equal(tensor.numel(), 1):
            return self._add_input(Input(node, () if tensor.ndim > len(shape) else None))
        # A reshape lies between the anchor and its reader.
        if self._region.dims == 1 and equal(seen_as[-1], shape[-1]) and same_shape(tensor.shape, [*seen_as[:-1], 1]):
            return self._add_input(self._with_our_rows(node, 1))
        tails = (shape[start:] for start in range(len(shape)))
        fitting = (tail for tail in tails if equal(math.prod(tail), tensor.numel()))
        sizes = shape if self._region.is_whole(node) else next(fitting, None)
        is_trailing = same_shape(
            [each for each in tensor.shape if not equal(each, 1)],
            [each for each in seen_as[-tensor.ndim :] if not equal(each, 1)],
        )
        if self.is_permuted or sizes is None or not is_trailing or _viewed_strides(tensor, sizes) is None:
            raise Unfit(_UNEVEN)
        return self._add_input(Input(node, tuple(sizes)))

    def _add_input(self, added: Input, missing: int = 0, terms: int = 0) -> int:
        tensor = first_term(added.tensor) if terms else added.tensor
        address = address_of(tensor, self._region.shape, self.order, missing)
        if address is None:
            raise Unfit(_UNEVEN)
        if address.period is not None:
            if self._period is not None and not equal(self._period, address.period):
                raise Unfit(Cause.LAYOUT("its operands are broadcast over different dimensions"))
            self._period = address.period
        self.inputs.append(added)
        is_vector = tensor.ndim + missing <= self._region.dims < len(self._region.shape)
        return self._builder.operand(
            Operand(dtype_name(added.node), "none" if is_vector else address.rows, address.has_columns, terms=terms)
        )

    def _check_layout(self, result: Node) -> None:
        shape, tensor = self._region.shape, value(result)
        if same_shape(tensor.shape, shape):
            fits = is_dense(tensor, [*self.order, *range(len(self.order), len(shape))])
        else:
            fits = not self.is_permuted and is_row_major(tensor)
        if not fits:
            raise Unfit(Cause.LAYOUT("its output is laid out differently from its input"))


def _viewed_strides(tensor: torch.Tensor, sizes: Sequence[Size]) -> Any:
    """Of a view with these sizes. `None` where the tensor's rows do not lie as the view needs them to."""
    stride = row_stride(tensor, range(tensor.ndim - 1)) if tensor.ndim else 1
    width = tensor.shape[-1] if tensor.ndim else 1
    if stride is None:
        return None
    strides: list[Size] = []
    step: Size = 1
    has_left_the_row = equal(stride, width)
    for size in reversed(sizes):
        if not has_left_the_row and equal(step, width):
            step, has_left_the_row = stride, True
        strides.insert(0, step)
        step = step * size
        if not has_left_the_row and (hint(step) is None or hint(step) > hint(width)):
            return None
    return strides
