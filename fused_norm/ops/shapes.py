"""Questions about sizes and strides that may be symbolic. None of them adds a guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_norm.kernels.units import FULL_ALIGNMENT

Size = int | torch.SymInt


def hint(size: Size) -> Any:
    """The value in the call being compiled; `None` where it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def example_count(tensor: torch.Tensor) -> int:
    return _example(tensor.numel())


def _example(size: Any) -> int:
    """The hint, or the value with a stand-in for each size that depends on data."""
    if (known := hint(size)) is not None:
        return known
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, 256)))


def symbols(size: Size) -> set[str]:
    return {str(symbol) for symbol in size.node.expr.free_symbols} if isinstance(size, torch.SymInt) else set()


def equal(a: Size, b: Size) -> bool:
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt) and a.node.expr == b.node.expr:
        return True
    if hint(a) is not None and hint(b) is not None and hint(a) != hint(b):
        return False
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def alignment(steps: Iterable[Size]) -> int:
    """What offsets and strides share in the call being compiled, in elements. Launchers check later calls."""
    return math.gcd(FULL_ALIGNMENT, *(hint(step) or 0 for step in steps))


def row_order(x: torch.Tensor, dims: int) -> list[int]:
    """The dimensions before the last `dims`, outermost in memory first. Those of size one keep their places."""
    leading = range(x.ndim - dims)
    strides = {dim: hint(x.stride(dim)) for dim in leading if not equal(x.shape[dim], 1)}
    if None in strides.values():
        return list(leading)
    by_stride = iter(sorted(strides, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in strides else dim for dim in leading]


def is_dense(x: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether its dimensions lie in memory in `order`, outermost first, with no gaps."""
    step = 1
    for dim in reversed(order):
        if hint(x.shape[dim]) != 1 and _example(x.stride(dim)) != _example(step):
            return False
        step = step * x.shape[dim]
    return True


def is_row_major(x: torch.Tensor) -> bool:
    return is_dense(x, range(x.ndim))


def row_stride(x: torch.Tensor, order: Sequence[int]) -> Size | None:
    """The distance between rows taken in `order`; `None` unless they are contiguous and evenly spaced."""
    width = _extent(x, range(len(order), x.ndim), 1)
    spread = [dim for dim in order if not equal(x.shape[dim], 1)]
    if width is None or not spread:
        return width
    stride = x.stride(spread[-1])
    return None if _extent(x, spread, stride) is None else stride


def _extent(x: torch.Tensor, dims: Sequence[int], step: Size) -> Size | None:
    for dim in reversed(dims):
        if not equal(x.shape[dim], 1) and not equal(x.stride(dim), step):
            return None
        step = step * x.shape[dim]
    return step


def k_major(weight: torch.Tensor) -> bool:
    """Of `mm`'s second operand."""
    return equal(weight.stride(0), 1)
