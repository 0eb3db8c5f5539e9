"""A mask as the attention kernel reads it. It is computed once, for all the layers that have it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Node

from fused_norm.kernels.attention.config import MOST_POSITIONS
from fused_norm.ops.shapes import equal
from fused_norm.patterns.masks import Mask
from fused_norm.patterns.nodes import CAST, aten, value
from fused_norm.planning import editing

# A position whose bias lies this far below its query's highest is ruled out. For cuDNN, PyTorch spells that as -65504.
_RULED_OUT = 60_000.0


@dataclass
class MaskSpan:
    bias: Node
    first: Node  # for each sequence, of the positions that any of its queries may attend to
    end: Node
    last_reader: Node | None = None

    @staticmethod
    def fakes(mask: Mask) -> list[torch.Tensor]:
        """Of its three tensors."""
        source = value(mask.source)
        bias = source.new_empty((*[1] * (4 - source.ndim), *source.shape), dtype=mask.dtype)
        return [bias, *(bias.new_empty(bias.shape[:1], dtype=torch.int32) for _ in range(2))]

    @classmethod
    def add_nodes(cls, mask: Mask, like: Node) -> Self:
        """At the graph's insertion point."""
        call, bias = editing.call, mask.source
        if mask.fills:
            bias = call(
                aten.where.self, bias, *(editing.filled(each, mask.dtype, like) for each in mask.fills), like=like
            )
        if not equal(value(bias).stride(-1), 1):
            bias = editing.contiguous(bias, like)
        rank = value(bias).ndim
        bias = editing.arranged(bias, [*[None] * (4 - rank), *range(rank)])

        wide = call(CAST, bias, torch.float32, like=like)
        is_out = call(aten.lt.Tensor, wide, call(aten.sub.Tensor, call(aten.amax.default, wide, [3], True), _RULED_OUT))
        places = editing.counted(value(bias).shape[-1], torch.int32, like=wide)

        def bound(reduction: object, candidates: Node, neutral: int) -> Node:
            allowed = call(aten.where.self, is_out, editing.filled(neutral, torch.int32, like), candidates)
            return call(reduction, allowed, [1, 2, 3])

        ends = call(aten.add.Tensor, places, 1)
        return cls(bias, bound(aten.amin.default, places, MOST_POSITIONS), bound(aten.amax.default, ends, 0))


class MaskSpans:
    def __init__(self) -> None:
        self._computed: dict[Mask, MaskSpan] = {}

    def of(self, mask: Mask, like: Node) -> MaskSpan:
        """For an attention at the graph's insertion point."""
        if mask not in self._computed or editing.crossed_boundary([self._computed[mask].first, like]):
            self._computed[mask] = MaskSpan.add_nodes(mask, like)
            editing.count_mutations(like.graph)
        return self._computed[mask]
