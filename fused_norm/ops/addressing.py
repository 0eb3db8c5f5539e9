"""How a kernel finds the rows of a tensor that is broadcast against a shape. Sizes and strides may be symbolic."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fused_norm.ops.shapes import Size, equal
from fused_norm.program.ir import Rows


class Address(NamedTuple):
    rows: Rows
    has_columns: bool
    strides: tuple[Size, ...] = ()
    period: Size | None = None


class Level(NamedTuple):
    size: Size
    stride: Size


def levels_of(tensor: Tensor, shape: Sequence[Size], dims: Sequence[int], missing: int = 0) -> list[Level]:
    """Those of the shape's dimensions, with neighbours merged where one stride serves both."""
    own = [*zip(tensor.shape, tensor.stride(), strict=True), *[(1, 0)] * missing]
    own = [(1, 0)] * (len(shape) - len(own)) + own
    found: list[Level] = []
    for dim in (each for each in dims if not equal(shape[each], 1)):
        level = Level(shape[dim], 0 if equal(own[dim][0], 1) else own[dim][1])
        is_even = found and equal(found[-1].stride, level.stride * level.size)
        found.append(Level(found.pop().size * level.size, level.stride) if is_even else level)
    return found


def address_of(tensor: Tensor, shape: Sequence[Size], order: Sequence[int], missing: int = 0) -> Address | None:
    """Rows run over the dimensions in `order`, outermost first, and columns over the rest. `None` if no kind fits.

    The tensor lacks the shape's `missing` last dimensions, as an index does.
    """
    columns = levels_of(tensor, shape, range(len(order), len(shape)), missing)
    if len(columns) > 1 or (columns and not (equal(columns[0].stride, 0) or equal(columns[0].stride, 1))):
        return None
    has_columns = not missing and (not columns or equal(columns[0].stride, 1))
    match levels_of(tensor, shape, order, missing):
        case []:
            return Address("each", has_columns, (columns[0].size if columns else 1,))
        case [only]:
            return (
                Address("none", has_columns) if equal(only.stride, 0) else Address("each", has_columns, (only.stride,))
            )
        case [outer, inner] if equal(outer.stride, 0):
            return Address("periodic", has_columns, (inner.stride,), inner.size)
        case [outer, inner] if equal(inner.stride, 0):
            return Address("grouped", has_columns, (outer.stride,), inner.size)
        case [outer, inner]:
            return Address("split", has_columns, (outer.stride, inner.stride), inner.size)
    return None
