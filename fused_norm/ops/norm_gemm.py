"""`fused_norm::_norm_gemm`: the projections of a norm's output. It exists only between our pass and our lowering."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmSpec
from fused_norm.ops.definition import define, times
from fused_norm.ops.gemm_routes import from_numbers
from fused_norm.ops.norm_gemm_launcher import NormGemmPlan, norm_gemm_launcher
from fused_norm.ops.shapes import hint, k_major


class NormGemmCall(NamedTuple):
    """`activation(alpha * y @ weight + beta * bias)` for each weight, or with `gated` the first times the second.

    On the routes to our GEMM, a deferred `y`, or `h` in its place, is completed by `rstd` or by `partials`.
    """

    y: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    routes: Sequence[int]
    alpha: float = 1.0
    beta: float = 1.0
    activation: str | None = None
    gated: bool = False
    merged: Sequence[int] = ()  # for a gated pair within one weight: their width, and where each starts
    keeps_products: bool = False  # what the activation reads follows its result among the outputs
    h: Tensor | None = None
    rstd: Tensor | None = None
    partials: Tensor | None = None
    eps: float = 0.0
    eps_is_floor: bool = False
    eps_factor: Tensor | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        if self.merged:
            return (self.merged[0],)
        return tuple(hint(weight.shape[1]) for weight in self.weights[:: 2 if self.gated else 1])

    @property
    def _output_widths(self) -> tuple[int, ...]:
        return self.widths * (1 + len(self.weights) * self.keeps_products)

    def output_dtypes(self) -> dict[str, torch.dtype]:
        return {f"out{index}": self.y.dtype for index in range(len(self._output_widths))}

    def empty_outputs(self) -> dict[str, Tensor]:
        widths = zip(self.output_dtypes(), self._output_widths, strict=True)
        return {name: self.y.new_empty((self.y.shape[0], width)) for name, width in widths}

    def spec(self) -> GemmSpec:
        return GemmSpec(
            self.y.dtype,
            hint(self.weights[0].shape[0]),
            self.widths,
            k_major(self.weights[0]),
            reads_rstd=self.rstd is not None,
            eps_is_floor=self.eps_is_floor,
            has_alpha=self.alpha != 1,
            bias=bool(self.biases),
            activation=self.activation,
            gated=self.gated,
            products=len(self.weights) * self.keeps_products,
            output=self.y.dtype,
        )

    def plan(self) -> NormGemmPlan:
        return NormGemmPlan(self.spec(), from_numbers(self.routes), tuple(self.merged[1:]))

    @property
    def statistics(self) -> Tensor | None:
        return self.partials if self.rstd is None else self.rstd


def _interpret(call: NormGemmCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    scalars = call.alpha, call.beta, times(call.eps, call.eps_factor), False
    norm_gemm_launcher(call.plan(), chip)(*call[:3], call.h, call.statistics, list(outputs.values()), *scalars)


norm_gemm = define("_norm_gemm", NormGemmCall, _interpret)
