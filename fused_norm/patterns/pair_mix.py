"""Recognises RoPE by meaning: follows each column of a head through slices, signs and products with tables."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import Size, hint, same_shape
from fused_norm.patterns.masks import fill_of
from fused_norm.patterns.nodes import (
    RESHAPE_LIKE,
    SPLITS,
    argument,
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_widening,
    op_name,
    operand,
    readers,
    same_value,
    strip,
    value,
)

_MOST_NODES = 40

# A term is sign * head[column] * tables[table][entry]. It has no table until it is multiplied.
Term = tuple[int, int, int | None, int | None]


class Factors(NamedTuple):
    """One for each pair: evenly spaced entries of a table's last `dims` dimensions."""

    sign: int
    table: Node
    dims: int
    start: int
    step: int


@dataclass(frozen=True)
class PairMix:
    """Each of a head's first `columns` becomes a multiple of itself plus one of its partner. The others pass through.

    Nothing else reads the head, or any step on the way to `output`.
    """

    columns: int
    interleaved: bool  # partners are neighbours, or else half of `columns` apart
    own: tuple[Factors, ...]  # for the first of each pair, and for the second
    partner: tuple[Factors, ...]
    output: Node
    sizes: tuple[Size, ...]  # that were taken at their values in this call

    @property
    def factors(self) -> tuple[Factors, ...]:
        return *self.own, *self.partner


def pair_mix_after(head: Node) -> PairMix | None:
    return _Reading(head).longest() if value(head).ndim and all(map(_may_rotate, readers(head))) else None


def _may_rotate(reader: Node) -> bool:
    return is_op(reader, aten.mul.Tensor, aten.slice.Tensor, aten.view.default, aten.reshape.default, *SPLITS) or (
        is_cast(reader) and all(map(_may_rotate, readers(reader)))
    )


class _Reading:
    """Each node's value is an array over its trailing dimensions, whose elements are sums: tuples of terms."""

    def __init__(self, head: Node) -> None:
        self._head, self._leading = head, value(head).shape[:-1]
        self._tables: list[tuple[Node, int]] = []
        self._sizes: list[Size] = []
        self._known: dict[Node, Any] = {}

    def longest(self) -> PairMix | None:
        pending, found = set(readers(self._head)), None
        if all(is_op(reader, *RESHAPE_LIKE) and not self._keeps_leading(reader) for reader in pending):
            return None
        width = self._number(value(self._head).shape[-1])
        self._known[self._head] = _array([((1, column, None, None),) for column in range(width)])
        while pending and len(self._known) <= _MOST_NODES:
            node = min(pending)  # in graph order, so an operand that is not known does not depend on the head
            pending.remove(node)
            try:
                self._known[node] = self._evaluate(node)
            except _NotRotation:
                break
            # A copy has the layout of its destination, such as a part of a cache.
            if not pending and not is_op(node, aten.copy.default) and (mix := self._as_mix(node, width)):
                found = mix
            elif found:
                break
            pending.update(readers(node))
        return found

    def _evaluate(self, node: Node) -> Any:
        if is_op(node, *SPLITS):
            axis = self._axis(node, argument(node, 2, "dim", 0))
            ends = itertools.accumulate(self._number(part.shape[axis]) for part in value(node))
            return np.split(self._of(operand(node)), list(ends)[:-1], axis)
        if is_op(node, aten.unbind.int):
            whole, axis = self._of(operand(node)), self._axis(operand(node), argument(node, 1, "dim", 0))
            return [part.squeeze(axis) for part in np.split(whole, whole.shape[axis], axis)]
        if not is_tensor(node) or value(node).dtype not in DTYPES or not self._keeps_leading(node):
            raise _NotRotation
        if value(node).device != value(self._head).device:
            raise _NotRotation
        sums = self._evaluate_tensor(node)
        if list(sums.shape) != self._trailing(node):  # a table has added dimensions
            raise _NotRotation
        return sums

    def _evaluate_tensor(self, node: Node) -> Any:
        if is_op(node, operator.getitem):
            return self._of(operand(node))[operand(node, 1)]
        if is_cast(node) or is_op(node, aten.clone.default, *RESHAPE_LIKE):
            return self._of(operand(node)).reshape(self._trailing(node))
        if is_op(node, aten.slice.Tensor, aten.select.int):
            return self._part(node)
        if is_op(node, aten.copy.default):
            return self._of(operand(node, 1))
        if is_op(node, aten.slice_scatter.default):
            return self._scattered(node)
        if is_op(node, aten.sum.dim_IntList) and len(dims := operand(node, 1) or ()) == 1:
            return self._summed_pairs(operand(node), *dims)
        if is_op(node, aten.cat.default):
            return np.concatenate(list(map(self._of, operand(node))), self._axis(node, argument(node, 1, "dim", 0)))
        if is_op(node, aten.neg.default):
            return _negated(self._of(operand(node)))
        if is_op(node, aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            first, second = map(self._of, node.args)
            if first.shape == second.shape:
                return first + (_negated(second) if is_op(node, aten.sub.Tensor) else second)
        if is_op(node, aten.mul.Tensor):
            return self._times(*sorted(node.args, key=lambda arg: arg not in self._known))
        raise _NotRotation

    def _part(self, node: Node) -> Any:
        source = operand(node)
        whole, axis = self._of(source), self._axis(source, argument(node, 1, "dim", 0))
        if is_op(node, aten.select.int):
            return np.take(whole, [self._number(operand(node, 2))], axis).reshape(self._trailing(node))
        return np.take(whole, np.arange(whole.shape[axis])[self._slice(node, 2)], axis)

    def _summed_pairs(self, source: Node, dim: int) -> Any:
        sums, axis = self._of(source), self._axis(source, dim)
        if sums.ndim == 1 or sums.shape[axis] != 2:
            raise _NotRotation
        return np.add.reduce(sums, axis)

    def _scattered(self, node: Node) -> Any:
        base, part = operand(node), self._of(operand(node, 1))
        if op_name(base).startswith("empty") or fill_of(base) == 0:
            whole = _array([()] * math.prod(shape := self._trailing(node))).reshape(shape)
        else:
            whole = self._of(base).copy()
        axis = self._axis(node, argument(node, 2, "dim", 0))
        whole.swapaxes(axis, 0)[self._slice(node, 3)] = part.swapaxes(axis, 0)
        return whole

    def _slice(self, node: Node, first: int) -> slice:
        bounds = (argument(node, first + index, name) for index, name in enumerate(("start", "end", "step")))
        return slice(*(None if each is None else self._number(each) for each in bounds))

    def _times(self, factor: Any, table: Any) -> Any:
        sums = self._of(factor)
        if not is_tensor(table) or table in self._known or not sums.ndim <= value(table).ndim <= value(factor).ndim:
            raise _NotRotation
        if value(table).dtype not in DTYPES or any(term[2] is not None for terms in sums.flat for term in terms):
            raise _NotRotation
        table, shape = strip(table, is_widening), [self._number(size) for size in value(table).shape[-sums.ndim :]]
        if math.prod(np.broadcast_shapes(sums.shape, shape)) > 2 * self._known[self._head].size:
            raise _NotRotation  # more than a column and its partner need, and slow to list
        known = (at for at, (each, dims) in enumerate(self._tables) if dims == sums.ndim and same_value(each, table))
        if (index := next(known, None)) is None:
            index = len(self._tables)
            self._tables.append((table, sums.ndim))
        pairs: Any = np.broadcast(sums, np.arange(math.prod(shape)).reshape(shape))
        products = [tuple((each[0], each[1], index, int(entry)) for each in terms) for terms, entry in pairs]
        return _array(products).reshape(pairs.shape)

    def _as_mix(self, node: Node, width: int) -> PairMix | None:
        sums = self._known[node]
        if not self._tables or getattr(sums, "shape", None) != (width,):
            return None
        columns = sum(len(terms) == 2 for terms in sums)
        passed = [((1, column, None, None),) for column in range(columns, width)]
        if not columns or columns % 2 or list(sums[columns:]) != passed:
            return None
        for interleaved in (False, True):
            halves = range(columns // 2), range(columns // 2, columns)
            firsts, seconds = (range(0, columns, 2), range(1, columns, 2)) if interleaved else halves
            ways = (firsts, firsts), (seconds, seconds), (firsts, seconds), (seconds, firsts)
            if len(found := [each for way in ways if (each := self._factors(sums, *way))]) == len(ways):
                return PairMix(columns, interleaved, tuple(found[:2]), tuple(found[2:]), node, tuple(self._sizes))
        return None

    def _factors(self, sums: Any, results: range, sources: range) -> Factors | None:
        """By which the source columns go into these of the result."""
        terms = [each for at, source in zip(results, sources, strict=True) for each in sums[at] if each[1] == source]
        if len(terms) != len(results) or any(table is None for _, _, table, _ in terms):
            return None
        (sign, _, table, start), step = terms[0], terms[1][3] - terms[0][3] if terms[1:] else 1
        expected = [(sign, source, table, start + pair * step) for pair, source in enumerate(sources)]
        node, dims = self._tables[table]
        return Factors(sign, node, dims, start, step) if step > 0 and terms == expected else None

    def _of(self, arg: Any) -> Any:
        if not isinstance(arg, Node) or arg not in self._known:
            raise _NotRotation
        return self._known[arg]

    def _keeps_leading(self, node: Node) -> bool:
        rank = len(self._leading)
        return value(node).ndim > rank and same_shape(value(node).shape[:rank], self._leading)

    def _trailing(self, node: Node) -> list[int]:
        return [self._number(size) for size in value(node).shape[len(self._leading) :]]

    def _axis(self, node: Node, dim: int) -> int:
        """Counted from the end, which holds for the tensor and for its array."""
        rank = (value(node) if is_tensor(node) else value(node)[0]).ndim
        if dim % rank < len(self._leading):
            raise _NotRotation
        return dim % rank - rank

    def _number(self, size: Any) -> int:
        size = value(size) if isinstance(size, Node) else size
        if hint(size) is None:
            raise _NotRotation
        self._sizes.append(size)
        return hint(size)


class _NotRotation(Exception):
    pass


def _array(sums: Sequence[tuple[Term, ...]]) -> Any:
    return np.fromiter(sums, dtype=object, count=len(sums))


def _negated(sums: Any) -> Any:
    return _array([tuple((-term[0], *term[1:]) for term in terms) for terms in sums.flat]).reshape(sums.shape)
