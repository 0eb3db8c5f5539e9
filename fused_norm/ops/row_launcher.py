"""What generated code calls to run a row kernel, with no dispatcher in between:

    launch(inputs, outputs, rows, period, scalars)

An input is a tensor followed by its strides. The recipe's inputs come after the program's operands, and the quantizer's
outputs after the stores. A launcher goes by addresses alone, and writes its outputs densely.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowConfig, RowSpec, choose_config
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.ops import row_reference
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.program.recipe import MOST_INPUTS, MOST_MAXIMA, MOST_SCALES, dtype_named

Launcher = Callable[..., None]

# Host time counts, so each program gets a function without loops. Copies keep the kernel, and so the bits.
_SOURCE = """
def launch(inputs, outputs, rows, period, scalars, *quantizer):
    if rows == 0:
        return
    {inputs}, = inputs
    {addresses}
    if {misaligned}:
        return launch(realigned(inputs, rows, period), outputs, rows, period, scalars, *quantizer)
    kernel(rows, period, {arguments}, *scalars, *quantizer, current_stream(input0.get_device()))
"""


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
    rest = resumption.program if (resumption := program.resumed()) else program
    return [replace(spec, only_measures=True), replace(spec, program=replace(rest, stores=()))]


def _kernel_launcher(kernel: Kernel) -> Launcher:
    spec, config = kernel.parameters
    names, tests = [], {}
    for number, operand in enumerate(spec.program.operands):
        strides = [f"stride{number}_{each}" for each in range(operand.stride_count)]
        names.append(strides)
        if operand.has_columns:
            size = min(ACCESS_BYTES, config.vector * dtype_named(operand.dtype).itemsize)
            moving = strides[: 1 if operand.rows == "indexed" else None]
            tests[number] = [f"address{number} % {size}", *(f"{each} % {config.vector}" for each in moving)]
    stores = [f"outputs[{number}].data_ptr()" for number in range(len(spec.program.stores))]
    source = _SOURCE.format(
        inputs=", ".join(f"[{', '.join([f'input{number}', *each])}]" for number, each in enumerate(names)),
        addresses="; ".join(f"address{number} = input{number}.data_ptr()" for number in range(len(names))),
        misaligned=" or ".join(test for each in tests.values() for test in each) or "False",
        arguments=", ".join([*(", ".join([f"address{number}", *each]) for number, each in enumerate(names)), *stores]),
    )
    namespace: dict[str, Any] = {
        "kernel": kernel.load(),
        "current_stream": compat.raw_stream_getter(),
        "realigned": functools.partial(_realigned, spec, config.vector),
    }
    exec(compile(source, "<fused_norm row launcher>", "exec"), namespace)
    return namespace["launch"]


def _realigned(spec: RowSpec, vector: int, inputs: Sequence[Sequence[Any]], rows: int, period: int) -> list[Any]:
    def aligned(operand: Any, tensor: Tensor, *strides: int) -> Sequence[Any]:
        view = row_reference.stored_rows(operand, spec.width, rows, period, tensor, strides)
        steps = view.data_ptr() // view.itemsize % min(vector, ACCESS_BYTES // view.itemsize)
        if not operand.has_columns or not (steps or any(stride % vector for stride in view.stride()[:-1])):
            return tensor, *strides
        dense = compat.contiguous_strides(view.shape)
        return view.new_empty(view.shape).copy_(view), *dense[:-1], *strides[view.ndim - 1 :]

    return [aligned(operand, *each) for operand, each in zip(spec.program.operands, inputs, strict=True)]


def _quantizing_launcher(spec: RowSpec, *stages: Launcher) -> Launcher:
    program, recipe = spec.program, spec.program.recipe
    assert recipe is not None
    operand_count, store_count, scale_count = len(program.operands), len(program.stores), len(recipe.scales)
    on_host = [leaf[2] for leaf in recipe.leaves() if leaf[0] == "host"]
    resumption, absent_scales = program.resumed(), [0] * (MOST_SCALES - scale_count)

    def launch(inputs: Sequence[Any], outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        words = [0] * MOST_INPUTS
        for index, (tensor,) in enumerate(inputs[operand_count:]):
            words[index] = _bits(tensor.item()) if index in on_host else tensor.data_ptr()
        inputs, maxima_at, count = inputs[:operand_count], 0, 0
        if len(stages) == 2:
            maxima_at, count = outputs[-1].data_ptr(), rows
            stages[0](inputs, outputs, rows, period, scalars, 0, 0, 0, maxima_at, 0, 0, 0)
            if resumption:
                inputs = [(outputs[resumption.source], spec.width), *(inputs[each] for each in resumption.operands)]
            if count > MOST_MAXIMA:
                flat = outputs[-1].as_strided((count + 1,), (1,))
                torch.amax(flat[:count], 0, out=flat[count])
                maxima_at, count = flat[count].data_ptr(), 1
        results = map(Tensor.data_ptr, outputs[store_count : store_count + 1 + scale_count])
        stages[-1](inputs, outputs, rows, period, scalars, *results, *absent_scales, maxima_at, count, *words)

    return launch


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]
