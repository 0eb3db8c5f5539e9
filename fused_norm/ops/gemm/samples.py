"""Arguments to time or test any GEMM kernel with."""

from typing import Any

import torch

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.ops.direct import Arguments
from fused_norm.program.ir import PARTIALS, Operand
from fused_norm.program.recipe import dtype_named

_LONGEST_PERIOD = 300
_TYPICAL_CODES = {"int8": 128, "int4": 5}


def sample_arguments(spec: GemmSpec, config: GemmConfig, rows: int, device: torch.device | str) -> Arguments:
    """Inputs are random, since zeros would run faster. Outputs are full of NaN."""
    generator = torch.Generator(device).manual_seed(rows)
    period = max(each for each in range(1, _LONGEST_PERIOD) if rows % each == 0)

    def random(operand: Operand, count: int, width: int) -> list[Any]:
        groups = count // period
        leading = {"none": (), "each": (count,), "grouped": (groups,), "periodic": (period,), "split": (groups, period)}
        shape = *leading[operand.rows], width if operand.has_columns else 1
        dtype = dtype_named(operand.dtype)
        options: dict[str, Any] = {"device": device, "generator": generator}
        if dtype.is_floating_point:
            tensor = torch.randn(shape, dtype=spec.dtype if dtype.itemsize == 1 else dtype, **options).to(dtype)
        elif dtype == torch.bool:
            tensor = torch.randn(shape, **options) > 0
        else:
            tensor = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype, **options)
        return [tensor, *tensor.stride()[:-1]]

    def random_scales(operand: Operand, count: int, width: int) -> list[Any]:
        tensor = random(Operand(operand.dtype), count, width)[0].abs() + 0.5
        return [tensor, width * (count > 1), int(width > 1)]

    kinds = list(zip(spec.inputs, spec.input_sizes(rows), strict=True))
    first_loaded = len(kinds) - len(spec.loaded)
    inputs = [
        (random_scales if operand.stride_count == 2 and number < first_loaded else random)(operand, *sizes)
        for number, (operand, sizes) in enumerate(kinds)
    ]
    given = spec.sorted_inputs(inputs)
    typical = _TYPICAL_CODES.get(spec.quantization.weights, 1) if spec.quantization else 1
    for factor, *_ in given.scales or given.weights:
        factor.mul_(spec.k**-0.5 / typical)
    for _, (factor, _) in given.adapters:
        factor.mul_(spec.rank**-0.5)
    if given.a_scales:
        given.a_scales[0].div_(typical)
    if given.statistics:
        given.statistics[0] = random(Operand("float32"), rows, spec.statistics_per_row)[0].abs() + 0.1

    program = spec.epilogue
    outputs = [
        torch.full((rows, spec.output_stride or width), torch.nan, dtype=dtype_named(store.dtype), device=device)
        for store in program.stores
        for width in (
            spec.ns
            if store in program.whole_stores
            else [config.column_tiles(spec)[0] * PARTIALS[program.steps[store.step].op]]
        )
    ]
    scalars = [0.5 + 0.25 * number for number in range(program.scalar_count)]
    return Arguments(inputs, outputs, rows, period, [*scalars, 1.5 if spec.has_alpha else 1.0, 0.75, 0.3, 0.2])
