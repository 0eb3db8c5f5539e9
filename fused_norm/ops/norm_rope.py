"""`fused_norm::_norm_rope`: RMSNorm of each head, then RoPE. It exists only between our pass and our lowering."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.heads.config import RopeSpec, Rotation
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define, times
from fused_norm.ops.rope_launcher import rope_kernel, rope_launcher
from fused_norm.ops.shapes import Size, hint, row_order
from fused_norm.program.recipe import name_of

LEADING = 4  # dimensions of a y


class NormRopeCall(NamedTuple):
    """Gives a y of (outer, inner, heads, copies, width) for each x, then each rstd. See `kernels/heads/rope.py`.

    With a cache, the xs are queries, keys and values, and the updated cache takes the place of the last two ys.
    """

    xs: Sequence[Tensor]  # (outer, inner, heads, width), where the first two count tokens
    weights: Sequence[Tensor]
    cos: Tensor  # (outer or 1, inner or 1, entries)
    sin: Tensor
    y_dtype: torch.dtype | None
    eps: float
    orders: Sequence[int]  # for each y in turn, its leading dimensions as they lie in memory
    copies: Sequence[int]
    rotated: int
    interleaved: bool = False
    weight_offset: float = 0.0
    eps_is_floor: bool = False
    save_rstd: bool = False
    eps_factor: Tensor | None = None
    normalises: bool = True
    keys: Tensor | None = None  # (outer, heads, positions, width)
    values: Tensor | None = None
    positions: Tensor | None = None  # inner token t goes to positions[t] + t * position_step
    position_step: int = 0

    @property
    def updatable(self) -> tuple[str, ...]:
        """The inputs over which it can write the outputs of the same names."""
        return () if self.keys is None else ("keys", "values")

    @property
    def rows(self) -> Size:
        return sum(math.prod(x.shape[:-1]) for x in self.xs)

    def kernels(self, chip: Chip) -> list[Kernel]:
        return [rope_kernel(self.spec(), chip)]

    def output_dtypes(self) -> dict[str, Any]:
        dtypes = {"y": self.y_dtype} | ({"rstd": torch.float32} if self.save_rstd else {})
        return {f"{name}{index}": dtype for name, dtype in dtypes.items() for index in range(len(self.copies))}

    def empty_outputs(self) -> dict[str, Tensor]:
        layouts = [
            ((*x.shape[:-1], copies, x.shape[-1]), (*self.orders[LEADING * index :][:LEADING], LEADING))
            for index, (x, copies) in enumerate(zip(self.xs, self.copies, strict=False))
        ]
        layouts += [((*x.shape[:-1], 1), (*row_order(x, 1), x.ndim - 1)) for x in self.xs]
        return {
            name: torch.empty_permuted(*layout, dtype=dtype, device=self.cos.device)
            for (name, dtype), layout in zip(self.output_dtypes().items(), layouts, strict=False)
        } | {name: torch.empty_like(getattr(self, name)) for name in self.updatable}

    def can_write(self, name: str, place: Tensor) -> bool:
        """Whether that output may have the layout of `place`."""
        return name.startswith("y")

    def spec(self) -> RopeSpec:
        assert self.y_dtype is not None
        x, weight = self.xs[0], self.weights[0].dtype if self.weights else None
        rotation = Rotation(self.rotated, self.interleaved, hint(self.cos.shape[-1]) < self.rotated)
        options = len(self.xs), self.eps_is_floor, self.save_rstd, self.normalises
        positions = None if self.positions is None else name_of(self.positions.dtype)
        return RopeSpec(hint(x.shape[-1]), rotation, x.dtype, self.y_dtype, self.cos.dtype, weight, *options, positions)

    def launch_arguments(self, inputs: "NormRopeCall", outputs: list[Any], eps: Any) -> list[Any]:
        """With whatever stands for the tensors in `inputs` and `outputs`."""
        ys, rest = outputs[: len(self.copies)], outputs[len(self.copies) :]
        if not self.updatable:
            return [*inputs[:4], ys, rest, eps, self.weight_offset]
        cache = [inputs.keys, inputs.values]
        return [
            *inputs[:4],
            ys,
            [],
            eps,
            self.weight_offset,
            cache,
            rest or cache,
            inputs.positions,
            self.position_step,
        ]


def _interpret(call: NormRopeCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    arguments = call.launch_arguments(call, list(outputs.values()), times(call.eps, call.eps_factor))
    rope_launcher(call.spec(), chip)(*arguments)


norm_rope = define("_norm_rope", NormRopeCall, _interpret)
