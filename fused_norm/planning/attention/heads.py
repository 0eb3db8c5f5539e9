"""The norm and the RoPE on the way from a projection to attention's queries or new keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from torch.fx import Node

from fused_norm.ops.shapes import equal, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_op, is_pointwise, is_view, operand, value
from fused_norm.patterns.norm import Norm, norm_ending_at
from fused_norm.patterns.rotation import Rotated, rotation_after

Axes = tuple[int, ...]  # for sequences, heads, tokens and columns: a tensor's own dimension

TOKENS_FIRST = [0, 2, 1, 3]
_LONGEST_ROTATION = 40  # nodes


@dataclass(frozen=True)
class PreparedHeads:
    """What a kernel has to do to `x` to get the heads that attention reads."""

    x: Node
    axes: Axes = (0, 1, 2, 3)
    rotated: Rotated | None = None
    table_axes: Axes = ()  # of the rotated tensor, against which the tables broadcast
    norm: Norm | None = None

    @classmethod
    def ways_to(cls, heads: Node) -> list[Self]:
        """From the one that does nothing to the one that does most."""
        plain = cls(heads)
        rotated = next(filter(None, (each._with_rotation() for each in plain._before_permutations())), None)
        normalised = rotated and next(filter(None, map(cls._with_norm, rotated._before_permutations())), None)
        return [each for each in (plain, rotated, normalised) if each]

    @property
    def tables(self) -> list[tuple[Node, list[int | None]]]:
        """Each with its dimensions of sequences, tokens and entries."""
        sequences, _, tokens, columns = self.table_axes or range(4)
        tables = (self.rotated.cos, self.rotated.sin) if self.rotated else ()
        return [(each, [_own_dim(each, axis) for axis in (sequences, tokens, columns)]) for each in tables]

    @property
    def form(self) -> tuple[Any, ...]:
        """What queries and keys must have in common, besides their tables' values."""
        norm = self.norm
        weight = norm and norm.weight and value(norm.weight).dtype
        statistic = norm and (norm.eps, norm.eps_is_floor, norm.weight_offset, weight)
        return value(self.x).dtype, self.rotated and self.rotated.rotation, self.table_axes, statistic

    def _before_permutations(self) -> Iterator[Self]:
        """Itself, and then the same from before each permutation that leads to it."""
        yield self
        if is_op(self.x, aten.permute.default):
            order = [dim % 4 for dim in operand(self.x, 1)]
            earlier = replace(self, x=operand(self.x), axes=tuple(order[axis] for axis in self.axes))
            yield from earlier._before_permutations() if order[-1] == 3 else ()

    def _with_rotation(self) -> Self | None:
        rotations = ((head, rotation_after(head)) for head in _possible_heads(self.x))
        for head, rotated in ((head, each) for head, each in rotations if each and each.output is self.x):
            tables, heads = (rotated.cos, rotated.sin), self.axes[1]
            if all((dim := _own_dim(each, heads)) is None or equal(value(each).shape[dim], 1) for each in tables):
                return replace(self, x=head, rotated=rotated, table_axes=self.axes)
        return None

    def _with_norm(self) -> Self | None:
        norm = norm_ending_at(self.x)
        if not norm or norm.kind != "rms_norm" or norm.bias or norm.dims != 1 or len(norm.outputs) != 1:
            return None
        if norm.weight and not same_shape(value(norm.weight).shape, value(self.x).shape[-1:]):
            return None
        return (
            replace(self, x=norm.input, norm=norm) if same_shape(value(norm.input).shape, value(self.x).shape) else None
        )


def _own_dim(table: Node, axis: int) -> int | None:
    dim = axis - 4 + value(table).ndim
    return dim if dim >= 0 else None


def _possible_heads(rotated: Node) -> list[Node]:
    """The tensors of its shape from which a rotation's kind of steps lead to it, the earliest first."""
    shape, found, pending = value(rotated).shape, dict[Node, None](), [rotated]
    while pending and len(found) < _LONGEST_ROTATION:
        node = pending.pop(0)
        is_step = is_pointwise(node) or is_view(node) or is_op(node, aten.cat.default, aten.slice_scatter.default)
        for source in node.all_input_nodes if is_step and not is_op(node, aten.permute.default) else ():
            tensors = value(source) if isinstance(value(source), list | tuple) else [value(source)]
            if source not in found and same_shape(getattr(tensors[0], "shape", ())[:3], shape[:3]):
                found[source] = None
                pending.append(source)
    return sorted(node for node in found if nodes.is_tensor(node) and same_shape(value(node).shape, shape))
