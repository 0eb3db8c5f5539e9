"""The launchers of the GEMM and the final reduce in plain PyTorch, with the kernels' algebra and roundings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.ops.direct import stored_rows
from fused_norm.ops.row_reference import matrix_of, write_densely
from fused_norm.program.ir import PARTIALS
from fused_norm.program.reference import evaluate, reference_rstd


def gemm(
    spec: GemmSpec,
    config: GemmConfig,
    inputs: Sequence[Any],
    outputs: Sequence[Tensor],
    rows: int,
    period: int,
    scalars: Sequence[float],
) -> None:
    program, (alpha, beta, moment_scale, eps) = spec.epilogue, scalars[-4:]
    triples = zip(spec.inputs, spec.input_sizes(rows), inputs, strict=True)
    views = [stored_rows(operand, width, count, period, *each) for operand, (count, width), each in triples]
    a, weights, biases, _, _ = spec.sorted_inputs(views)
    *_, statistics, loaded = spec.sorted_inputs(inputs)

    sums = [a.float() @ (weight.T if spec.k_major else weight).float() for weight in weights]
    given: Any = statistics and _packed(statistics[0], rows, spec.statistics_per_row)
    if spec.centers:
        (rstd, mean), terms = given.split(1, dim=1), zip(sums, biases, biases[len(sums) :], strict=False)
        sums = [rstd * (each - mean * weight_sums) + bias for each, bias, weight_sums in terms]
    else:
        rstd = reference_rstd(given, moment_scale, eps, spec.eps_is_floor) if spec.partials else given
        sums = [each * (alpha * rstd if statistics else alpha) for each in sums]
        sums = [each + beta * bias.float() for each, bias in zip(sums, biases, strict=True)] if biases else sums

    for number, n in enumerate(spec.ns):
        products = [each.to(spec.dtype) for each in sums[number * spec.products :][: spec.products]]
        others = [matrix_of(operand, n, rows, period, *each) for operand, each in zip(spec.loaded, loaded, strict=True)]
        values = evaluate(program, n, [*products, *others], scalars)
        for (step, _), output in zip(program.stores, outputs[number :: len(spec.ns)], strict=True):
            result = values[step].expand(rows, n)
            if (op := program.steps[step].op) in PARTIALS:
                result = torch.cat([_partials(op, tile) for tile in result.split(config.output_n(spec), dim=1)], dim=1)
            output.as_strided(result.shape, (spec.output_stride or result.shape[1], 1)).copy_(result)


def final_reduce(
    count: int,
    eps_is_floor: bool,
    tile_widths: tuple[int, ...],
    inputs: Any,
    outputs: Sequence[Tensor],
    rows: int,
    period: int,
    scalars: Any,
) -> None:
    (scale, eps), partials = scalars, _packed(inputs[0][0], rows, count)
    if not tile_widths:
        return write_densely(outputs[0], reference_rstd(partials, scale, eps, eps_is_floor))
    means, widths = partials[:, ::2], torch.tensor(tile_widths, device=partials.device)
    mean = means[:, :1] + ((means - means[:, :1]) * (widths / sum(tile_widths))).sum(1, keepdim=True)
    squares = partials[:, 1::2] + (means - mean).square() * widths
    rstd = reference_rstd(squares, scale, eps, eps_is_floor) * (squares.sum(1, keepdim=True) != 0)
    write_densely(outputs[0], torch.cat([rstd, mean], dim=1))


def _partials(op: str, tile: Tensor) -> Tensor:
    if op == "squares":
        return tile.square().sum(1, keepdim=True)
    mean = tile[:, :1] + (tile - tile[:, :1]).mean(1, keepdim=True)
    return torch.cat([mean, _partials("squares", tile - mean)], dim=1)


def _packed(partials: Tensor, rows: int, count: int) -> Tensor:
    """A route with fewer partial sums than the buffer has room for keeps them at its front."""
    return partials.as_strided((rows, count), (count, 1))
