"""A result that only a `cat` reads, and that a kernel can therefore write straight into its place there.

A contiguous copy counts as a `cat` of one part.
"""

from collections.abc import Collection
from typing import NamedTuple, Self, TypeGuard

import torch
from torch.fx import Graph, Node

from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.placing import cat_in_place
from fused_norm.ops.shapes import Size, equal, hint, is_row_major, row_stride
from fused_norm.patterns.nodes import (
    argument,
    aten,
    is_cast,
    is_contiguous_copy,
    is_op,
    is_tensor,
    is_view,
    operand,
    readers,
    sole_reader,
    value,
)
from fused_norm.planning import editing
from fused_norm.planning.traffic import is_read_from_memory

_IN_PLACE = "fused_norm_in_place"


class Join(NamedTuple):
    cat: Node
    place: torch.Tensor  # a fake view of the cat, with the result's shape

    @classmethod
    def after(cls, result: Node, site: Collection[Node] = ()) -> Self | None:
        """The cat has to be stored anyway, and the result's rows stay whole and aligned in it.

        Its readers in `site` will be gone, unless they hand it on.
        """
        part, outside = result, [each for each in readers(result) if each not in site or _hands_on(each, site)]
        cat = outside[0] if len(outside) == 1 else None
        while is_tensor(cat) and is_view(cat):
            part, cat = cat, sole_reader(cat)
        if not _is_cat(cat) or _parts(cat).count(part) != 1 or not _is_plain(cat):
            return None
        if not is_read_from_memory(cat) or editing.crossed_boundary([result, cat]):
            return None
        place = _rearranged(places_in(cat)[_parts(cat).index(part)], value(part), value(result))
        return cls(cat, place) if place is not None and equal(place.stride(-1), 1) else None

    @property
    def row_stride(self) -> Size | None:
        return row_stride(self.place, range(self.place.ndim - 1))

    def take(self) -> None:
        self.cat.meta[_IN_PLACE] = True


def join_in_place(graph: Graph) -> None:
    """Last of all, since every plan has to see a `cat` that it would leave to Inductor as what it is."""
    for cat in [node for node in graph.nodes if _IN_PLACE in node.meta and node.target is not cat_in_place]:
        with graph.inserting_before(cat):
            ours = graph.call_function(cat_in_place, (_parts(cat), dim_of(cat)))
        cat.replace_all_uses_with(ours, propagate_meta=True)
        graph.erase_node(cat)


def _is_cat(node: object) -> TypeGuard[Node]:
    return is_op(node, aten.cat.default, cat_in_place) or is_contiguous_copy(node)


def places_in(cat: Node) -> list[torch.Tensor]:
    whole, dim, places = value(cat), dim_of(cat), []
    start: Size = 0
    for part in map(value, _parts(cat)):
        places.append(_view(whole, part.shape, whole.stride(), start * whole.stride(dim)))
        start = start + part.shape[dim]
    return places


def _hands_on(reader: Node, site: Collection[Node]) -> bool:
    is_form = is_view(reader) or is_cast(reader)
    return is_form and any(each not in site or _hands_on(each, site) for each in readers(reader))


def _parts(cat: Node) -> list[Node]:
    return [operand(cat)] if is_contiguous_copy(cat) else list(operand(cat))


def dim_of(cat: Node) -> int:
    return argument(cat, 1, "dim", 0) % value(cat).ndim


def _is_plain(cat: Node) -> bool:
    """It converts nothing, skips nothing, and starts each part at a whole vector."""
    whole, dim, parts = value(cat), dim_of(cat), list(map(value, _parts(cat)))
    if not all((part.dtype, part.ndim) == (whole.dtype, whole.ndim) and all(map(hint, part.shape)) for part in parts):
        return False
    widths = [part.shape[dim] for part in parts] if equal(whole.stride(dim), 1) else []
    return is_row_major(whole) and all(type(width) is int and not width % FULL_ALIGNMENT for width in widths)


def _rearranged(place: torch.Tensor, part: torch.Tensor, result: torch.Tensor) -> torch.Tensor | None:
    """The view of `place` that `result` is of `part`, if that only moves dimensions, and keeps the last."""
    strides: list[Size] = []
    for size, stride in zip(result.shape, result.stride(), strict=True):
        alike = (dim for dim in range(part.ndim) if equal(part.shape[dim], size) and equal(part.stride(dim), stride))
        if (dim := next(alike, None)) is None and not equal(size, 1):
            return None
        strides.append(0 if dim is None else place.stride(dim))
    has_same_elements = part.dtype == result.dtype and equal(part.numel(), result.numel())
    return _view(place, result.shape, strides, place.storage_offset()) if has_same_elements else None


def _view(whole: torch.Tensor, *layout: object) -> torch.Tensor:
    with whole.fake_mode:  # type: ignore[attr-defined]
        return whole.as_strided(*layout)  # type: ignore[arg-type]
