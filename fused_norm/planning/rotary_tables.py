"""The two tables with which a program turns a head: `x * cos + rotate_half(x) * sin`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fused_norm.ops.addressing import address_of
from fused_norm.ops.shapes import equal, hint
from fused_norm.patterns.nodes import CAST, aten, same_value, value
from fused_norm.patterns.pair_mix import Factors, PairMix
from fused_norm.patterns.rotation import as_rotation
from fused_norm.planning import editing

_BUILT_FOR = "fused_norm_rotary_table"


@dataclass(frozen=True)
class RotaryTables:
    """They have an entry for each column of a head. Those that the model lacks are built once for all layers."""

    mix: PairMix
    width: int  # of a head
    dims: tuple[int, ...]  # for each leading dimension of the norm, the head's
    like: Node  # the norm's result

    @property
    def vary_with_the_head(self) -> bool:
        """Where a row has several."""
        others = set(range(self._rank)) - set(self.dims)
        sizes = (value(each.table).shape[: -each.dims][::-1] for each in self.mix.factors)
        return any(
            not equal(size, 1) and self._rank - 1 - dim in others for own in sizes for dim, size in enumerate(own)
        )

    def fakes(self) -> list[torch.Tensor]:
        with value(self.like).fake_mode:
            return [self._table(side, is_fake=True) for side in range(2)]

    def add_nodes(self) -> list[Node]:
        return [self._built_before(side) or self._table(side, is_fake=False) for side in range(2)]

    @property
    def _rank(self) -> int:
        return value(self.mix.output).ndim - 1

    def _table(self, side: int, is_fake: bool) -> Any:
        first, second = (self.mix.own, self.mix.partner)[side]
        rotated = as_rotation(self.mix)
        is_usual = rotated and self.mix.columns == self.width and not rotated.rotation.has_angle_per_pair
        if is_usual and self._can_be_read(self._in_row_order(value(first.table))):
            return self._in_row_order(value(first.table) if is_fake else first.table)

        # rotate_half negates the first of each pair.
        halves = [self._half(each, is_fake) for each in (first._replace(sign=first.sign * (1 - 2 * side)), second)]
        halves = [self._over_all_tokens(each) for each in halves]
        if self.mix.interleaved:
            pairs = _joined([_call(aten.unsqueeze.default, each, -1) for each in halves])
            table = _flattened(pairs, 2, self.like)
        else:
            table = _joined(halves)
        if passed := self.width - self.mix.columns:
            table = _call(aten.constant_pad_nd.default, table, [0, passed], 1.0 - side)
        if is_fake:
            return table.clone(memory_format=torch.contiguous_format)
        (table := editing.contiguous(table)).meta[_BUILT_FOR] = self, side
        return table

    def _half(self, factors: Factors, is_fake: bool) -> Any:
        sign, source, dims, start, step = factors
        # The steps after it inherit the alias's stream, which is the kernel's.
        table = value(source) if is_fake else editing.call(aten.alias.default, source, like=self.mix.output)
        table = _flattened(table, dims, source)
        table = _call(aten.slice.Tensor, table, -1, start, start + step * (self.mix.columns // 2), step)
        if len({value(each.table).dtype for each in self.mix.factors}) > 1:
            table = _call(CAST, table, torch.float32)
        return self._in_row_order(table if sign > 0 else _call(aten.neg.default, table))

    def _in_row_order(self, table: Any) -> Any:
        last = _tensor(table).ndim - 1
        own = (dim - self._rank + last for dim in self.dims)
        return editing.arranged(table, [*(dim if dim >= 0 else None for dim in own), last])

    def _over_all_tokens(self, table: Any) -> Any:
        """Then one stride finds its rows, even where heads share them."""
        shapes = [self._in_row_order(_flattened(value(each.table), each.dims, self.like)) for each in self.mix.factors]
        *tokens, last = value(self.like).shape[:-1] or [1]
        is_shared = all(each.ndim < 2 or equal(each.shape[-2], 1) for each in shapes)
        sizes = [*tokens, 1 if is_shared else last][: len(self.dims)]
        return _call(aten.expand.default, table, [*_size_arguments(sizes, table, self.like), -1])

    def _can_be_read(self, table: torch.Tensor) -> bool:
        address = address_of(table, value(self.like).shape, range(len(self.dims)))
        return address is not None and address.has_columns

    def _built_before(self, side: int) -> Node | None:
        built = self.like.graph.find_nodes(op="call_function", target=aten.clone.default, sort=False)
        notes = ((node, *node.meta[_BUILT_FOR]) for node in built if _BUILT_FOR in node.meta)
        return next((node for node, other, its_side in notes if its_side == side and self._is_like(other)), None)

    def _is_like(self, other: "RotaryTables") -> bool:
        def form(tables: RotaryTables) -> Any:
            mix, leading = tables.mix, list(map(str, value(tables.like).shape[:-1]))
            factors = [each._replace(table=value(each.table).dtype) for each in mix.factors]
            return mix.columns, mix.interleaved, tables.width, tables.dims, tables._rank, leading, factors

        pairs = zip(self.mix.factors, other.mix.factors, strict=True)
        are_same = form(self) == form(other) and all(same_value(a.table, b.table) for a, b in pairs)
        return are_same and not editing.crossed_boundary([self.mix.output, other.mix.output])


def _tensor(source: Any) -> torch.Tensor:
    return value(source) if isinstance(source, Node) else source


def _call(op: Any, source: Any, *args: Any) -> Any:
    """On a node, or on a fake tensor."""
    return editing.call(op, source, *args) if isinstance(source, Node) else op(source, *args)


def _joined(parts: list[Any]) -> Any:
    return editing.joined(parts, -1) if isinstance(parts[0], Node) else torch.cat(parts, -1)


def _flattened(table: Any, dims: int, like: Node) -> Any:
    shape = _tensor(table).shape
    sizes = [*_size_arguments(shape[:-dims], table, like), hint(math.prod(shape[-dims:]))]
    return table if dims == 1 else _call(aten.reshape.default, table, sizes)


def _size_arguments(sizes: Sequence[Any], source: Any, like: Node) -> list[Any]:
    return [editing.size_argument(size, like) if isinstance(source, Node) else size for size in sizes]
