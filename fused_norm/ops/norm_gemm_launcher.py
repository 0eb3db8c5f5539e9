"""What generated code calls for `_norm_gemm`: one launch of our GEMM, or cuBLAS and a pointwise kernel."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmSpec
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.gemm_launcher import GemmOperands, gemm_launcher, library_gemm
from fused_norm.ops.gemm_routes import Routes, gemm_kernels, may_fall_back, router
from fused_norm.ops.row_launcher import Launcher
from fused_norm.program.reference import ACTIVATIONS


@dataclass(frozen=True)
class NormGemmPlan:
    gemm: GemmSpec
    routes: Routes
    starts: tuple[int, ...]  # of a gated pair within one weight

    @property
    def activates_apart(self) -> bool:
        return self.gemm.activation is not None and may_fall_back(self.routes)

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        yield from gemm_kernels(self.gemm, self.routes, chip)
        if self.activates_apart:
            yield _activation_kernel(self.gemm, chip)


def norm_gemm_launcher(plan: NormGemmPlan, chip_name: str | None) -> Launcher:
    chip, spec = usable_chip(chip_name, plan.kernels), plan.gemm
    route_for = router(spec, plan.routes, partial(gemm_launcher, chip=chip))
    activate: Any = activation_launcher(spec, chip) if plan.activates_apart else None
    width = spec.ns[0]

    def launch(
        y: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        h: Tensor | None,
        statistics: Tensor | None,
        outputs: Sequence[Tensor],
        alpha: float,
        beta: float,
        eps: float,
        weights_are_settled: bool,
    ) -> None:
        rows = y.shape[0]
        if rows == 0:
            return
        outputs, kept = outputs[: len(spec.ns)], outputs[len(spec.ns) :]
        if gemm := route_for(rows):
            if plan.starts:
                weights = [weights[0].narrow(1, start, width) for start in plan.starts]
                biases = [bias.narrow(0, start, width) for bias in biases for start in plan.starts]
            scalars: Any = {"alpha": alpha, "beta": beta, "moment_scale": 1 / spec.k, "eps": eps}
            scalars |= {"products": kept, "weights_are_settled": weights_are_settled}
            gemm(GemmOperands(y if h is None else h, weights, biases, outputs, statistics=statistics, **scalars))
            return
        # An activation works in place on its first product, unless that is kept or twice as wide.
        products = [
            library_gemm(y, weight, bias, alpha, beta, out)
            for weight, bias, out in itertools.zip_longest(weights, biases, () if plan.starts else kept or outputs)
        ]
        if activate:
            activate(products[0], products[-1], *plan.starts or (0, 0), outputs[0])

    return launch


def _activation_kernel(spec: GemmSpec, chip: Chip) -> Kernel:
    return Kernel("pointwise.Pointwise", (spec.activation, spec.gated, spec.dtype, *spec.ns), chip)


def activation_launcher(spec: GemmSpec, chip: Chip | None) -> Launcher:
    """Reads `x` and `factor` from the given columns on. They are dense, and equally wide."""
    (width,), item_size = spec.ns, spec.dtype.itemsize

    def reference(x: Tensor, factor: Tensor, x_start: int, factor_start: int, out: Tensor) -> None:
        assert spec.activation is not None
        activated = ACTIVATIONS[spec.activation](x.narrow(1, x_start, width).float())
        out.copy_(activated * factor.narrow(1, factor_start, width) if spec.gated else activated)

    if chip is None:
        return reference
    kernel, current_stream = _activation_kernel(spec, chip).load(), compat.raw_stream_getter()

    def launch(x: Tensor, factor: Tensor, x_start: int, factor_start: int, out: Tensor) -> None:
        x_at, factor_at = x.data_ptr() + x_start * item_size, factor.data_ptr() + factor_start * item_size
        kernel(x_at, factor_at, out.data_ptr(), *x.shape, current_stream(x.get_device()))

    return launch
