"""A row launcher in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.rows.config import RowSpec, Spacing
from fused_norm.ops import quant_reference
from fused_norm.ops.direct import stored_rows
from fused_norm.program.ir import Operand
from fused_norm.program.reference import evaluate


def run(
    spec: RowSpec,
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    rows: int,
    period: int,
    scalars: Sequence[float],
    *spacings: int,
    maxima: int = 0,
) -> None:
    program, width = spec.program, spec.width
    if rows == 0:
        return
    values = evaluate(program, width, matrices(spec, inputs, rows, period), scalars)
    results = [values[step].expand(rows, 1 if program.is_statistic(step) else width) for step, _ in program.stores]
    if program.quantize:
        step, recipe = program.quantize
        recipe_inputs = [tensor for (tensor,) in inputs[len(program.operands) :]]
        measured = recipe_inputs.pop().as_strided((rows * maxima,), (1,)) if maxima else None
        codes, scales = quant_reference.quantize(recipe, values[step].expand(rows, width), recipe_inputs, measured)
        results += codes, *scales
    spaced = dict(zip(spec.spaced, Spacing.each_of(spacings, len(spec.spaced)), strict=True))
    for number, (output, result) in enumerate(zip(outputs, results, strict=False)):
        if number in spaced:
            middle, inner, *strides = spaced[number]
            values = result.unflatten(0, (-1, middle, inner))
            output.as_strided(values.shape, (*strides, 1)).copy_(values)
        else:
            write_densely(output, result)


def write_densely(output: Tensor, result: Tensor) -> None:
    output.as_strided((result.numel(),), (1,)).copy_(result.flatten())


def matrices(spec: RowSpec, inputs: Sequence[Any], rows: int, period: int) -> list[Tensor]:
    pairs = zip(spec.program.operands, inputs, strict=False)
    return [matrix_of(operand, spec.width, rows, period, *each) for operand, each in pairs]


def matrix_of(operand: Operand, width: int, rows: int, period: int, tensor: Tensor, *strides: int) -> Tensor:
    """As `evaluate` takes it."""
    stored = stored_rows(operand, width, rows, period, tensor, *strides)
    if operand.rows in ("grouped", "periodic"):
        numbers = torch.arange(rows, device=tensor.device)
        return stored[numbers // period if operand.rows == "grouped" else numbers % period]
    return stored.reshape(-1, *stored.shape[-1 - bool(operand.terms) :])
