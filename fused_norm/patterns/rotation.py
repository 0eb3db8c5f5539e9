"""Recognises RoPE by meaning: follows each column of a head through slices, signs and products with tables."""

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from fused_norm.kernels.heads.config import Rotation
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import Size, hint, same_shape
from fused_norm.patterns.nodes import (
    RESHAPE_LIKE,
    SPLITS,
    argument,
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_widening,
    operand,
    readers,
    same_value,
    strip,
    value,
)

_MOST_NODES = 40

# A term is sign * head[column] * tables[table][entry]. It has no table until it is multiplied.
Term = tuple[int, int, int | None, int | None]


@dataclass(frozen=True)
class Rotated:
    """`output` is RoPE of a head. Nothing else reads the head, or any step on the way to `output`."""

    rotation: Rotation
    cos: Node
    sin: Node
    output: Node
    sizes: tuple[Size, ...]  # that were taken at their values in this call


def rotation_after(head: Node) -> Rotated | None:
    return _Reading(head).longest() if value(head).ndim and all(map(_may_rotate, readers(head))) else None


def _may_rotate(reader: Node) -> bool:
    return is_op(reader, aten.mul.Tensor, aten.slice.Tensor, aten.view.default, aten.reshape.default, *SPLITS) or (
        is_cast(reader) and all(map(_may_rotate, readers(reader)))
    )


class _Reading:
    """Each node's value is an array over its trailing dimensions, whose elements are sums: tuples of terms."""

    def __init__(self, head: Node) -> None:
        self._head, self._leading = head, value(head).shape[:-1]
        self._tables: list[Node] = []
        self._sizes: list[Size] = []
        self._known: dict[Node, Any] = {}

    def longest(self) -> Rotated | None:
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
            if not pending and (rotated := self._as_rotation(node, width)):
                found = rotated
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
        bounds = (argument(node, 2 + index, name) for index, name in enumerate(("start", "end", "step")))
        taken = slice(*(None if each is None else self._number(each) for each in bounds))
        return np.take(whole, np.arange(whole.shape[axis])[taken], axis)

    def _times(self, factor: Any, table: Any) -> Any:
        sums = self._of(factor)
        if not is_tensor(table) or table in self._known or not value(table).ndim or sums.ndim != 1:
            raise _NotRotation
        has_table = any(term[2] is not None for terms in sums for term in terms)
        if has_table or self._number(value(table).shape[-1]) != len(sums):
            raise _NotRotation
        table = strip(table, is_widening)
        if (index := next((at for at, each in enumerate(self._tables) if same_value(each, table)), None)) is None:
            index = len(self._tables)
            self._tables.append(table)
        return _array([tuple((each[0], each[1], index, entry) for each in terms) for entry, terms in enumerate(sums)])

    def _as_rotation(self, node: Node, width: int) -> Rotated | None:
        sums = self._known[node]
        if len(self._tables) != 2 or getattr(sums, "shape", None) != (width,):
            return None
        columns, found = sum(len(terms) == 2 for terms in sums), [frozenset(terms) for terms in sums]
        entries = {hint(value(table).shape[-1]) for table in self._tables}
        if not columns or columns % 2 or entries not in ({columns}, {columns // 2}) or max(map(len, sums)) > 2:
            return None
        for interleaved, cos in itertools.product((False, True), (0, 1)):
            rotation = Rotation(columns, interleaved, entries != {columns})
            if found == _expected(rotation, width, cos):
                return Rotated(rotation, self._tables[cos], self._tables[1 - cos], node, tuple(self._sizes))
        return None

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


def _array(sums: list[tuple[Term, ...]]) -> Any:
    return np.fromiter(sums, dtype=object, count=len(sums))


def _negated(sums: Any) -> Any:
    return _array([tuple((-term[0], *term[1:]) for term in terms) for terms in sums.flat]).reshape(sums.shape)


@functools.cache
def _expected(rotation: Rotation, width: int, cos: int) -> list[frozenset[Term]]:
    half = rotation.columns // 2
    sums: list[frozenset[Term]] = []
    for column in range(rotation.columns):
        pair, is_second = divmod(column, 2) if rotation.interleaved else divmod(column, half)[::-1]
        partner = column + (1 if rotation.interleaved else half) * (-1 if is_second else 1)
        entry = pair if rotation.has_angle_per_pair else column
        sums.append(frozenset({(1, column, cos, entry), (1 if is_second else -1, partner, 1 - cos, entry)}))
    return [*sums, *(frozenset({(1, column, None, None)}) for column in range(rotation.columns, width))]
