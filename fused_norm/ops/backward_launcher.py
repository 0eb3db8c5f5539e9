"""Launches a backward program. Its outputs are the whole stores, then any totals and their partials."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.backward_config import BackwardConfig, is_staged
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.kernels.units import ACCESS_BYTES, ceil_div
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher, direct_launcher, realigned
from fused_norm.ops.row_reference import matrices, write_densely
from fused_norm.program.recipe import dtype_named
from fused_norm.program.reference import evaluate


@dataclass(frozen=True)
class BackwardPlan:
    """Where the program has periods, its totals are in fp32."""

    spec: RowSpec
    config: BackwardConfig
    most_workers: int  # but for one in each period

    def kernels(self, chip: Chip) -> list[Kernel]:
        spec, dtypes = self.spec, tuple(dtype_named(each.dtype) for each in self.spec.program.totals)
        column_sum = Kernel("rows.column_sum.ColumnSum", (spec.width, dtypes, self.most_workers), chip)
        has_column_sum = bool(dtypes) and not spec.program.has_periods
        return [Kernel("rows.backward.NormBackward", (spec, self.config), chip), *[column_sum] * has_column_sum]


def backward_launcher(plan: BackwardPlan, chip_name: str | None) -> Launcher:
    if (chip := usable_chip(chip_name, plan.kernels)) is None:
        return functools.partial(run_reference, plan.spec)
    (kernel, *others), program = plan.kernels(chip), plan.spec.program
    first, wholes, has_periods = _kernel_launcher(plan, kernel), len(program.whole_stores), program.has_periods
    column_sum, current_stream = next((each.load() for each in others), None), compat.raw_stream_getter()

    def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        totals, partials = outputs[wholes:-1], outputs[-1]
        if rows == 0:
            for total in totals:
                total.zero_()
            return
        periods = rows // period if has_periods else 1
        workers = min(ceil_div(rows // periods, plan.config.row.rows_per_block), plan.most_workers // periods or 1)
        first(inputs, [*outputs[:wholes], partials], rows, rows // periods, scalars, periods, workers)
        if column_sum:
            addresses = (each.data_ptr() for each in (partials, *totals))
            column_sum(*addresses, workers, current_stream(partials.get_device()))
        elif totals:
            _add_up(partials, totals, periods * workers, plan.spec.width)

    return launch


def _kernel_launcher(plan: BackwardPlan, kernel: Kernel) -> Launcher:
    program, config = plan.spec.program, plan.config
    by_tma = (ACCESS_BYTES // dtype_named(each.dtype).itemsize * is_staged(each) for each in program.operands)
    vectors = [max(config.row.vector, each * config.uses_tma) for each in by_tma]

    def retry(inputs: Any, outputs: Any, rows: int, period: int, *others: Any) -> None:
        triples = zip(vectors, program.operands, inputs, strict=True)
        copies = [realigned(vector, operand, plan.spec.width, rows, period, *each) for vector, operand, each in triples]
        launch(copies, outputs, rows, period, *others)

    launch = direct_launcher(kernel, program.operands, len(program.whole_stores) + 1, vectors, retry)
    return launch


def _add_up(partials: Tensor, totals: Sequence[Tensor], workers: int, width: int) -> None:
    shares = partials.as_strided((len(totals), workers * width), (workers * width, 1))
    for own, total in zip(shares, totals, strict=True):
        groups = total.numel() // width
        torch.sum(own.view(groups, -1, width), 1, out=total.as_strided((groups, width), (width, 1)))


def run_reference(spec: RowSpec, inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
    program, width = spec.program, spec.width
    if rows == 0:
        for output in outputs:
            output.zero_()
        return
    values = evaluate(program, width, matrices(spec, inputs, rows, period), scalars)
    for (step, _), output in zip(program.stores, outputs, strict=False):
        result = values[step].expand(rows, width)
        if summed := {"column_sum": rows, "group_sum": period}.get(program.steps[step].op):
            result = result.view(-1, summed, width).sum(1)
        write_densely(output, result)
