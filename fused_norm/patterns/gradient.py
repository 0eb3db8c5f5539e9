"""Recognises a norm's gradients in the joint graph of forward and backward, however autograd wrote them.

The backward nodes that read the norm's tensors are evaluated as polynomials. One that equals the formula for dx is
the input's gradient; what else it holds tells dy, the weight, and the gradient that is added to it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from fused_norm.compat.training import is_tangent
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.moment import Moment
from fused_norm.patterns.nodes import (
    ADD,
    DIV,
    MUL,
    SUB,
    argument,
    aten,
    is_cast,
    is_op,
    is_tensor,
    operand,
    readers,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm, match_vector
from fused_norm.patterns.row_algebra import MEAN, RSTD, Polynomial, X, is_per_row
from fused_norm.patterns.scalars import constant

_MOST_TERMS = 64
_STEPS_TO_A_SUM = 4
_SUMS = aten.sum.dim_IntList, aten.mean.dim


class _Vector(NamedTuple):
    """A symbol for a tensor with one value a column. Any other unknown tensor is its node."""

    node: Node


@dataclass(frozen=True)
class Gradients:
    dx: Node
    dy: Node
    weight: Node | None
    weight_offset: float
    dresidual: Node | None


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward" or is_tangent(node)


def is_in_training(node: Node) -> bool:
    return "partitioner_tag" in node.meta


def is_total(node: Node) -> bool:
    """A backward's sum over some rows, as for a bias. Inductor gives it a kernel of its own."""
    dims = argument(node, 1, "dim") if is_op(node, aten.sum.dim_IntList) and is_backward(node) else ()
    return bool(dims) and (rank := value(operand(node)).ndim) > 1 and all(dim % rank < rank - 1 for dim in dims)


def recognise_gradients(norm: Norm, moment: Moment) -> Gradients | None:
    return _Reader(norm, moment).gradients()


def has_input_gradient(norm: Norm, moment: Moment) -> bool:
    """Whether or not it is the usual one: of a norm's gradients, only dx sums over rows."""
    return _Reader(norm, moment).sums_any_row()


class _Reader:
    def __init__(self, norm: Norm, moment: Moment) -> None:
        self._norm, self._moment, self._x = norm, moment, value(norm.input)
        self._known: dict[Node, Polynomial | None] = {norm.input: Polynomial.of(X)}
        self._known |= dict.fromkeys(norm.rstds, Polynomial.of(RSTD)) | dict.fromkeys(norm.means, Polynomial.of(MEAN))
        self._forward = nodes.ancestors(norm.outputs, lambda node: node is norm.input or not nodes.holds_data(node))
        centered = Polynomial.of(X) - Polynomial.of(MEAN) if norm.centered else Polynomial.of(X)
        self._normalised = centered * Polynomial.of(RSTD)

    def gradients(self) -> Gradients | None:
        pending = self._first_readers()
        while pending:
            node = min(pending)  # in graph order, so an operand that is not known by now does not depend on the norm
            pending.remove(node)
            self._known[node] = polynomial = self._evaluate(node) if is_tensor(node) else None
            if polynomial and (found := self._as_dx(node, polynomial)):
                return found
            pending.update(readers(node) if polynomial else ())
        return None

    def sums_any_row(self) -> bool:
        reached = self._first_readers()
        for _ in range(_STEPS_TO_A_SUM):
            reached |= {reader for node in reached for reader in readers(node) if nodes.is_pointwise(node)}
        return any(map(self._sums_rows, reached))

    def _first_readers(self) -> set[Node]:
        sources = [self._norm.input, *self._norm.rstds, *self._norm.means, *self._forward]
        return {reader for source in sources for reader in readers(source) if is_backward(reader)}

    def _as_dx(self, node: Node, polynomial: Polynomial) -> Gradients | None:
        """Its terms with rstd alone are rstd * dy * (weight + offset)."""
        g = Polynomial(
            {
                monomial - {(RSTD, 1)}: coefficient
                for monomial, coefficient in polynomial.terms.items()
                if [each for each in monomial if is_per_row(each[0])] == [(RSTD, 1)]
            }
        )
        vectors = [symbol for symbol in g.symbols() if isinstance(symbol, _Vector)]
        others: list[Any] = [symbol for symbol in g.symbols() if not isinstance(symbol, _Vector)]
        if len(vectors) > 1 or len(others) != 1 or not isinstance(dy := others[0], Node) or not self._is_whole(node):
            return None
        offset = g.terms.get(frozenset({(dy, 1)}), 0.0) if vectors else 0.0
        g = (
            Polynomial.of(dy) * (Polynomial.of(vectors[0]) + Polynomial.number(offset))
            if vectors
            else Polynomial.of(dy)
        )

        n, share = self._normalised, Polynomial.number(1 / self._moment.width)
        dx = g - n * self._row_sum(g * n) * share
        dx = dx - self._row_sum(g) * share if self._norm.centered else dx
        rest = polynomial - dx * Polynomial.of(RSTD)
        added: Hashable = next(iter(rest.symbols()), None)
        if rest.terms and (not isinstance(added, Node) or (rest - Polynomial.of(added)).terms):
            return None
        return Gradients(node, dy, vectors[0].node if vectors else None, offset, added)  # type: ignore[arg-type]

    def _operand(self, arg: Any) -> Polynomial | None:
        if (number := constant(arg, self._moment.known_sizes)) is not None:
            return Polynomial.number(number)
        if not is_tensor(arg):
            return None
        if self._known.get(arg) is None:
            self._known[arg] = self._read_back(arg)
        return self._known[arg]

    def _read_back(self, node: Node) -> Polynomial | None:
        """A node that the walk has not passed: part of the forward norm, a linear step on dy, or a symbol."""
        if nodes.same_value(node, self._norm.input):
            return Polynomial.of(X)
        is_linear = is_cast(node) or is_op(node, aten.neg.default, *_SUMS) or self._scales_or_shifts(node)
        if vector := match_vector(node, self._moment):
            has_offset = is_op(vector, *ADD) and constant(operand(vector, 1)) is not None
            return self._evaluate(vector) if has_offset else Polynomial.of(_Vector(vector))
        if (node in self._forward or is_linear or not self._is_whole(node)) and (polynomial := self._evaluate(node)):
            return polynomial
        return Polynomial.of(node) if self._is_whole(node) and value(node).dtype in DTYPES else None

    def _scales_or_shifts(self, node: Node) -> bool:
        if is_op(node, *SUB) and is_op(shift := operand(node, 1), *_SUMS):
            return self._sums_rows(shift)
        return is_op(node, *MUL) and any(
            constant(arg, self._moment.known_sizes) is not None or match_vector(arg, self._moment) for arg in node.args
        )

    def _evaluate(self, node: Node) -> Polynomial | None:
        if node.op != "call_function" or not node.args or value(node).dtype not in DTYPES:
            return None
        if is_op(node, *_SUMS):
            summed = self._operand(operand(node)) if self._sums_rows(node) else None
            share = 1 / self._moment.width if is_op(node, aten.mean.dim) else 1
            return summed and self._row_sum(summed) * Polynomial.number(share)
        if is_cast(node) or (is_op(node, aten.expand.default, *nodes.RESHAPE_LIKE) and self._keeps_places(node)):
            return self._operand(operand(node))
        if not is_op(node, *ADD, *SUB, *MUL, *DIV, aten.neg.default, aten.pow.Tensor_Scalar) or node.kwargs:
            return None
        if not all(self._broadcasts_in_place(arg) for arg in node.args if is_tensor(arg)):
            return None
        operands = list(map(self._operand, node.args))
        polynomial = None if None in operands else _arithmetic(node, *operands)  # type: ignore[arg-type]
        return polynomial if polynomial and len(polynomial.terms) <= _MOST_TERMS else None

    def _row_sum(self, polynomial: Polynomial) -> Polynomial:
        return polynomial.row_sum(self._moment.width, self._norm.centered)

    def _is_whole(self, node: Node) -> bool:
        return same_shape(value(node).shape, self._x.shape)

    def _broadcasts_in_place(self, node: Node) -> bool:
        if self._is_whole(node) or not value(node).ndim or match_vector(node, self._moment):
            return True
        return value(node).ndim == self._x.ndim and self._moment.is_per_row(node)

    def _keeps_places(self, node: Node) -> bool:
        source = operand(node)
        if is_op(node, aten.expand.default):
            return self._is_whole(node) and self._broadcasts_in_place(source)
        is_row_sum = is_op(inner := strip(source), *_SUMS) and self._sums_rows(inner)
        return same_shape(value(node).shape, value(source).shape) or (is_row_sum and self._moment.is_per_row(node))

    def _summed_axes(self, node: Node) -> set[int] | None:
        if not is_op(node, *_SUMS) or not self._is_whole(operand(node)) or not (dims := argument(node, 1, "dim")):
            return None
        return self._without_ones({dim % self._x.ndim for dim in dims})

    def _without_ones(self, axes: set[int]) -> set[int]:
        return {axis for axis in axes if not equal(self._x.shape[axis], 1)}

    def _sums_rows(self, node: Node) -> bool:
        return self._summed_axes(node) == self._without_ones(set(self._moment.axes))


def _arithmetic(node: Node, a: Polynomial, b: Polynomial | None = None) -> Polynomial | None:
    if b is None:
        return a * Polynomial.number(-1)
    if is_op(node, *ADD, *SUB, *MUL):
        return a + b if is_op(node, *ADD) else a - b if is_op(node, *SUB) else a * b
    number = None if b.symbols() else b.terms.get(frozenset())
    if is_op(node, *DIV):
        return a * Polynomial.number(1 / number) if number else None
    return a ** int(number) if number in (1, 2, 3) else None
