"""Calls a kernel with no dispatcher in between. Every launcher has the same arguments:

    launch(inputs, outputs, rows, period, scalars)

An input is a tensor followed by its strides. A launcher goes by addresses alone, and writes its outputs densely.
A row launcher also takes a `Spacing` for each store that is not.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.ops.building import Kernel
from fused_norm.program.ir import Operand
from fused_norm.program.recipe import dtype_named

Launcher = Callable[..., None]

# Host time counts, so each kernel gets a function without loops.
_SOURCE = """
def launch(inputs, outputs, rows, period, scalars, *more):
    if rows == 0:
        return
    {inputs}, = inputs
    {addresses}
    if {misaligned}:
        return retry(inputs, outputs, rows, period, scalars, *more)
    kernel(rows, period, {arguments}, *scalars, *more, current_stream(input0.get_device()))
"""


class NoLaunch(ValueError):
    """For these sizes. Its message holds none of them, since C++ gets it too."""


class Arguments(NamedTuple):
    inputs: Sequence[Sequence[Any]]
    outputs: Sequence[Tensor]
    rows: int
    period: int
    scalars: Sequence[float]


def direct_launcher(
    kernel: Kernel, operands: Sequence[Operand], outputs: int, vectors: Sequence[int], retry: Launcher
) -> Launcher:
    """Guards saw only the first call's offsets and strides, so a call that lacks whole vectors goes to `retry`."""
    names: list[list[str]] = []
    tests: list[str] = []
    for number, (operand, vector) in enumerate(zip(operands, vectors, strict=True)):
        names.append(strides := [f"stride{number}_{each}" for each in range(operand.stride_count)])
        if operand.has_columns:
            size = min(ACCESS_BYTES, vector * dtype_named(operand.dtype).itemsize)
            moving = strides[: 1 if operand.rows == "indexed" else None]
            tests += f"address{number} % {size}", *(f"{each} % {vector}" for each in moving)
    stores = [f"outputs[{number}].data_ptr()" for number in range(outputs)]
    source = _SOURCE.format(
        inputs=", ".join(f"[{', '.join([f'input{number}', *each])}]" for number, each in enumerate(names)),
        addresses="; ".join(f"address{number} = input{number}.data_ptr()" for number in range(len(names))),
        misaligned=" or ".join(tests) or "False",
        arguments=", ".join([*(", ".join([f"address{number}", *each]) for number, each in enumerate(names)), *stores]),
    )
    return rendered(source, kernel=kernel.load(), current_stream=compat.raw_stream_getter(), retry=retry)


def rendered(source: str, **names: Any) -> Launcher:
    """The function `launch` that `source` defines."""
    exec(compile(source, "<fused_norm launcher>", "exec"), names)
    return names["launch"]


def stored_rows(operand: Operand, width: int, rows: int, period: int, tensor: Tensor, *strides: int) -> Tensor:
    """A view of what a kernel may read, with a dimension for each stride."""
    counts = {
        "none": (),
        "each": (rows,),
        "grouped": (rows // period,),
        "periodic": (period,),
        "split": (rows // period, period),
    }
    sizes = strides[1:] if operand.rows == "indexed" else counts[operand.rows]
    sizes = *sizes, *[operand.terms] * bool(operand.terms)
    return tensor.as_strided(
        (*sizes, operand.column_period or (width if operand.has_columns else 1)), (*strides[: len(sizes)], 1)
    )


def realigned(
    vector: int, operand: Operand, width: int, rows: int, period: int, tensor: Tensor, *strides: int
) -> Sequence[Any]:
    """An input with whole vectors. A copy keeps the kernel, and so the bits."""
    if not operand.has_columns:
        return tensor, *strides
    view = stored_rows(operand, width, rows, period, tensor, *strides)
    steps = view.data_ptr() // view.itemsize % min(vector, ACCESS_BYTES // view.itemsize)
    moving = strides[: view.ndim - 1]
    if not (steps or any(stride % vector for stride in moving)):
        return tensor, *strides
    copy = view.new_empty(view.shape).copy_(view)
    return copy, *copy.stride()[:-1], *strides[len(moving) :]
