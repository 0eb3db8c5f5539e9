"""The write of new tokens' keys and values to a cache of (sequences, heads, positions, width)."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.fx import Node

from fused_norm.ops.shapes import equal, is_row_major, same_shape
from fused_norm.patterns.nodes import argument, aten, is_op, is_state, is_tensor, operand, readers, value


@dataclass(frozen=True)
class CacheWrite:
    updated: Node
    cache: Node
    new: Node
    positions: Node | None  # `None` where they are appended
    position_step: int = 0  # token t goes to positions[t] + t * position_step, and one position serves all

    @classmethod
    def ending_at(cls, node: Node) -> Self | None:
        """Only one that the kernel does as cheaply as Inductor: a `cat`, or a write to an input in place."""
        if is_op(node, aten.cat.default) and len(operand(node)) == 2 and argument(node, 1, "dim", 0) % 4 == 2:
            write = cls(node, *operand(node), None) if is_row_major(value(node)) else None  # type: ignore[call-arg]
        elif is_op(node, aten.index_put.default) and not argument(node, 3, "accumulate"):
            *skipped, positions = operand(node, 1)
            is_plain = skipped == [None, None] and _is_index(positions, node) and is_written_back(node, operand(node))
            write = cls(node, operand(node), operand(node, 2), *_as_a_run(positions)) if is_plain else None
        else:
            return None
        return write if write and write._has_whole_heads() else None

    def _has_whole_heads(self) -> bool:
        cache, new = value(self.cache), value(self.new)
        if (cache.ndim, new.ndim, cache.dtype) != (4, 4, new.dtype):
            return False
        tokens = value(operand(self.updated, 1)[-1]).shape[0] if self.positions else new.shape[2]
        return same_shape(new.shape, (*cache.shape[:2], tokens, cache.shape[3]))


def is_written_back(updated: Node, cache: Node) -> bool:
    """Whether `updated` is copied into the input `cache`, which nothing but that copy and its producer reads."""
    copies = [each for each in readers(updated) if is_op(each, aten.copy_.default) and each.args == (cache, updated)]
    return len(copies) == 1 and len(readers(cache)) == 2 and is_state(cache)


def _is_index(node: Any, write: Node) -> bool:
    is_beside_it = is_tensor(node) and value(node).device == value(write).device
    return is_beside_it and value(node).ndim == 1 and value(node).dtype in (torch.int32, torch.int64)


def _as_a_run(positions: Node) -> tuple[Node, int]:
    """Where they count on from a counter, the kernel does that itself, and saves each layer a launch."""
    terms: Any = positions.args
    for offsets, counter in (terms, terms[::-1]) if _is_plain_sum(positions) else ():
        is_range = is_op(offsets, torch.ops.prims.iota.default) and offsets.kwargs["start"] == 0
        is_whole = is_range and offsets.kwargs["step"] == 1 and same_shape(value(offsets).shape, value(positions).shape)
        if is_whole and is_tensor(counter) and _is_one_index(value(counter), value(positions)):
            return counter, 1
    return positions, 0


def _is_plain_sum(node: Node) -> bool:
    return is_op(node, aten.add.Tensor) and not node.kwargs


def _is_one_index(counter: torch.Tensor, like: torch.Tensor) -> bool:
    return equal(counter.numel(), 1) and (counter.dtype, counter.device) == (like.dtype, like.device)
