"""RoPE in its usual form: a mix of pairs with one table of cosines and one of sines."""

from dataclasses import dataclass

from torch.fx import Node

from fused_norm.kernels.heads.config import Rotation
from fused_norm.ops.shapes import Size, hint
from fused_norm.patterns.nodes import value
from fused_norm.patterns.pair_mix import Factors, PairMix, pair_mix_after


@dataclass(frozen=True)
class Rotated:
    """`output` is RoPE of a head. Nothing else reads the head, or any step on the way to `output`."""

    rotation: Rotation
    cos: Node
    sin: Node
    output: Node
    sizes: tuple[Size, ...]  # that were taken at their values in this call


def rotation_after(head: Node) -> Rotated | None:
    return as_rotation(mix) if (mix := pair_mix_after(head)) else None


def as_rotation(mix: PairMix) -> Rotated | None:
    cos, sin, half = mix.own[0].table, mix.partner[0].table, mix.columns // 2
    entries = {hint(value(table).shape[-1]) for table in (cos, sin)}
    if cos is sin or entries not in ({mix.columns}, {half}):
        return None
    second, step = (0, 1) if entries == {half} else (1, 2) if mix.interleaved else (half, 1)
    own = Factors(1, cos, 1, 0, step), Factors(1, cos, 1, second, step)
    partner = Factors(-1, sin, 1, 0, step), Factors(1, sin, 1, second, step)
    rotation = Rotation(mix.columns, mix.interleaved, entries == {half})
    return Rotated(rotation, cos, sin, mix.output, mix.sizes) if (mix.own, mix.partner) == (own, partner) else None
