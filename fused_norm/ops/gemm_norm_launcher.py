"""What generated code calls for `_gemm_norm`: our GEMM and what follows it, or cuBLAS and the row kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm_config import GemmConfig, GemmSpec
from fused_norm.kernels.row_config import RowSpec
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.gemm_launcher import (
    GemmOperands,
    gemm_kernel,
    gemm_launcher,
    library_gemm,
    may_fall_back,
    runs_kernel,
)
from fused_norm.ops.row_launcher import Launcher, reference_rstd, row_kernel, row_launcher


@dataclass(frozen=True)
class GemmNormPlan:
    gemm: GemmSpec
    config: GemmConfig
    kernel_rows: tuple[int, ...]
    after_library: RowSpec
    after_gemm: RowSpec  # runs unless the GEMM sums the squares itself
    reduces: bool

    def kernels(self, chip: Chip) -> Iterator[Kernel]:
        yield gemm_kernel(self.gemm, self.config, chip)
        if not self.gemm.sums_squares:
            yield row_kernel(self.after_gemm, chip)
        if self.reduces:
            yield final_reduce_kernel(self.config.column_tiles(self.gemm)[0], self.after_gemm.eps_is_floor, chip)
        if may_fall_back(self.kernel_rows):
            yield row_kernel(self.after_library, chip)


def gemm_norm_launcher(plan: GemmNormPlan, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, plan.kernels)
    spec, norm, name = plan.gemm, plan.after_gemm, chip.name if chip else None
    width, (tiles,) = norm.width, plan.config.column_tiles(spec)
    gemm = gemm_launcher(spec, plan.config, chip)
    after_gemm = None if spec.sums_squares else row_launcher(norm, name)
    final_reduce = final_reduce_launcher(tiles, norm.eps_is_floor, chip) if plan.reduces else None
    after_library: Any = row_launcher(plan.after_library, name) if may_fall_back(plan.kernel_rows) else None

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
    ) -> None:
        rows = a.shape[0]
        if rows == 0:
            return
        if not runs_kernel(plan.kernel_rows, rows):
            x = library_gemm(a, weight, bias, alpha, beta, out=h if residual is None else None)
            outputs = y, None if residual is None else h, rstd, mean
            after_library(
                x, residual, gamma, norm_bias, *outputs, rows, width, residual_stride, eps, x_scale, weight_offset
            )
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
        )
        gemm(operands)
        if after_gemm:
            after_gemm(h, None, gamma, norm_bias, y, None, rstd, mean, rows, width, 0, eps, 1.0, weight_offset)
        if final_reduce:
            final_reduce(partials, rstd, norm.moment_scale or 1 / width, eps)

    return launch


def final_reduce_kernel(partials: int, eps_is_floor: bool, chip: Chip) -> Kernel:
    return Kernel("final_reduce.FinalReduce", (partials, eps_is_floor), chip)


def final_reduce_launcher(tiles: int, eps_is_floor: bool, chip: Chip | None) -> Launcher:
    def reference(partials: Tensor, rstd: Tensor, scale: float, eps: float) -> None:
        rstd.copy_(reference_rstd(partials, scale, eps, eps_is_floor))

    if chip is None:
        return reference
    kernel, current_stream = final_reduce_kernel(tiles, eps_is_floor, chip).load(), compat.raw_stream_getter()

    def launch(partials: Tensor, rstd: Tensor, scale: float, eps: float) -> None:
        kernel(partials.data_ptr(), rstd.data_ptr(), rstd.shape[0], scale, eps, current_stream(rstd.get_device()))

    return launch
