"""One tensor of heads on its way from a norm through RoPE, and how its dimensions map to the op's."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from torch.fx import Node

from fused_norm.ops.norm_rope import LEADING
from fused_norm.ops.shapes import alignment, equal, hint, is_dense, row_order, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_cast, is_op, operand, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.rotation import Rotated, rotation_after
from fused_norm.planning import editing

Axes = tuple[int | None, ...]  # for the op's outer, inner and heads: a dimension of the rotated tensor, or none

_TABLE_COPY = "fused_norm_table_copy"


@dataclass(frozen=True)
class Heads:
    norm: Norm
    rotated: Rotated
    permutation: tuple[int, ...]  # for each dimension of the rotated tensor, the norm's
    repeated: Node | None  # the result with each head repeated, as for grouped-query attention

    @classmethod
    def after(cls, norm: Norm) -> Self | None:
        if norm.dims != 1 or len(norm.outputs) != 1:
            return None
        head, rank = norm.outputs[0], value(norm.input).ndim
        permutation = tuple(range(rank))
        while is_cast(reader := sole_reader(head)) or is_op(reader, aten.permute.default):
            permutation = permutation if is_cast(reader) else tuple(permutation[dim] for dim in operand(reader, 1))
            head = reader
        rotated = rotation_after(head) if permutation[-1] == rank - 1 else None
        return cls(norm, rotated, permutation, _repeats_of(rotated.output)) if rotated else None

    @cached_property
    def output(self) -> Node:
        """Autocast narrows repeated keys only after it has merged the copies into the heads."""
        merged = self.repeated and sole_reader(self.repeated)
        cast = sole_reader(merged) if is_op(merged, *nodes.RESHAPE) else None
        return cast if is_cast(cast) else self._laid_out

    @property
    def _laid_out(self) -> Node:
        return self.repeated or self.rotated.output

    @property
    def copies(self) -> int:
        return value(self._laid_out).shape[self._copies_dim] if self._copies_dim is not None else 1

    @property
    def inputs(self) -> list[Node]:
        norm = self.norm
        return [node for node in (norm.input, norm.weight, norm.eps.factor, self.rotated.cos, self.rotated.sin) if node]

    @cached_property
    def site(self) -> dict[Node, None]:
        return nodes.between(self.inputs, [self.output])

    @cached_property
    def rstds(self) -> list[Node]:
        """Those that outlive the site."""
        return nodes.read_outside(self.norm.rstds, self.site)

    @property
    def shares_a_step(self) -> bool:
        """Whether Inductor would have to repeat part of the site for a reader outside it."""
        norm = self.norm
        steps = nodes.ancestors(norm.outputs, lambda node: node not in self.site)
        computed = (node for node in steps if nodes.strip(node) not in self.inputs)
        of_rows = (node for node in computed if getattr(value(node), "ndim", 0) == value(norm.input).ndim)
        return any(node not in self.rstds for node in nodes.read_outside(of_rows, self.site))

    def possible_axes(self) -> list[Axes]:
        """Heads are a dimension along which the tables do not vary. One that lies innermost comes first."""
        x, leading = value(self.norm.input), range(len(self.permutation) - 1)

        def distance(dim: int) -> float:
            own = self.permutation[dim]
            return float("inf") if equal(x.shape[own], 1) else hint(x.stride(own)) or float("inf")

        shared = sorted((dim for dim in leading if self._tables_are_constant(dim)), key=distance)
        arrangements = [[*(dim for dim in leading if dim != heads), heads] for heads in (*shared, None)]
        return [(*[None] * (3 - len(axes)), *axes) for axes in arrangements if len(axes) <= 3]

    def token_shape(self, axes: Axes) -> list[Any]:
        return [1 if axis is None else value(self.rotated.output).shape[axis] for axis in axes[:2]]

    def order(self, axes: Axes) -> list[int] | None:
        """Of the op's y in memory, to match the output's. `None` unless that is dense."""
        output, own = value(self._laid_out), self._output_axes(axes)
        order = row_order(output, 1)
        if not is_dense(output, [*order, output.ndim - 1]):
            return None
        return [*(index for index in range(LEADING) if own[index] is None), *map(own.index, order)]

    def arranged_x(self, axes: Axes, fake: bool = False) -> Any:
        return editing.arranged(value(self.norm.input) if fake else self.norm.input, self._input_axes(axes))

    def arranged_table(self, table: Node, axes: Axes, fake: bool = False) -> Any:
        missing = len(self.permutation) - value(table).ndim
        own = [None if axis is None or axis < missing else axis - missing for axis in axes[:2]]
        source = table_as_read(table) if fake else table_to_read(table, self.output)
        return editing.arranged(source, [*own, value(table).ndim - 1])

    def substitute(self, axes: Axes, y: Node, rstd: Node | None) -> None:
        y = _restored(y, self._output_axes(axes))
        if self.output is not self._laid_out:
            y = editing.call(aten.reshape.default, y, operand(operand(self.output), 1))
        editing.substitute([self.output], y)
        if rstd and self.rstds:
            editing.substitute(self.rstds, _restored(rstd, self._input_axes(axes)))

    @property
    def _copies_dim(self) -> int | None:
        return operand(operand(operand(self.repeated)), 1) % value(self.repeated).ndim if self.repeated else None

    def _input_axes(self, axes: Axes) -> Axes:
        return *(None if axis is None else self.permutation[axis] for axis in axes), self.permutation[-1]

    def _output_axes(self, axes: Axes) -> Axes:
        copies = self._copies_dim
        moved = (axis if axis is None or copies is None else axis + (axis >= copies) for axis in axes)
        return *moved, copies, value(self._laid_out).ndim - 1

    def _tables_are_constant(self, dim: int) -> bool:
        from_end = dim - len(self.permutation)
        tables = value(self.rotated.cos), value(self.rotated.sin)
        return all(table.ndim < -from_end or equal(table.shape[from_end], 1) for table in tables)


def same_table(a: Node, b: Node) -> bool:
    return nodes.same_value(a, b) and value(a).dtype == value(b).dtype


def table_as_read(table: Node) -> Any:
    """One that lies between the entries of the other, as in a tensor of pairs, is copied once for all layers."""
    return value(table).clone() if _is_strided(table) else value(table)


def table_to_read(table: Node, reader: Node) -> Node:
    if not _is_strided(table):
        return table
    for copy in table.graph.find_nodes(op="call_function", target=aten.clone.default):
        is_alike = _TABLE_COPY in copy.meta and same_table(operand(copy), table)
        if is_alike and not editing.crossed_boundary([copy, reader]):
            return copy
    copy = editing.call(aten.clone.default, table)
    copy.meta[_TABLE_COPY] = True
    editing.count_mutations(copy.graph)
    return copy


def is_in_vectors(tensor: Any, vector: int) -> bool:
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if not equal(size, 1)]
    return equal(tensor.stride(-1), 1) and alignment([tensor.storage_offset(), *strides]) >= vector


def _is_strided(table: Node) -> bool:
    return not equal(value(table).stride(-1), 1)


def _repeats_of(output: Node) -> Node | None:
    """The copy that ends `unsqueeze` -> `expand` along that dimension alone, by a fixed count."""
    if not is_op(widened := sole_reader(output), aten.unsqueeze.default):
        return None
    if not is_op(expanded := sole_reader(widened), aten.expand.default):
        return None
    shape, rank = list(value(expanded).shape), value(widened).ndim
    dim = operand(widened, 1) % rank
    if not is_op(copy := sole_reader(expanded), aten.clone.default) or len(shape) != rank or dim == rank - 1:
        return None
    return copy if type(count := shape.pop(dim)) is int and count and same_shape(shape, value(output).shape) else None


def _restored(node: Node, axes: Axes) -> Node:
    """Undoes `editing.arranged`."""
    return editing.arranged(node, [axes.index(axis) for axis in range(len(axes) - axes.count(None))])
