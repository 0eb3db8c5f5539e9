"""Evaluates a program in plain PyTorch, with the kernels' algebra and roundings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_norm.program.ir import PARTIALS, TOTALS, Program, Statistic
from fused_norm.program.pointwise import POINTWISE
from fused_norm.program.recipe import dtype_named

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class _Torch:
    def call(self, function: str, x: Tensor) -> Tensor:
        return (ACTIVATIONS.get(function) or getattr(torch, function))(x)

    def slope(self, activation: str, x: Tensor) -> Tensor:
        if activation == "silu":
            return torch.ops.aten.silu_backward(torch.ones_like(x), x)
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)

    def fma(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a * b + c

    def greater(self, a: Tensor, b: Tensor) -> Tensor:
        return (a > b).to(a.dtype)

    def equal(self, a: Tensor, b: Tensor) -> Tensor:
        return (a == b).to(a.dtype)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition != 0, a, b)

    def maximum(self, a: Tensor, b: Any) -> Tensor:
        return torch.maximum(a, torch.as_tensor(b).to(a))

    def minimum(self, a: Tensor, b: Any) -> Tensor:
        return torch.minimum(a, torch.as_tensor(b).to(a))


def evaluate(
    program: Program, width: int, operands: Sequence[Tensor], scalars: Sequence[float], dtype: Any = torch.float32
) -> list[Tensor]:
    """Each step's value. Values and operands broadcast to rows x width, except that an indexed operand is whole.

    Terms have a dimension between the two.
    """
    values: list[Tensor] = []
    statistics: dict[int, dict[str, Tensor]] = {}
    for number, (op, arguments, parameter) in enumerate(program.steps):
        inputs = [values[each] for each in arguments]
        if op == "load":
            operand, index = operands[parameter], program.operands[parameter].indexed_by
            if index is not None:
                picked = operands[index][..., 0]
                operand = operand[picked] if program.operands[parameter].wraps else F.embedding(picked, operand)
            period = program.operands[parameter].column_period
            value = (operand.tile(width // period) if period else operand).to(dtype)
        elif op == "term":
            value = inputs[0][:, parameter]
        elif op == "scalar":
            value = operands[0].new_full((1, 1), scalars[parameter], dtype=dtype)
        elif op == "round":
            value = inputs[0].to(dtype_named(parameter)).to(dtype)
        elif op == "rotate_half":
            a, b = inputs[0].expand(-1, width).unflatten(1, (-1, 2, parameter)).unbind(2)
            value = torch.stack([-b, a], dim=2).flatten(1)
        elif op == "norm":
            value, statistics[number] = _norm(inputs[0].expand(-1, width), inputs[1], program.statistic(number))
        elif op in ("rstd", "mean"):
            value = statistics[arguments[0]][op]
        elif op == "column":
            value = torch.arange(width, device=operands[0].device).to(dtype)[None]
        elif op == "row_mean":
            value = inputs[0].mean(1, keepdim=True)
        elif op in (*PARTIALS, *TOTALS):
            value = inputs[0]  # only a launcher knows the tiles and the groups
        else:
            value = POINTWISE[op].formula(_Torch(), *inputs)
        values.append(value)
    return values


def reference_rstd(squares: Tensor, scale: float, eps: Any, eps_is_floor: bool) -> Tensor:
    moment = squares.sum(-1, keepdim=True) * scale
    return torch.rsqrt(moment.clamp_min(eps) if eps_is_floor else moment + eps)


def _norm(x: Tensor, eps: Tensor, statistic: Statistic) -> tuple[Tensor, dict[str, Tensor]]:
    mean = x.new_zeros(1, 1)
    for _ in range(statistic.centerings):
        term = x.mean(1, keepdim=True)
        x, mean = x - term, torch.where(mean.isinf(), mean, mean + term)
    rstd = reference_rstd(x.square(), statistic.scale or 1 / x.shape[1], eps, statistic.eps_is_floor)
    return x * rstd, {"rstd": rstd, "mean": mean}
