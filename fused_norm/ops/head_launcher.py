"""Launches a head: its GEMM, whose epilogue gathers the softmax's partials, and their merge.

Where the logits are no output, it takes the rows in chunks. A chunk's logits become their gradient in place, which
cuBLAS multiplies at once.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import TILE_M
from fused_norm.kernels.units import ceil_div, round_up
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher
from fused_norm.ops.gemm import reference
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.row_launcher import RowPass
from fused_norm.program.ir import PARTIALS

STATISTICS = "maximum", "log_total", "sum"
# Each chunk reads and writes the weight's gradient, and in 16 bits rounds it.
_MOST_CHUNKS = 7
_FEWEST_ROWS, _FEWEST_ROWS_IN_FP32 = 1280, 4096


def chunk_rows(rows: int, dweight: torch.dtype | None) -> int:
    if dweight == torch.float32:
        return min(rows, _FEWEST_ROWS_IN_FP32)
    return min(rows, max(_FEWEST_ROWS, round_up(ceil_div(rows, _MOST_CHUNKS), 2 * TILE_M) if dweight else 0))


@dataclass(frozen=True)
class HeadPlan:
    gemm: OurGemm  # stores the logits, or other forms of them, and then the partials
    gradient: RowPass | None  # from the logits, the first two statistics and the inputs
    outputs: tuple[str, ...]

    @property
    def partials(self) -> list[int]:
        """How many numbers each of those stores has for a row."""
        program, (tiles,) = self.gemm.spec.epilogue, self.gemm.config.column_tiles(self.gemm.spec)
        return [tiles * PARTIALS[op] for step, _ in program.stores if (op := program.steps[step].op) in PARTIALS]

    def kernels(self, chip: Chip) -> list[Kernel]:
        merge = Kernel("gemm.merge_powers.MergePowers", (self.partials[0] // 2, len(self.partials) > 1), chip)
        return [merge, *self.gemm.kernels(chip), *(self.gradient.kernels(chip) if self.gradient else ())]


def head_launcher(plan: HeadPlan, chip_name: str | None) -> Launcher:
    chip, spec, widths = usable_chip(chip_name, plan.kernels), plan.gemm.spec, plan.partials
    multiply, merge = plan.gemm.launcher(chip), _merge_launcher(plan, chip)
    differentiate, (vocabulary,) = plan.gradient and plan.gradient.launcher(chip), spec.ns
    statistics, wholes = STATISTICS[: 1 + len(widths)], len(spec.epilogue.whole_stores)

    def launch(
        a: Tensor, weight: Tensor, bias: Any, labels: Any, inputs: Any, tensors: Any, scalars: Any, others: Any
    ) -> None:
        outputs, rows = dict(zip(plan.outputs, tensors, strict=True)), len(a)
        step = rows if labels is None else chunk_rows(rows, outputs["dweight"].dtype if "dweight" in outputs else None)
        stores = tensors[:wholes] if labels is None else [a.new_empty((step, vocabulary))]
        partials = [a.new_empty((step, width), dtype=torch.float32) for width in widths]
        weights = (weight, weight.stride(int(spec.k_major))), *([] if bias is None else [(bias,)])
        for name in ("dweight", "dbias") if not rows else ():
            outputs.get(name, partials[0]).zero_()
        for start in range(0, rows, step or 1):
            own, count = slice(start, start + step), min(step, rows - start)
            multiply([(a[own], a.stride(0)), *weights], [*stores, *partials], count, 1, [*scalars, 1.0, 1.0, 1.0, 0.0])
            merge(partials, measured := [outputs[name][own] for name in statistics], count)
            if labels is not None:
                torch.gather(logits := stores[0][:count], 1, labels[own], out=outputs["picked"][own])
                if differentiate:
                    per_row = ((each, 1) for each in (*measured[:2], *(each[own] for each in inputs)))
                    differentiate([(logits, vocabulary), *per_row], [logits], count, 1, others)
                    _multiply_gradient(logits, a, weight, outputs, own)

    return launch


def _merge_launcher(plan: HeadPlan, chip: Chip | None) -> Callable[..., None]:
    if chip is None:
        return functools.partial(reference.merge_powers, plan.partials[0] // 2)
    kernel, current_stream = plan.kernels(chip)[0].load(), compat.raw_stream_getter()

    def launch(partials: Sequence[Tensor], outputs: Sequence[Tensor], rows: int) -> None:
        kernel(rows, *map(Tensor.data_ptr, (*partials, *outputs)), current_stream(outputs[0].get_device()))

    return launch


def _multiply_gradient(gradient: Tensor, a: Tensor, weight: Tensor, outputs: dict[str, Tensor], own: slice) -> None:
    if "da" in outputs:
        torch.mm(gradient, weight.T, out=outputs["da"][own])
    if (total := outputs.get("dweight")) is not None:
        factors = (a[own].T, gradient) if total.is_contiguous() else (gradient.T, a[own])
        _add_product(total if total.is_contiguous() else total.T, *factors, beta=int(own.start > 0))
    if (total := outputs.get("dbias")) is not None:
        (total.add_ if own.start else total.copy_)(gradient.sum(0, dtype=total.dtype))


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    if total.dtype != left.dtype and total.is_cuda:
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)
