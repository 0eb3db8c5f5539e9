"""The launchers of the GEMM and the final reduce in plain PyTorch, with the kernels' algebra and roundings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import QUANTIZED_TILE_K, GemmSpec, Inputs, packed_sizes
from fused_norm.ops.direct import stored_rows
from fused_norm.ops.quant_reference import quantize
from fused_norm.ops.row_reference import matrix_of, write_densely
from fused_norm.program.ir import PARTIALS, Operand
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
    *_, statistics, loaded = spec.sorted_inputs(inputs)
    triples = list(zip(spec.inputs, spec.input_sizes(rows), inputs, strict=True))[: len(inputs) - len(loaded)]
    views = spec.sorted_inputs([*(_view(operand, sizes, *each) for operand, sizes, each in triples), *loaded])
    given: Any = statistics and _packed(statistics[0], rows, spec.statistics_per_row)
    rstd = reference_rstd(given, moment_scale, eps, spec.eps_is_floor) if spec.partials else given
    biases = views.biases

    if spec.quantization:
        sums = _quantized_products(spec, spec.quantization, views, rstd)
    else:
        sums = [views.a.float() @ (weight.T if spec.k_major else weight).float() for weight in views.weights]
    for number, (a, weight) in enumerate(views.adapters):
        sums[number] += a.float() @ (weight.T if spec.k_major else weight).float()
    if spec.centers:
        (rstd, mean), terms = given.split(1, dim=1), zip(sums, biases, biases[len(sums) :], strict=False)
        sums = [rstd * (each - mean * weight_sums) + bias for each, bias, weight_sums in terms]
    else:
        sums = [each * (alpha * rstd if statistics and not spec.quantizes_rows else alpha) for each in sums]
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


def dequantize(quantization: Quantization, k: int, inputs: Any, outputs: Sequence[Tensor], n: int, *_: Any) -> None:
    triples = zip(quantization.weight_operands(), packed_sizes(quantization, k, n), inputs, strict=True)
    weight, scales = (_view(operand, sizes, *each) for operand, sizes, each in triples)
    write_densely(outputs[0], weight_values(quantization, weight, scales)[:, :k].to(outputs[0].dtype))


def weight_values(quantization: Quantization, weight: Tensor, scales: Tensor) -> Tensor:
    """As [N, K] in fp32."""
    if not quantization.is_int4:
        return weight.float() * _spread(scales.T, weight.shape, quantization.span, quantization.group)
    nibbles = torch.stack([weight >> shift & 15 for shift in range(0, 32, 4)], dim=-1)
    # A word's nibbles go by the last bit of k, then by its two bits that are worth 16 and 8.
    places = nibbles.view(len(weight), -1, 8, 4, QUANTIZED_TILE_K // 32, 2, 4).permute(0, 2, 1, 4, 6, 3, 5)
    codes = places.reshape(8 * len(weight), -1)
    scale, zero = (_spread(scales[:, each::2].T, codes.shape, 1, quantization.group) for each in range(2))
    return ((codes - 8) * scale + zero).bfloat16().float()


def _quantized_products(spec: GemmSpec, quantization: Quantization, views: Inputs, rstd: Tensor | None) -> list[Tensor]:
    a, a_scales = views.a, views.a_scales
    if recipe := quantization.recipe:
        codes, (flat,) = quantize(recipe, a if rstd is None else (a * rstd).to(spec.dtype), ())
        a, a_scales = codes.view(a.shape), flat.view(len(a) if len(flat) > 1 else 1, -1)
    a = a.float() * (_spread(a_scales, a.shape, 1, quantization.group) if quantization.a else 1)
    pairs = zip(views.weights, views.scales, strict=True)
    return [a @ weight_values(quantization, *pair)[:, : spec.k].T for pair in pairs]


def _spread(scales: Tensor, shape: Sequence[int], *sharing: int) -> Tensor:
    """To broadcast against a matrix of that shape, where so many elements along each dimension share a scale."""
    for dim, (size, count) in enumerate(zip(shape, sharing, strict=True)):
        scales = scales.repeat_interleave(count, dim).narrow(dim, 0, size) if count > 1 else scales
    return scales.float()


def _view(operand: Operand, sizes: tuple[int, int], tensor: Tensor, *strides: int) -> Tensor:
    """Of an input that the epilogue does not load. Only scales have two strides."""
    if len(strides) == 2:
        return tensor.as_strided(sizes, strides)
    return stored_rows(operand, sizes[1], sizes[0], 1, tensor, *strides)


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


def merge_powers(tiles: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], rows: int) -> None:
    maxima, totals = _packed(inputs[0], rows, 2 * tiles).view(rows, tiles, 2).unbind(2)
    maximum = maxima.amax(1, keepdim=True)
    sums = (_packed(each, rows, tiles).sum(1) for each in inputs[1:])
    for output, result in zip(outputs, (maximum, (totals * (maxima - maximum).exp()).sum(1).log(), *sums), strict=True):
        write_densely(output, result)


def _partials(op: str, tile: Tensor) -> Tensor:
    if op in ("sum", "squares"):
        return (tile if op == "sum" else tile.square()).sum(1, keepdim=True)
    if op == "amax":
        return tile.abs().amax(1, keepdim=True)
    if op == "powers":
        maximum = tile.amax(1, keepdim=True).clamp_min(torch.finfo(tile.dtype).min)
        return torch.cat([maximum, _partials("sum", (tile - maximum).exp())], dim=1)
    mean = tile[:, :1] + (tile - tile[:, :1]).mean(1, keepdim=True)
    return torch.cat([mean, _partials("squares", tile - mean)], dim=1)


def _packed(partials: Tensor, rows: int, count: int) -> Tensor:
    """A route with fewer partial sums than the buffer has room for keeps them at its front."""
    return partials.as_strided((rows, count), (count, 1))
