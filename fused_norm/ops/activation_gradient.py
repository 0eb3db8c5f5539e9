"""`fused_norm::_activation_gradient`: an input-gradient GEMM with an activation's backward as its epilogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmSpec
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.definition import define
from fused_norm.ops.gemm_launcher import GemmOperands, aligned, gemm_launcher, reference_gradients
from fused_norm.ops.gemm_routes import Routes, from_numbers, gemm_kernels, may_fall_back, router
from fused_norm.ops.row_launcher import Launcher
from fused_norm.ops.shapes import hint, k_major


@dataclass(frozen=True)
class ActivationGradientPlan:
    gemm: GemmSpec
    routes: Routes

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        yield from gemm_kernels(self.gemm, self.routes, chip)
        if may_fall_back(self.routes):
            yield _pointwise_kernel(self.gemm, chip)


def _pointwise_kernel(spec: GemmSpec, chip: Chip) -> Kernel:
    return Kernel("pointwise.PointwiseGradient", (spec.gradient_of, spec.products, spec.dtype), chip)


class ActivationGradientCall(NamedTuple):
    """The gradients of `activation(products[0]) [* products[1]]`, whose own gradient is `dy @ weight`."""

    dy: Tensor
    weight: Tensor
    products: Sequence[Tensor]  # dense
    activation: str
    routes: Sequence[int]

    def output_dtypes(self) -> dict[str, torch.dtype]:
        return {f"out{index}": self.dy.dtype for index in range(len(self.products))}

    def empty_outputs(self) -> dict[str, Tensor]:
        return {
            name: self.dy.new_empty((self.dy.shape[0], hint(self.weight.shape[1]))) for name in self.output_dtypes()
        }

    def plan(self) -> ActivationGradientPlan:
        dtype, (depth, width) = self.dy.dtype, map(hint, self.weight.shape)
        parts: Any = {"gradient_of": self.activation, "products": len(self.products), "output": dtype}
        spec = GemmSpec(dtype, depth, (width,), k_major(self.weight), **parts)
        return ActivationGradientPlan(spec, from_numbers(self.routes))


def activation_gradient_launcher(plan: ActivationGradientPlan, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, plan.kernels)
    route_for = router(plan.gemm, plan.routes, partial(gemm_launcher, chip=chip))
    pointwise = _pointwise_kernel(plan.gemm, chip).load() if chip and may_fall_back(plan.routes) else None

    def launch(dy: Tensor, weight: Tensor, products: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if (rows := dy.shape[0]) == 0:
            return
        products = [aligned(product.view(rows, -1)) for product in products]
        if gemm := route_for(rows):
            return gemm(GemmOperands(dy, [weight], outputs=outputs, products=products))
        gradient = torch.mm(dy, weight, out=outputs[0])
        if pointwise:
            addresses = (each.data_ptr() for each in (products[0], products[-1], gradient, outputs[-1]))
            return pointwise(*addresses, gradient.numel(), compat.raw_stream_getter()(dy.get_device()))
        for output, result in zip(outputs, reference_gradients(plan.gemm, gradient.float(), products), strict=True):
            output.copy_(result)

    return launch


def _interpret(call: ActivationGradientCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    activation_gradient_launcher(call.plan(), chip)(*call[:3], list(outputs.values()))


activation_gradient = define("_activation_gradient", ActivationGradientCall, _interpret)
