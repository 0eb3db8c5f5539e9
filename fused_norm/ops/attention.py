"""`fused_norm::_attention`: a few tokens' attention over a cache. It exists only between our pass and our lowering."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.attention.config import AttentionSpec
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.heads.config import RopeSpec, Rotation
from fused_norm.ops.attention_launcher import Operands, Scalars, attention_kernel, attention_launcher
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define, times
from fused_norm.ops.shapes import Size, hint
from fused_norm.program.recipe import name_of


class AttentionCall(NamedTuple):
    """Gives the result, and with `new` the updated keys and values. `Operands` has the tensors' shapes."""

    q: Tensor
    keys: Tensor
    values: Tensor
    new: Sequence[Tensor]
    mask: Sequence[Tensor]
    tables: Sequence[Tensor]
    weights: Sequence[Tensor]
    positions: Tensor | None
    scale: float
    position_step: int = 0
    cap: float | None = None
    empty_is_nan: bool = False
    heads_first: bool = False  # the result's layout, which otherwise has the tokens first
    rotated: int = 0
    interleaved: bool = False
    normalises: bool = False
    eps: float = 0.0
    eps_factor: Tensor | None = None
    eps_is_floor: bool = False
    weight_offset: float = 0.0
    mask_is_settled: bool = False  # a launch on which q depends has read it

    @property
    def updatable(self) -> tuple[str, ...]:
        """The inputs over which it can write the outputs of the same names."""
        return () if self.positions is None else ("keys", "values")

    def empty_outputs(self) -> dict[str, Tensor]:
        order = (0, 1, 2, 3) if self.heads_first else (0, 2, 1, 3)
        outputs = {"out": torch.empty_permuted(self.q.shape, order, dtype=self.q.dtype, device=self.q.device)}
        for name, cache, new in zip(("keys", "values"), (self.keys, self.values), self.new, strict=False):
            grown = *cache.shape[:2], cache.shape[2] + new.shape[2], cache.shape[3]
            outputs[name] = cache.new_empty(grown) if self.positions is None else torch.empty_like(cache)
        return outputs

    @property
    def rows(self) -> Size:
        return math.prod(self.keys.shape[:-1])

    def kernels(self, chip: Chip) -> list[Kernel]:
        return [attention_kernel(self.spec(), chip)]

    def spec(self, may_overwrite: bool = True) -> AttentionSpec:
        dtype, (_, heads, tokens, width) = self.q.dtype, map(hint, self.q.shape)
        has_angle_per_pair = bool(self.tables) and hint(self.tables[0].shape[-1]) < self.rotated
        rope = RopeSpec(
            width,
            Rotation(self.rotated, self.interleaved, has_angle_per_pair),
            dtype,
            dtype,
            self.tables[0].dtype if self.tables else dtype,
            self.weights[0].dtype if self.weights else None,
            eps_is_floor=self.eps_is_floor,
            normalises=self.normalises,
        )
        return AttentionSpec(
            rope,
            heads // hint(self.keys.shape[1]),
            tokens,
            writes=bool(self.new),
            positions=None if self.positions is None else name_of(self.positions.dtype),
            copies=bool(self.new) and not (self.updatable and may_overwrite),
            bias=self.mask[0].dtype if self.mask else None,
            caps=self.cap is not None,
        )

    def launch_arguments(self, inputs: "AttentionCall", outputs: list[Any], eps: Any, is_settled: bool) -> list[Any]:
        """With whatever stands for the tensors in `inputs` and `outputs`."""
        reads = inputs.new, inputs.mask, inputs.tables, inputs.weights, inputs.positions
        operands = Operands(inputs.q, [inputs.keys, inputs.values], *reads, outputs[0], outputs[1:])
        scalars = Scalars(
            self.scale, self.cap or 0.0, self.empty_is_nan, eps, self.weight_offset, self.position_step, is_settled
        )
        return [*operands, *scalars]


def _interpret(call: AttentionCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    arguments = call.launch_arguments(call, list(outputs.values()), times(call.eps, call.eps_factor), is_settled=False)
    attention_launcher(call.spec(outputs.get("keys") is call.keys), chip)(*arguments)


attention = define("_attention", AttentionCall, _interpret)
