"""Reads a quantizer by meaning: forward from a tensor to codes, then back from the codes to a recipe."""

import math
import operator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.fx import Node

from fused_norm.ops.shapes import Size, example_count, hint
from fused_norm.patterns import encoding
from fused_norm.patterns.nodes import (
    CAST,
    DIV,
    MUL,
    argument,
    aten,
    dtype_name,
    is_cast,
    is_op,
    is_pointwise,
    is_tensor,
    is_view,
    operand,
    readers,
    value,
)
from fused_norm.patterns.scalars import is_python_float
from fused_norm.patterns.terms import Unreadable, cast, keeps_order, read_factor, read_step
from fused_norm.program.recipe import AMAX, FP8, TENSOR_AMAX, Recipe, Term, leaves, missing_operation

_MOST_NODES = 600
_REDUCTIONS: dict[Any, str] = {
    **dict.fromkeys((aten.amax.default, aten.max.default, aten.max.dim), "max"),
    **dict.fromkeys((aten.amin.default, aten.min.default, aten.min.dim), "min"),
}


class Values:
    """A tensor that may be quantized, and its `forms`: reshapes and casts, each with the dtype it was rounded to."""

    def __init__(self, source: Node, dims: int) -> None:
        self.source, self.dims = source, dims
        self.forms = {source: dtype_name(source)}
        pending = [source]
        while pending:
            precision = self.forms[node := pending.pop()]
            for reader in readers(node):
                if keeps_order(reader) or (is_cast(reader) and dtype_name(reader) in (precision, "float32")):
                    self.forms[reader] = precision
                elif is_cast(reader) and precision == "float32":
                    self.forms[reader] = dtype_name(reader)
                else:
                    continue
                pending.append(reader)

    @cached_property
    def count(self) -> int:
        return example_count(value(self.source))

    @cached_property
    def width(self) -> Any:
        return math.prod(value(self.source).shape[-self.dims :])

    def codes(self) -> list[Node]:
        """The bytes that are computed from it element by element."""
        found, seen = [], set(self.forms)
        pending = {reader for form in self.forms for reader in readers(form)} - seen
        while pending and len(seen) < _MOST_NODES:
            node = min(pending)  # in graph order, so that its operands have been seen
            pending.remove(node)
            if not is_tensor(node) or not self._is_elementwise(node, seen):
                continue
            seen.add(node)
            if self._is_codes(node):
                found.append(node)
            else:
                pending.update(readers(node))
        return found

    def split_product(self, node: Node) -> tuple[Node, Any] | None:
        """A form, and what it is multiplied or divided by."""
        if is_op(node, *MUL, *DIV) and not node.kwargs and example_count(value(node)) == self.count:
            for form, factor in (node.args, node.args[::-1])[: 2 if is_op(node, *MUL) else 1]:
                if is_tensor(form) and form in self.forms:
                    return form, factor
        return None

    def half_of_pairs(self, node: Node) -> int | None:
        """0 or 1, where the node takes the first or second element of each consecutive pair."""
        if not is_op(node, aten.slice.Tensor, aten.select.int):
            return None
        whole, start = value(operand(node)), argument(node, 2, "start") or 0
        if not 2 * example_count(value(node)) == example_count(whole) == self.count or start not in (0, 1):
            return None
        takes_alternate = argument(node, 4, "step", 1) == 2 or hint(whole.shape[-1]) == 2
        is_in_rows = hint(self.width) % 2 == 0
        return start if takes_alternate and is_in_rows and argument(node, 1, "dim", 0) in (-1, whole.ndim - 1) else None

    def _is_elementwise(self, node: Node, seen: set[Node]) -> bool:
        if keeps_order(node) or is_op(node, aten.view.dtype) or self.half_of_pairs(node) is not None:
            return True
        if self.split_product(node):
            return True
        # Another whole tensor ends the search, or it would follow a residual stream to the next norm's quantizer.
        others = [each for each in node.all_input_nodes if is_tensor(each) and each not in seen]
        return is_pointwise(node) and not any(
            value(each).is_floating_point() and example_count(value(each)) == self.count and each.all_input_nodes
            for each in others
        )

    def _is_codes(self, node: Node) -> bool:
        if dtype_name(node) == "uint8":
            halves = [each for each in node.all_input_nodes if is_tensor(each)]
            return len(halves) == 2 and 2 * example_count(value(node)) == self.count
        return is_op(node, CAST) and dtype_name(node) in (*FP8, "int8")


@dataclass
class RecipeReader:
    """For one node of codes. An input stands in its terms under a name."""

    values: Values
    terms: dict[Node, Term] = field(default_factory=dict)  # of the nodes on the way to the factor
    inputs: dict[str, Node] = field(default_factory=dict)
    group_amax: Node | None = None
    group_sizes: list[Size] = field(default_factory=list)  # equal in the call being compiled
    _amax_precisions: set[str] = field(default_factory=set)
    _chain: dict[Node, Term] = field(default_factory=dict)
    _scaled: set[Node] = field(default_factory=set)

    def recipe(self, codes: Node) -> Recipe:
        """It has no scales yet."""
        chain = self._read_chain(codes)
        if len(self._scaled) != 1 or not (found := encoding.identify(chain)):
            raise Unreadable("does more to a value than scale it once, clamp it and round it")
        (scaled,) = self._scaled
        form, factor = self.values.split_product(scaled) or (scaled, 1.0)
        term = read_factor(factor, scaled, self.read)
        if missing := missing_operation(term):
            raise Unreadable(f"has a step that the kernel lacks ({missing})")
        precision, *others = self._amax_precisions or [self.values.forms[form]]
        if others or self.values.forms[form] != precision:
            raise Unreadable("takes its scale from values that are rounded otherwise than those it scales")
        return Recipe(
            precision, hint(next(iter(self.group_sizes), self.values.width)), term, is_op(scaled, *DIV), found
        )

    def read(self, node: Node) -> Term:
        if node not in self.terms:
            self.terms[node] = self._read_amax(node) or self._read_other(node)
        return self.terms[node]

    def _read_chain(self, node: Node) -> Term:
        if node not in self._chain:
            if node in self.values.forms or self.values.split_product(node):
                if dtype_name(node) == "float64":
                    raise Unreadable("scales in float64")
                self._scaled.add(node)
                term = cast(encoding.SCALED, dtype_name(node))
            elif (half := self.values.half_of_pairs(node)) is not None:
                term = "slice", dtype_name(node), self._read_chain(operand(node)), 0, half, None, 2
            elif node.op != "call_function" or not (is_pointwise(node) or _is_rearrangement(node)):
                raise Unreadable("has a zero point, or another operand besides its scale")
            else:
                term = read_step(node, self._read_chain)
            self._chain[node] = term
        return self._chain[node]

    def _read_other(self, node: Node) -> Term:
        if node in self.values.forms:
            raise Unreadable("takes its scale from something other than the largest magnitude")
        is_single = example_count(value(node)) == 1
        try:
            term = _with_amax(read_step(node, self.read))
            if not is_single or leaves(term) & {AMAX, TENSOR_AMAX} or not missing_operation(term):
                return term
        except Unreadable:
            if not is_single:
                if node.op == "call_function":
                    raise
                raise Unreadable("is given more than one scale") from None
        return self._read_input(node)

    def _read_input(self, node: Node) -> Term:
        name, tensor, device = _name_of_value(node), value(node), value(self.values.source).device
        self.inputs[name] = node
        if is_python_float(node) or (tensor.is_cpu and device.type != "cpu"):
            return cast(("host", "float64", name), dtype_name(node))
        if tensor.device != device:
            raise Unreadable("reads a scalar on another device")
        return "input", dtype_name(node), name

    def _read_amax(self, node: Node) -> Term | None:
        """A plain maximum or minimum becomes a step of its own, which `_with_amax` may remove."""
        reduction = operand(node) if node.target is operator.getitem and operand(node, 1) == 0 else node
        if not is_op(reduction, *_REDUCTIONS):
            return None
        kind, form, dtypes, is_magnitude = _REDUCTIONS[reduction.target], operand(reduction), set(), False
        while form not in self.values.forms:
            if not (keeps_order(form) or is_cast(form) or is_op(form, aten.abs.default)):
                return None
            is_magnitude |= is_op(form, aten.abs.default)
            dtypes.add(dtype_name(form))
            form = operand(form)
        if is_magnitude and kind == "min":
            return None
        self._amax_precisions |= {*dtypes, self.values.forms[form]} - {"float32"} or {"float32"}
        leaf = self._extent(reduction, node)
        return cast(leaf if is_magnitude else (kind, "float32", leaf), dtype_name(node))

    def _extent(self, reduction: Node, result: Node) -> Term:
        shape, dims = value(operand(reduction)).shape, argument(reduction, 1, "dim")
        dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
        reduced = {dim % len(shape) for dim in dims}
        is_reduced = [dim in reduced for dim, size in enumerate(shape) if hint(size) != 1]
        if all(is_reduced):
            return TENSOR_AMAX
        group, width = math.prod(shape[dim] for dim in reduced), self.values.width
        self.group_sizes.append(group)
        is_within_rows = hint(group) and hint(width) % hint(group) == 0
        if is_reduced != sorted(is_reduced) or not is_within_rows or len(set(map(hint, self.group_sizes))) > 1:
            raise Unreadable("has groups that are not equal runs within a row")
        self.group_amax = result
        return AMAX


def _name_of_value(node: Node) -> str:
    """The same for each repeat of `scales[0]` or `scales.max()`."""
    is_pure = is_op(node, *_REDUCTIONS) or (is_view(node) and node.target is not operator.getitem)
    return f"{node.target}{node.args}{node.kwargs}" if is_pure else node.name


def _is_rearrangement(node: Node) -> bool:
    constants = aten.full.default, aten.scalar_tensor.default, aten.lift_fresh_copy.default
    return keeps_order(node) or is_op(node, aten.view.dtype, aten.expand.default, *constants)


def _with_amax(term: Term) -> Term:
    """The larger of the maximum and the negated minimum is the largest magnitude."""
    if term[0] == "maximum":
        candidates = _candidates(term, negated=False) - {0}
        for leaf in AMAX, TENSOR_AMAX:
            if candidates == {("max", "float32", leaf), ("min", "float32", leaf)}:
                return cast(leaf, term[1])
    return term


def _candidates(term: Any, negated: bool) -> set[Any]:
    """What the term, or its negation, is the largest of. `None` stands for anything else."""
    if not isinstance(term, tuple) or term[0] == "constant":
        return {0 if (term[2] if isinstance(term, tuple) else term) == 0 else None}
    operation, _, *arguments = term = _widened_from(term)
    if operation == "neg":
        return _candidates(arguments[0], not negated)
    if operation in (("minimum", "clamp_max") if negated else ("maximum", "clamp_min")):
        return set().union(*(_candidates(each, negated) for each in arguments))
    if operation == "abs" and not negated:
        inner = _widened_from(arguments[0])
        return {inner if inner[0] in ("max", "min") else None}
    return {term if operation == ("min" if negated else "max") else None}


def _widened_from(term: Term) -> Term:
    """Without the casts that round nothing. The one on a reduction is to the dtype that its values had."""
    is_exact = term[0] == "cast" and (term[1] == "float32" or term[2][0] in ("max", "min"))
    return _widened_from(term[2]) if is_exact else term
