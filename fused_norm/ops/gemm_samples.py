"""Operands to time or test any GEMM kernel with."""

from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.ops.gemm_launcher import GemmOperands


def sample_operands(spec: GemmSpec, config: GemmConfig, rows: int, device: torch.device | str) -> GemmOperands:
    """Inputs are random, since zeros would run faster. Outputs are full of NaN."""
    generator = torch.Generator(device).manual_seed(rows)

    def random(dtype: torch.dtype | None, *shape: int) -> Any:
        return dtype and torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def unwritten(dtype: torch.dtype, width: int) -> Tensor:
        return torch.full((rows, width), torch.nan, dtype=dtype, device=device)

    def weight(width: int) -> Tensor:
        values = random(spec.dtype, width * spec.k).mul_(spec.k**-0.5)
        return values.view(width, spec.k).T if spec.k_major else values.view(spec.k, width)

    widths, width = [each for each in spec.ns for _ in range(spec.weights_per_output)], spec.ns[0]
    output_widths = spec.ns * (spec.products if spec.gradient_of else 1)
    statistics = None
    if spec.sums_squares:
        statistics = unwritten(torch.float32, *config.column_tiles(spec))
    elif spec.partials or spec.reads_rstd:
        statistics = random(torch.float32, rows, spec.partials or 1).abs() + 0.1
    return GemmOperands(
        random(spec.dtype, rows, spec.k),
        [weight(each) for each in widths],
        [random(spec.dtype, rows, width)] if spec.addend else [random(spec.dtype, n) for n in widths if spec.bias],
        [unwritten(spec.output, each) for each in output_widths if spec.output],
        random(spec.residual, rows, width),
        random(spec.gamma, width),
        unwritten(spec.dtype, width) if spec.stores_scaled else None,
        statistics,
        alpha=1.5 if spec.has_alpha else 1.0,
        beta=0.75,
        branch_scale=0.5,
        gamma_offset=1.0,
        moment_scale=0.3,
        eps=0.2,
        products=[
            random(spec.dtype, rows, width) if spec.gradient_of else unwritten(spec.dtype, width)
            for _ in range(spec.products)
        ],
    )


def written(spec: GemmSpec, operands: GemmOperands) -> list[Tensor]:
    results = [*operands.outputs, operands.scaled, operands.statistics if spec.sums_squares else None]
    return [each for each in (*results, *(operands.products if spec.activation else ())) if each is not None]
