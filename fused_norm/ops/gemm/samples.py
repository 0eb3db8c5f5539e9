"""Arguments to time or test any GEMM kernel with."""

from typing import Any

import torch

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.ops.direct import Arguments
from fused_norm.program.ir import Operand
from fused_norm.program.recipe import dtype_named

_LONGEST_PERIOD = 300


def sample_arguments(spec: GemmSpec, config: GemmConfig, rows: int, device: torch.device | str) -> Arguments:
    """Inputs are random, since zeros would run faster. Outputs are full of NaN."""
    generator = torch.Generator(device).manual_seed(rows)
    period = max(each for each in range(1, _LONGEST_PERIOD) if rows % each == 0)

    def random(operand: Operand, count: int, width: int) -> list[Any]:
        groups = count // period
        leading = {"none": (), "each": (count,), "grouped": (groups,), "periodic": (period,), "split": (groups, period)}
        shape = *leading[operand.rows], width if operand.has_columns else 1
        is_mask = operand.dtype == "bool"
        dtype = spec.dtype if is_mask else dtype_named(operand.dtype)
        tensor = torch.randn(shape, dtype=dtype, device=device, generator=generator)
        tensor = tensor > 0 if is_mask else tensor
        return [tensor, *tensor.stride()[:-1]]

    inputs = [random(operand, *sizes) for operand, sizes in zip(spec.inputs, spec.input_sizes(rows), strict=True)]
    _, weights, _, statistics, _ = spec.sorted_inputs(inputs)
    for weight, _ in weights:
        weight.mul_(spec.k**-0.5)
    if statistics:
        statistics[0] = random(Operand("float32"), rows, spec.statistics_per_row)[0].abs() + 0.1

    program = spec.epilogue
    outputs = [
        torch.full((rows, spec.output_stride or width), torch.nan, dtype=dtype_named(store.dtype), device=device)
        for store in program.stores
        for width in (
            spec.ns if store in program.whole_stores else [config.column_tiles(spec)[0] * spec.partials_per_tile]
        )
    ]
    scalars = [0.5 + 0.25 * number for number in range(program.scalar_count)]
    return Arguments(inputs, outputs, rows, period, [*scalars, 1.5 if spec.has_alpha else 1.0, 0.75, 0.3, 0.2])
