"""Launches a row kernel.

The recipe's inputs come after the program's operands, and the quantizer's outputs after the stores.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowConfig, RowSpec, choose_config
from fused_norm.ops import row_reference
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher, direct_launcher, realigned
from fused_norm.program.parts import resumed
from fused_norm.program.recipe import MOST_INPUTS, MOST_MAXIMA, MOST_SCALES


@dataclass(frozen=True)
class RowPass:
    """As one launch of a plan."""

    spec: RowSpec

    def kernels(self, chip: Chip) -> list[Kernel]:
        return row_kernels(self.spec, chip)

    def launcher(self, chip: Chip | None) -> Launcher:
        return row_launcher(self.spec, chip.name if chip else None)


def row_kernels(spec: RowSpec, chip: Chip, config: RowConfig | None = None) -> list[Kernel]:
    """Two stages share a config, and so sum a row in the same order."""
    return [
        Kernel("rows.kernel.RowKernel", (each, config or choose_config(spec, chip)), chip) for each in _stages(spec)
    ]


def row_launcher(spec: RowSpec, chip_name: str | None, config: RowConfig | None = None) -> Launcher:
    chip = usable_chip(chip_name, lambda chip: row_kernels(spec, chip, config))
    if chip is None:
        return functools.partial(row_reference.run, spec)
    stages = [_kernel_launcher(kernel) for kernel in row_kernels(spec, chip, config)]
    return _quantizing_launcher(spec, *stages) if spec.program.quantize else stages[0]


def _stages(spec: RowSpec) -> list[RowSpec]:
    """A scale for the whole tensor takes two. The second computes the row again, from the stored sum where there
    is one, which moves no more bytes than storing the row and reading it back."""
    program = spec.program
    if program.recipe is None or not program.recipe.has_two_stages:
        return [spec]
    rest = resumption.program if (resumption := resumed(program)) else program
    return [replace(spec, only_measures=True), replace(spec, program=replace(rest, stores=()))]


def _kernel_launcher(kernel: Kernel) -> Launcher:
    spec, config = kernel.parameters

    def retry(inputs: Sequence[Any], outputs: Any, rows: int, period: int, *others: Any) -> None:
        pairs = zip(spec.program.operands, inputs, strict=True)
        copies = [realigned(config.vector, operand, spec.width, rows, period, *each) for operand, each in pairs]
        launch(copies, outputs, rows, period, *others)

    operands = spec.program.operands
    launch = direct_launcher(kernel, operands, len(spec.program.stores), [config.vector] * len(operands), retry)
    return launch


def _quantizing_launcher(spec: RowSpec, *stages: Launcher) -> Launcher:
    program, recipe = spec.program, spec.program.recipe
    assert recipe is not None
    operand_count, store_count, scale_count = len(program.operands), len(program.stores), len(recipe.scales)
    on_host = [leaf[2] for leaf in recipe.leaves() if leaf[0] == "host"]
    resumption, absent_scales = resumed(program), [0] * (MOST_SCALES - scale_count)

    def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        words = [0] * MOST_INPUTS
        for index, (tensor,) in enumerate(inputs[operand_count:]):
            words[index] = _bits(tensor.item()) if index in on_host else tensor.data_ptr()
        inputs, maxima_at, count = inputs[:operand_count], 0, 0
        if len(stages) == 2:
            maxima_at, count = outputs[-1].data_ptr(), rows
            stages[0](inputs, outputs, rows, period, scalars, 0, 0, 0, maxima_at, 0, 0, 0)
            if resumption:
                inputs = [(outputs[resumption.given[0]], spec.width), *(inputs[each] for each in resumption.operands)]
            if count > MOST_MAXIMA:
                flat = outputs[-1].as_strided((count + 1,), (1,))
                torch.amax(flat[:count], 0, out=flat[count])
                maxima_at, count = flat[count].data_ptr(), 1
        results = map(Tensor.data_ptr, outputs[store_count : store_count + 1 + scale_count])
        stages[-1](inputs, outputs, rows, period, scalars, *results, *absent_scales, maxima_at, count, *words)

    return launch


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
