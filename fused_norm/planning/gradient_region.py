"""Grows the part of a backward around a norm's gradient that one pass over its rows could compute."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from torch.fx import Node

from fused_norm.ops.shapes import equal, is_row_major, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.gradient import Gradients, is_backward, is_total
from fused_norm.patterns.nodes import RESHAPE, RESHAPE_LIKE, aten, is_cast, is_op, operand, readers, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pointwise import Apply, formula_of, leaves
from fused_norm.patterns.scalars import Scalar
from fused_norm.planning import editing
from fused_norm.planning.region import Region, Total
from fused_norm.planning.traffic import Traffic, is_stored
from fused_norm.program.library import input_gradient

_MOST_MEMBERS = 96


class GradientRegion(Region):
    """It repeats the forward's pointwise steps on what is saved, and stores only gradients and their totals."""

    def __init__(
        self, norm: Norm, found: Gradients, traffic: Traffic, is_narrow: bool, spared: Collection[Node] = ()
    ) -> None:
        """One that `is_narrow` reads no more than the formula does. The `spared` nodes are another norm's."""
        self.found, self._is_narrow, self._spared = found, is_narrow, spared
        given = {found.dy, found.dresidual}
        self._replaced = nodes.ancestors([found.dx], lambda node: node in given or not _is_gradient_step(node))
        x, weight = (each and _as_read(each, norm, self._replaced) for each in (norm.input, found.weight))
        self.saved = [each for each in (x, norm.rstds[0], *norm.means[: norm.centered], weight) if each]
        self._x, self._weight = x, weight
        super().__init__(norm, traffic)
        self._take_followers()

    @property
    def forward_operands(self) -> list[Node]:
        return [node for node in self.operands if not is_backward(node)]

    def _grow_backward(self) -> None:
        norm, found = self.anchor, self.found
        self._stage = self._traffic.stage(found.dx)
        self._counts += (value(each).numel() for each in (found.dx, found.dy, norm.input))
        self.vectors = {self._weight} if self._weight else set()
        self.formulas = {other: same[0] for same in (norm.rstds, norm.means) for other in same[1:]}
        self.formulas[found.dx] = self._formula()
        self._add_member(found.dx)

    def _formula(self) -> Any:
        def step(op: str, *arguments: Any) -> Any:
            return Apply(op, arguments)

        norm, found, weight = self.anchor, self.found, self._weight
        n = step("mul", step("sub", self._x, norm.means[0]) if norm.centered else self._x, norm.rstds[0])
        weight = step("add", weight, Scalar(found.weight_offset)) if found.weight_offset else weight
        dx = input_gradient(
            step, step("mul", found.dy, weight) if weight else found.dy, n, norm.rstds[0], norm.centered
        )
        return step("add", dx, found.dresidual) if found.dresidual else dx

    def _pull(self, node: Node) -> None:
        if node in self.members or node in self.operands:
            return
        if _changes_nothing(node) and not self._is_saved(node) and node not in self.formulas:
            self.formulas[node] = operand(node)
        if self._is_saved(node) or not self._is_worth_computing(node):
            self.operands[node] = None
        else:
            self._add_member(node)

    def _is_saved(self, node: Node) -> bool:
        is_given = self._is_narrow and node in (self.found.dy, self.found.dresidual)
        return is_given or node in self.saved

    def _is_worth_computing(self, node: Node) -> bool:
        if node in self.formulas:
            return True
        if len(self.members) >= _MOST_MEMBERS or not self._is_known(node):
            return False
        if is_stored(node):  # one view of it serves all that read it
            return nodes.strip(node, lambda each: is_op(each, *RESHAPE) and not self._is_saved(each)) in self.saved
        if not self.is_whole(node):
            return all(
                self._is_saved(each) or is_stored(each) or self._is_worth_computing(each)
                for each in self._sources(node)
            )
        if is_backward(node):
            is_own = node in self._replaced or nodes.is_widening(node)
            return is_own or not self._traffic.is_read_earlier(node, self._stage)
        return value(node).is_floating_point() and not nodes.joins_two_tensors(node)  # a mask stays the forward's

    def _is_known(self, node: Node) -> bool:
        return (is_op(node, *RESHAPE) and self.is_whole(node)) or formula_of(node) is not None

    def _sources(self, node: Node) -> list[Node]:
        if node not in self.formulas:
            return super()._sources(node)
        return [each for each in leaves(self.formulas[node]) if isinstance(each, Node)]

    def _computed(self) -> dict[Node, None]:
        sums = (node for total, (_, source, _) in self.totals.items() for node in nodes.path(source, total))
        return self._replaced | self.members | dict.fromkeys(sums)

    def _is_computed(self, node: Node) -> bool:
        """And a gradient: what the forward computed stays the forward's."""
        return super()._is_computed(node) and self._is_gradient(node)

    def _is_gradient(self, node: Node) -> bool:
        if not is_backward(node) or node not in self.members:
            return is_backward(node) and self.is_whole(node)
        return node is self.found.dx or any(map(self._is_gradient, self._sources(node)))

    def _take_followers(self) -> None:
        tried = set(self._spared)
        while reader := min((each for each in self._followers() if each not in tried), default=None):
            tried.add(reader)
            before = dict(self.members), dict(self.operands), dict(self.totals)
            self._take(reader)
            new = self.operands.keys() - before[1].keys()
            gradients = (node for node in self._computed() if is_backward(node))
            if new and (self._is_narrow or editing.depends_on(new, gradients)):
                self.members, self.operands, self.totals = before

    def _followers(self) -> Iterator[Node]:
        """Of its gradients, those that it reads among them."""
        site = self._computed()
        for node in (*site, *self.operands):
            if is_backward(node) and self.is_whole(node):
                yield from self._traffic.neighbours(node, site, self._stage)
                yield from (each for each in nodes.readers_through_views(node) if is_total(each) and each not in site)

    def _take(self, reader: Node) -> None:
        if total := self._as_total(reader):
            self.totals[_finished(reader)] = total
            self._pull(total.source)
        elif self.is_whole(reader) and self._is_known(reader) and len(self.members) < _MOST_MEMBERS:
            self._add_member(reader)

    def _as_total(self, node: Node) -> Total | None:
        if not is_total(node) or not self.is_whole(source := operand(node)) or not value(node).is_floating_point():
            return None
        shape, dims = value(source).shape, self.dims
        leading = range(len(shape) - dims)
        summed = {dim % len(shape) for dim in operand(node, 1)}
        kept = [dim for dim in leading if dim not in summed and not equal(shape[dim], 1)]
        if not same_shape(shape[-dims:], self.shape[-dims:]) or not summed <= set(leading):
            return None
        if not kept:
            return Total("column_sum", source)
        if not is_row_major(value(source)) or not is_row_major(value(self.anchor.input)) or min(summed) < max(kept):
            return None
        return Total("group_sum", source, math.prod(shape[max(kept) + 1 : -dims]))


def _is_gradient_step(node: Node) -> bool:
    return is_backward(node) and nodes.holds_data(node)


def _changes_nothing(node: Node) -> bool:
    return is_op(node, *RESHAPE_LIKE, aten.expand.default) and same_shape(value(node).shape, value(operand(node)).shape)


def _as_read(node: Node, norm: Norm, gradient: Collection[Node]) -> Node:
    """After the narrowing cast through which the norm reads it: that copy is what autograd saved."""
    forward = nodes.ancestors(norm.outputs, lambda each: each is norm.input or not nodes.holds_data(each))
    inside = [each for each in readers(node) if each in forward or any(user in gradient for user in each.users)]
    is_narrowed = len(inside) == 1 and is_cast(inside[0]) and value(inside[0]).itemsize < value(node).itemsize
    return inside[0] if is_narrowed else node


def _finished(total: Node) -> Node:
    """After the reshapes and casts that make it a parameter's gradient."""
    reader = sole_reader(total)
    return _finished(reader) if is_cast(reader) or is_op(reader, *RESHAPE_LIKE) else total
