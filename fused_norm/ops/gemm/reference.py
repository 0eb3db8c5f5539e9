"""The launchers of the GEMM and the final reduce in plain PyTorch, with the kernels' algebra and roundings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.ops.direct import stored_rows
from fused_norm.ops.row_reference import matrix_of, write_densely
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

    scale: Any = alpha
    if statistics:
        given = _packed(statistics[0], rows, spec.partials or 1)
        scale = alpha * (given if spec.reads_rstd else reference_rstd(given, moment_scale, eps, spec.eps_is_floor))
    sums = [a.float() @ (weight.T if spec.k_major else weight).float() * scale for weight in weights]
    if biases:
        sums = [each + beta * bias.float() for each, bias in zip(sums, biases, strict=True)]

    for number, n in enumerate(spec.ns):
        products = [each.to(spec.dtype) for each in sums[number * spec.products :][: spec.products]]
        others = [matrix_of(operand, n, rows, period, *each) for operand, each in zip(spec.loaded, loaded, strict=True)]
        values = evaluate(program, n, [*products, *others], scalars)
        for (step, _), output in zip(program.stores, outputs[number :: len(spec.ns)], strict=True):
            result = values[step].expand(rows, n)
            if program.steps[step].op == "squares":
                result = torch.stack([tile.sum(1) for tile in result.split(config.output_n(spec), dim=1)], dim=1)
            write_densely(output, result)


def final_reduce(
    count: int, eps_is_floor: bool, inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any
) -> None:
    scale, eps = scalars
    write_densely(outputs[0], reference_rstd(_packed(inputs[0][0], rows, count), scale, eps, eps_is_floor))


def _packed(partials: Tensor, rows: int, count: int) -> Tensor:
    """A route with fewer partial sums than the buffer has room for keeps them at its front."""
    return partials.as_strided((rows, count), (count, 1))
