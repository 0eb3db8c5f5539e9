"""What generated code calls to run a norm's backward. All its tensors are dense, and `None` where absent."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.backward_config import MOST_COPIES, MOST_SUMMANDS, BackwardConfig, BackwardSpec
from fused_norm.kernels.units import ACCESS_BYTES, ceil_div
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher


@dataclass(frozen=True)
class BackwardPlan:
    spec: BackwardSpec
    config: BackwardConfig
    most_workers: int

    def kernels(self, chip: Chip) -> list[Kernel]:
        spec = self.spec
        column_sum = Kernel("rows.column_sum.ColumnSum", (spec.width, spec.column_sums, self.most_workers), chip)
        return [Kernel("rows.backward.NormBackward", (spec, self.config), chip), *[column_sum] * bool(spec.column_sums)]


def backward_launcher(plan: BackwardPlan, chip_name: str | None) -> Launcher:
    if (chip := usable_chip(chip_name, plan.kernels)) is None:
        return functools.partial(run_reference, plan.spec)
    kernel, *column_sum = (each.load() for each in plan.kernels(chip))
    current_stream, rows_per_block = compat.raw_stream_getter(), plan.config.row.rows_per_block

    def launch(
        x: Tensor,
        rstd: Tensor,
        mean: Tensor | None,
        weight: Tensor | None,
        dresidual: Tensor | None,
        dys: Sequence[Tensor],
        dxs: Sequence[Tensor],
        column_sums: Sequence[Tensor],
        partials: Tensor | None,
        rows: int,
        weight_offset: float,
    ) -> None:
        if rows == 0:
            for total in column_sums:
                total.zero_()
            return
        inputs = [_aligned(each) for each in (x, rstd, mean, weight, dresidual, *dys)]
        workers, stream = min(ceil_div(rows, rows_per_block), plan.most_workers), current_stream(x.get_device())
        (partials_at,) = _addresses([partials], 1)
        addresses = *_addresses(inputs, 5 + MOST_SUMMANDS), *_addresses(dxs, MOST_COPIES), partials_at
        kernel(*addresses, rows, workers, weight_offset, stream)
        if column_sum:
            column_sum[0](partials_at, *_addresses(column_sums, 2), workers, stream)

    return launch


def run_reference(
    spec: BackwardSpec,
    x: Tensor,
    rstd: Tensor,
    mean: Tensor | None,
    weight: Tensor | None,
    dresidual: Tensor | None,
    dys: Sequence[Tensor],
    dxs: Sequence[Tensor],
    column_sums: Sequence[Tensor],
    partials: Tensor | None,
    rows: int,
    weight_offset: float,
) -> None:
    """The kernel's algebra and roundings in plain PyTorch."""

    def read(tensor: Any, count: int = rows, width: int = spec.width) -> Tensor:
        return tensor.as_strided((count, width), (width, 1)).float()

    dy = functools.reduce(torch.add, map(read, dys))
    n = (read(x) - (read(mean, width=1) if spec.centered else 0)) * read(rstd, width=1)
    g = dy if weight is None else dy * (read(weight, 1) + weight_offset)
    dx = g - n * (g * n).mean(1, keepdim=True) - (g.mean(1, keepdim=True) if spec.centered else 0)
    dx = dx * read(rstd, width=1) + (0 if dresidual is None else read(dresidual))
    totals = [terms.sum(0) for terms, dtype in ((dy * n, spec.dweight), (dy, spec.dbias)) if dtype]
    for output, values in zip((*dxs, *column_sums), (*[dx] * len(dxs), *totals), strict=True):
        output.as_strided((values.numel(),), (1,)).copy_(values.flatten())


def _aligned(tensor: Tensor | None) -> Tensor | None:
    return tensor.clone() if tensor is not None and tensor.data_ptr() % ACCESS_BYTES else tensor


def _addresses(tensors: Sequence[Tensor | None], count: int) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors] + [0] * (count - len(tensors))
