"""A row launcher in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops import quant_reference
from fused_norm.program.ir import Operand
from fused_norm.program.reference import evaluate


def run(
    spec: RowSpec, inputs: Sequence[Any], outputs: Sequence[Tensor], rows: int, period: int, scalars: Sequence[float]
) -> None:
    program, width = spec.program, spec.width
    if rows == 0:
        return
    values = evaluate(program, width, matrices(spec, inputs, rows, period), scalars)
    results = [values[step].expand(rows, 1 if program.is_statistic(step) else width) for step, _ in program.stores]
    if program.quantize:
        step, recipe = program.quantize
        recipe_inputs = [tensor for (tensor,) in inputs[len(program.operands) :]]
        codes, scales = quant_reference.quantize(recipe, values[step].expand(rows, width), recipe_inputs)
        results += codes, *scales
    for output, result in zip(outputs, results, strict=False):
        output.as_strided((result.numel(),), (1,)).copy_(result.flatten())


def matrices(spec: RowSpec, inputs: Sequence[Any], rows: int, period: int) -> list[Tensor]:
    """The program's operands as `evaluate` takes them."""

    def matrix(operand: Operand, tensor: Tensor, *strides: int) -> Tensor:
        stored = stored_rows(operand, spec.width, rows, period, tensor, strides)
        if operand.rows in ("grouped", "periodic"):
            numbers = torch.arange(rows, device=tensor.device)
            return stored[numbers // period if operand.rows == "grouped" else numbers % period]
        return stored.reshape(-1, stored.shape[-1])

    return [matrix(operand, *each) for operand, each in zip(spec.program.operands, inputs, strict=False)]


def stored_rows(operand: Operand, width: int, rows: int, period: int, tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A view of what the kernel may read, with a dimension for each stride."""
    counts = {
        "none": (),
        "each": (rows,),
        "grouped": (rows // period,),
        "periodic": (period,),
        "split": (rows // period, period),
    }
    sizes = strides[1:] if operand.rows == "indexed" else counts[operand.rows]
    return tensor.as_strided((*sizes, width if operand.has_columns else 1), (*strides[: len(sizes)], 1))
