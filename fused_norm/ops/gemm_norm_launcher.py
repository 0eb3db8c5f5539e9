"""What generated code calls for `_gemm_norm`: our GEMM and what follows it, or cuBLAS and the row kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.gemm_launcher import GemmOperands, gemm_launcher, library_gemm, packed
from fused_norm.ops.gemm_routes import Routes, gemm_kernels, may_fall_back, router
from fused_norm.ops.row_launcher import Launcher, row_kernels, row_launcher
from fused_norm.program.ir import Statistic
from fused_norm.program.reference import reference_rstd


@dataclass(frozen=True)
class GemmNormPlan:
    gemm: GemmSpec
    routes: Routes
    after_library: RowSpec
    after_gemm: RowSpec  # runs unless the GEMM sums the squares itself
    reduces: bool

    @property
    def statistic(self) -> Statistic:
        program = self.after_gemm.program
        return program.statistic(*program.norms)

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        yield from gemm_kernels(self.gemm, self.routes, chip)
        if not self.gemm.sums_squares:
            yield from row_kernels(self.after_gemm, chip)
        for config in (route.config for route in self.routes if route.config and self.reduces):
            yield final_reduce_kernel(config.column_tiles(self.gemm)[0], self.statistic.eps_is_floor, chip)
        if may_fall_back(self.routes):
            yield from row_kernels(self.after_library, chip)


def gemm_norm_launcher(plan: GemmNormPlan, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, plan.kernels)
    spec, norm, name = plan.gemm, plan.statistic, chip.name if chip else None
    width = plan.after_gemm.width

    def launchers(spec: GemmSpec, config: GemmConfig) -> tuple[Launcher, Launcher | None]:
        reduce = final_reduce_launcher(config.column_tiles(spec)[0], norm.eps_is_floor, chip) if plan.reduces else None
        return gemm_launcher(spec, config, chip), reduce

    route_for = router(spec, plan.routes, launchers)
    after_gemm = None if spec.sums_squares else row_launcher(plan.after_gemm, name)
    after_library: Any = row_launcher(plan.after_library, name) if may_fall_back(plan.routes) else None

    def launch(
        a: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        gamma: Tensor | None,
        norm_bias: Tensor | None,
        y: Tensor | None,
        h: Tensor | None,
        rstd: Tensor | None,
        mean: Tensor | None,
        partials: Tensor | None,
        residual_stride: int,
        alpha: float,
        beta: float,
        eps: float,
        x_scale: float,
        weight_offset: float,
        weight_is_settled: bool,
    ) -> None:
        rows = a.shape[0]
        if rows == 0:
            return
        if (ours := route_for(rows)) is None:
            x = library_gemm(a, weight, bias, alpha, beta, out=h if residual is None else None)
            added = [] if residual is None else [(residual, residual_stride)]
            inputs: list[Any] = [(x, width), *added, *[(each,) for each in (gamma, norm_bias) if each is not None]]
            outputs = [each for each in (y, h if added else None, rstd, mean) if each is not None]
            after_library(inputs, outputs, rows, 1, (eps, x_scale, weight_offset))
            return
        operands = GemmOperands(
            a,
            [weight],
            () if bias is None else [bias],
            () if h is None else [h],
            None if residual is None else residual.as_strided((rows, width), (residual_stride, 1)),
            gamma.view(-1) if gamma is not None and spec.gamma else None,
            y if spec.stores_scaled else None,
            partials,
            alpha,
            beta,
            x_scale,
            weight_offset,
            weights_are_settled=weight_is_settled,
        )
        gemm, final_reduce = ours
        gemm(operands)
        if after_gemm:
            inputs = [(h, width), *[(each,) for each in (gamma, norm_bias) if each is not None]]
            outputs = [each for each in (y, rstd, mean) if each is not None]
            after_gemm(inputs, outputs, rows, 1, (eps, 1.0, weight_offset))
        if final_reduce:
            final_reduce(partials, rstd, norm.scale or 1 / width, eps)

    return launch


def final_reduce_kernel(partials: int, eps_is_floor: bool, chip: Chip) -> Kernel:
    return Kernel("gemm.final_reduce.FinalReduce", (partials, eps_is_floor), chip)


def final_reduce_launcher(tiles: int, eps_is_floor: bool, chip: Chip | None) -> Launcher:
    def reference(partials: Tensor, rstd: Tensor, scale: float, eps: float) -> None:
        rstd.copy_(reference_rstd(packed(partials, tiles), scale, eps, eps_is_floor))

    if chip is None:
        return reference
    kernel, current_stream = final_reduce_kernel(tiles, eps_is_floor, chip).load(), compat.raw_stream_getter()

    def launch(partials: Tensor, rstd: Tensor, scale: float, eps: float) -> None:
        kernel(partials.data_ptr(), rstd.data_ptr(), rstd.shape[0], scale, eps, current_stream(rstd.get_device()))

    return launch
