"""What generated code calls to run a row kernel that quantizes.

A launcher takes the recipe's inputs, the buffers for the codes, the scales and the row maxima (`None` where absent),
and then a row launcher's arguments.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.recipe import MOST_INPUTS, MOST_MAXIMA
from fused_norm.kernels.row_config import RowConfig, RowSpec, choose_config
from fused_norm.ops import quant_reference
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.row_launcher import Launcher, RowOperands, kernel_launcher, row_kernel, row_launcher


def stages(spec: RowSpec) -> list[RowSpec]:
    """A scale for the whole tensor takes two. The second computes the row again, from the stored sum where there
    is one, which moves no more bytes than storing the row and reading it back."""
    if spec.recipe is None or not spec.recipe.has_two_stages:
        return [spec]
    second = replace(spec, y=None, h=None, save_rstd=False, save_mean=False, rounds_sum=False)
    if spec.rounds_sum and spec.h:
        second = replace(second, x=spec.h, residual=None)
    return [replace(spec, only_measures=True), second]


def row_kernels(spec: RowSpec, chip: Chip, config: RowConfig | None = None) -> list[Kernel]:
    """They share a config, and so sum a row in the same order."""
    return [row_kernel(stage, chip, config or choose_config(spec, chip)) for stage in stages(spec)]


def quant_launcher(spec: RowSpec, chip_name: str | None, config: RowConfig | None = None) -> Launcher:
    chip = usable_chip(chip_name, lambda chip: row_kernels(spec, chip, config))
    if chip is None:
        return functools.partial(run_reference, spec)
    return quant_kernel_launcher(spec, chip, config or choose_config(spec, chip))


def quant_kernel_launcher(spec: RowSpec, chip: Chip, config: RowConfig) -> Launcher:
    assert spec.recipe is not None
    *first_stage, last_stage = (kernel_launcher(stage, chip, config) for stage in stages(spec))
    on_host = [leaf[2] for leaf in spec.recipe.leaves() if leaf[0] == "host"]

    def launch(
        inputs: Sequence[Tensor], codes: Tensor, scales: Tensor | None, others: Tensor | None, maxima: Any, *row: Any
    ) -> None:
        words = [0] * MOST_INPUTS
        for index, tensor in enumerate(inputs):
            words[index] = _bits(tensor.item()) if index in on_host else tensor.data_ptr()
        maxima_at = count = 0
        if first_stage:
            row = RowOperands(*row)
            maxima_at, count = maxima.data_ptr(), row.rows
            first_stage[0](*row, (0, 0, 0, maxima_at, 0, 0, 0))
            if spec.rounds_sum:
                row = row._replace(x=row.h, residual=None, x_stride=spec.width, residual_stride=0)
            if count > MOST_MAXIMA:
                flat = maxima.as_strided((count + 1,), (1,))
                torch.amax(flat[:count], 0, out=flat[count])
                maxima_at, count = flat[count].data_ptr(), 1
        scales_at = 0 if scales is None else scales.data_ptr()
        others_at = 0 if others is None else others.data_ptr()
        last_stage(*row, quantizer=(codes.data_ptr(), scales_at, others_at, maxima_at, count, *words))

    return launch


def run_reference(
    spec: RowSpec,
    inputs: Sequence[Tensor],
    codes: Tensor,
    scales: Tensor | None,
    others: Tensor | None,
    maxima: Tensor | None,
    *row: Any,
) -> None:
    assert spec.recipe is not None
    if (row := RowOperands(*row)).rows == 0:
        return
    y = codes.new_empty((row.rows, spec.width), dtype=torch.float32)
    row_launcher(spec, None)(*row._replace(y=y))
    own_codes, own_scales = quant_reference.quantize(spec.recipe, y, inputs)
    for output, flat in zip((row.y, codes, scales, others), (y.flatten(), own_codes, *own_scales), strict=False):
        if output is not None:
            output.as_strided(flat.shape, (1,)).copy_(flat)


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
