"""`fused_norm::_activation_gradient`: an input-gradient GEMM with an activation's backward as its epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm_config import GemmConfig, GemmSpec
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.definition import define
from fused_norm.ops.gemm_launcher import (
    ALWAYS,
    GemmOperands,
    aligned,
    gemm_kernel,
    gemm_launcher,
    may_fall_back,
    reference_gradients,
    runs_kernel,
)
from fused_norm.ops.row_launcher import Launcher
from fused_norm.ops.shapes import depth_is_contiguous, hint


@dataclass(frozen=True)
class ActivationGradientPlan:
    gemm: GemmSpec
    config: GemmConfig
    kernel_rows: tuple[int, ...]

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        spec = self.gemm
        yield gemm_kernel(spec, self.config, chip)
        if may_fall_back(self.kernel_rows):
            yield Kernel("pointwise.PointwiseGradient", (spec.gradient_of, spec.products, spec.dtype), chip)


class ActivationGradientCall(NamedTuple):
    """The gradients of `activation(products[0]) [* products[1]]`, whose own gradient is `dy @ weight`."""

    dy: Tensor
    weight: Tensor
    products: Sequence[Tensor]  # dense
    activation: str
    tiling: Sequence[int] = (256, 2)
    kernel_rows: Sequence[int] = ALWAYS

    def output_dtypes(self) -> dict[str, torch.dtype]:
        return {f"out{index}": self.dy.dtype for index in range(len(self.products))}

    def empty_outputs(self) -> dict[str, Tensor]:
        return {
            name: self.dy.new_empty((self.dy.shape[0], hint(self.weight.shape[1]))) for name in self.output_dtypes()
        }

    def plan(self) -> ActivationGradientPlan:
        dtype, (depth, width) = self.dy.dtype, map(hint, self.weight.shape)
        parts: Any = {"gradient_of": self.activation, "products": len(self.products), "output": dtype}
        spec = GemmSpec(dtype, depth, (width,), depth_is_contiguous(self.weight), **parts)
        return ActivationGradientPlan(spec, GemmConfig(*self.tiling), tuple(self.kernel_rows))


def activation_gradient_launcher(plan: ActivationGradientPlan, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, plan.kernels)
    gemm = gemm_launcher(plan.gemm, plan.config, chip)
    pointwise = [kernel.load() for kernel in plan.kernels(chip)][1:] if chip else []

    def launch(dy: Tensor, weight: Tensor, products: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if (rows := dy.shape[0]) == 0:
            return
        products = [aligned(product.view(rows, -1)) for product in products]
        if runs_kernel(plan.kernel_rows, rows):
            return gemm(GemmOperands(dy, [weight], outputs=outputs, products=products))
        gradient = torch.mm(dy, weight, out=outputs[0])
        if pointwise:
            addresses = (each.data_ptr() for each in (products[0], products[-1], gradient, outputs[-1]))
            return pointwise[0](*addresses, gradient.numel(), compat.raw_stream_getter()(dy.get_device()))
        for output, result in zip(outputs, reference_gradients(plan.gemm, gradient.float(), products), strict=True):
            output.copy_(result)

    return launch


def _interpret(call: ActivationGradientCall, outputs: dict[str, Tensor]) -> None:
    activation_gradient_launcher(call.plan(), None)(*call[:3], list(outputs.values()))


activation_gradient = define("_activation_gradient", ActivationGradientCall, _interpret)
