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
from fused_norm.ops.aiter_launcher import aiter_launcher
from fused_norm.ops.aiter_target import AITER
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher, direct_launcher, realigned
from fused_norm.program.parts import resumed
from fused_norm.program.recipe import MOST_INPUTS, MOST_MAXIMA, MOST_SCALES


@dataclass(frozen=True)
class RowPass:
    """As one launch of a plan."""

    spec: RowSpec
    maxima: int = 0  # for each row, in a last input, which spare a quantizer the first of its two stages

    def kernels(self, chip: Chip) -> list[Kernel]:
        return row_kernels(self.spec, chip, is_measured=bool(self.maxima))

    def launcher(self, chip: Chip | None) -> Launcher:
        if chip is None:
            return functools.partial(row_reference.run, self.spec, maxima=self.maxima)
        return _launcher(self.spec, self.kernels(chip), self.maxima)


def row_kernels(spec: RowSpec, chip: Chip, config: RowConfig | None = None, is_measured: bool = False) -> list[Kernel]:
    """Two stages share a config, and so sum a row in the same order."""
    stages = [spec] if is_measured else _stages(spec)
    return [Kernel("rows.kernel.RowKernel", (each, config or choose_config(spec, chip)), chip) for each in stages]


def row_launcher(spec: RowSpec, chip_name: str | None, config: RowConfig | None = None) -> Launcher:
    if chip_name == AITER.name:
        return aiter_launcher(spec)
    chip = usable_chip(chip_name, lambda chip: row_kernels(spec, chip, config))
    if chip is None:
        return functools.partial(row_reference.run, spec)
    return _launcher(spec, row_kernels(spec, chip, config))


def _launcher(spec: RowSpec, kernels: Sequence[Kernel], maxima: int = 0) -> Launcher:
    stages = list(map(_kernel_launcher, kernels))
    return _quantizing_launcher(spec, stages, maxima) if spec.program.quantize else stages[0]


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


def _quantizing_launcher(spec: RowSpec, stages: Sequence[Launcher], given_maxima: int) -> Launcher:
    program, recipe = spec.program, spec.program.recipe
    assert recipe is not None
    operand_count, store_count, scale_count = len(program.operands), len(program.stores), len(recipe.scales)
    on_host = [leaf[2] for leaf in recipe.leaves() if leaf[0] == "host"]
    resumption, absent_scales = resumed(program), [0] * (MOST_SCALES - scale_count)

    def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        words, maxima, count = [0] * MOST_INPUTS, None, 0
        if given_maxima:
            *inputs, (maxima,) = inputs
            count = rows * given_maxima
        for index, (tensor,) in enumerate(inputs[operand_count:]):
            words[index] = _bits(tensor.item()) if index in on_host else tensor.data_ptr()
        inputs = inputs[:operand_count]
        if len(stages) == 2:
            maxima, count = outputs[-1], rows
            stages[0](inputs, outputs, rows, period, scalars, 0, 0, 0, maxima.data_ptr(), 0, 0, 0)
            if resumption:
                inputs = [(outputs[resumption.given[0]], spec.width), *(inputs[each] for each in resumption.operands)]
        if maxima is not None and count > MOST_MAXIMA:
            largest = outputs[-1].as_strided((rows + 1,), (1,))[rows]
            maxima, count = torch.amax(maxima.as_strided((count,), (1,)), 0, out=largest), 1
        maxima_at = 0 if maxima is None else maxima.data_ptr()
        results = (each.data_ptr() for each in outputs[store_count : store_count + 1 + scale_count])
        stages[-1](inputs, outputs, rows, period, scalars, *results, *absent_scales, maxima_at, count, *words)

    return launch


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
