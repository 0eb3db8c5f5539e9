"""Runs one GEMM kernel, or its reference, on tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import MOST_WEIGHTS, VECTOR, GemmConfig, GemmSpec
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.ops.building import Kernel
from fused_norm.ops.target import multiprocessors
from fused_norm.program.reference import ACTIVATIONS, reference_rstd


class GemmOperands(NamedTuple):
    """Matrices are as `torch.mm` takes them, and outputs are dense. `kernels/gemm/accumulators.py` has the algebra."""

    a: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    residual: Tensor | None = None
    gamma: Tensor | None = None
    scaled: Tensor | None = None
    statistics: Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    branch_scale: float = 1.0
    gamma_offset: float = 0.0
    moment_scale: float = 1.0
    eps: float = 0.0
    products: Sequence[Tensor] = ()  # dense and aligned
    weights_are_settled: bool = False  # the kernel before this one does not write them, so they may load while it runs


def gemm_kernel(spec: GemmSpec, config: GemmConfig, chip: Chip) -> Kernel:
    return Kernel("gemm.skinny.SkinnyGemm" if config.is_skinny else "gemm.persistent.Gemm", (spec, config, chip), chip)


def gemm_launcher(spec: GemmSpec, config: GemmConfig, chip: Chip | None) -> Callable[[GemmOperands], None]:
    """The kernel for `chip`, or else the reference."""
    if chip is None:
        return functools.partial(run_reference, spec, config)
    kernel = gemm_kernel(spec, config, chip).load()
    current_stream = compat.raw_stream_getter()
    weight_axis = 1 if spec.k_major else 0

    def launch(operands: GemmOperands) -> None:
        a = aligned(operands.a)
        weights = [aligned(weight, weight_axis) for weight in operands.weights]
        biases = [aligned(bias) for bias in operands.biases]
        residual, gamma, device = aligned(operands.residual), aligned(operands.gamma), a.get_device()
        arguments = (
            a.data_ptr(),
            _padded([weight.data_ptr() for weight in weights]),
            _padded([bias.data_ptr() for bias in biases]),
            _padded([output.data_ptr() for output in operands.outputs]),
            _padded([product.data_ptr() for product in operands.products]),
            *map(address, (residual, gamma, operands.scaled, operands.statistics)),
            a.stride(0),
            _padded([weight.stride(weight_axis) for weight in weights]),
            biases[0].stride(0) if spec.addend else 0,
            0 if residual is None else residual.stride(0),
            a.shape[0],
            multiprocessors(device),
            int(operands.weights_are_settled and all(map(operator.is_, weights, operands.weights))),
            operands.alpha,
            operands.beta,
            operands.branch_scale,
            operands.gamma_offset,
            operands.moment_scale,
            operands.eps,
        )
        kernel(arguments, current_stream(device))

    return launch


def library_gemm(
    a: Tensor, weight: Tensor, bias: Tensor | None, alpha: float, beta: float, out: Tensor | None
) -> Tensor:
    if bias is not None:
        return torch.addmm(bias, a, weight, alpha=alpha, beta=beta, out=out)
    if alpha != 1:
        return torch.addmm(weight[0], a, weight, alpha=alpha, beta=0, out=out)  # reads nothing of its first operand
    return torch.mm(a, weight, out=out)


def aligned(tensor: Any, strided_axis: int = 0) -> Any:
    """Guards saw only the first call's offsets and strides. A copy keeps the kernel, and so the bits."""
    if tensor is None:
        return None
    if tensor.data_ptr() % ACCESS_BYTES == 0 and (tensor.ndim == 1 or tensor.stride(strided_axis) % VECTOR == 0):
        return tensor
    if strided_axis:
        return aligned(tensor.T).T
    return tensor.clone(memory_format=torch.contiguous_format)


def packed(partials: Tensor, count: int) -> Tensor:
    """A route with fewer partial sums than the buffer has room for keeps them at its front."""
    return partials.as_strided((len(partials), count), (count, 1))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _padded(values: list[int]) -> tuple[int, ...]:
    return (*values, 0, 0, 0)[:MOST_WEIGHTS]


def reference_gradients(spec: GemmSpec, dy: Tensor, products: Sequence[Tensor]) -> list[Tensor]:
    assert spec.gradient_of is not None
    x, *factor = (product.float() for product in products)
    scaled = dy * factor[0] if factor else dy
    if spec.gradient_of == "silu":
        dx = torch.ops.aten.silu_backward(scaled, x)
    else:
        dx = torch.ops.aten.gelu_backward(scaled, x, approximate="tanh" if spec.gradient_of == "gelu_tanh" else "none")
    return [dx, dy * ACTIVATIONS[spec.gradient_of](x)] if factor else [dx]


def run_reference(spec: GemmSpec, config: GemmConfig, operands: GemmOperands) -> None:
    """The kernel's algebra and roundings in plain PyTorch."""
    row_scale: Any = operands.alpha
    if operands.statistics is not None and not spec.sums_squares:
        rstd = operands.statistics
        if spec.partials:
            rstd = reference_rstd(packed(rstd, spec.partials), operands.moment_scale, operands.eps, spec.eps_is_floor)
        row_scale = rstd * operands.alpha

    results = [(operands.a.float() @ weight.float()) * row_scale for weight in operands.weights]
    if operands.biases:
        results = [each + operands.beta * bias.float() for each, bias in zip(results, operands.biases, strict=True)]
    results = [result.to(spec.dtype).float() for result in results]
    if spec.gradient_of:
        results = reference_gradients(spec, results[0], operands.products)
    if spec.activation:
        for product, result in zip(operands.products, results, strict=False):
            product.copy_(result)
        activation = ACTIVATIONS[spec.activation]
        results = [activation(results[0]) * results[1]] if spec.gated else [activation(each) for each in results]
    if operands.residual is not None:
        results = [torch.add(operands.residual.float(), results[0], alpha=operands.branch_scale)]
    for output, result in zip(operands.outputs, results, strict=False):
        output.copy_(result)

    h = results[0]
    if operands.statistics is not None and spec.sums_squares:
        tiles = h.square().split(config.tile_n, dim=1)
        packed(operands.statistics, len(tiles)).copy_(torch.stack([tile.sum(1) for tile in tiles], dim=1))
    if operands.scaled is not None:
        operands.scaled.copy_(h if operands.gamma is None else h * (operands.gamma.float() + operands.gamma_offset))
