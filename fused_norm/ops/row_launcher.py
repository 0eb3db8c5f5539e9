"""What generated code calls to run a row kernel, with no dispatcher in between.

A launcher takes the fields of `RowOperands`. It goes by addresses alone, and writes its outputs densely.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.row_config import ACCESS_BYTES, RowConfig, RowSpec, choose_config
from fused_norm.ops.building import Kernel, usable_chip

_NO_BRANCH = None, None, 0.0, 0.0

Launcher = Callable[..., None]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class RowOperands(NamedTuple):
    """A buffer is `None` where it is absent."""

    x: Tensor
    residual: Any
    weight: Tensor | None
    bias: Tensor | None
    y: Tensor | None
    h: Any
    rstd: Tensor | None
    mean: Tensor | None
    rows: int
    x_stride: int
    residual_stride: int
    eps: float
    x_scale: float
    weight_offset: float
    branch: Sequence[Any] = _NO_BRANCH  # its weight, rstd, eps and weight offset


def row_kernel(spec: RowSpec, chip: Chip, config: RowConfig | None = None) -> Kernel:
    return Kernel("row_norm.RowNorm", (spec, config or choose_config(spec, chip)), chip)


def row_launcher(spec: RowSpec, chip_name: str | None, config: RowConfig | None = None) -> Launcher:
    chip = usable_chip(chip_name, lambda chip: [row_kernel(spec, chip, config)])
    if chip is None:
        return functools.partial(run_reference, spec)
    return kernel_launcher(spec, chip, config or choose_config(spec, chip))


def kernel_launcher(spec: RowSpec, chip: Chip, config: RowConfig) -> Launcher:
    kernel = row_kernel(spec, chip, config).load()
    current_stream = compat.raw_stream_getter()
    stride_mask = config.vector - 1
    x_mask, residual_mask, weight_mask, bias_mask, branch_mask = (
        min(ACCESS_BYTES, config.vector * dtype.itemsize) - 1 if dtype else 0
        for dtype in (spec.x, spec.residual, spec.weight, spec.bias, spec.branch_weight)
    )

    def launch(
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        y: Tensor | None,
        h: Tensor | None,
        rstd: Tensor | None,
        mean: Tensor | None,
        rows: int,
        x_stride: int,
        residual_stride: int,
        eps: float,
        x_scale: float,
        weight_offset: float,
        branch: Sequence[Any] = _NO_BRANCH,
        quantizer: tuple[int, ...] = (0,) * 7,
    ) -> None:
        if rows == 0:
            return
        x_at = x.data_ptr()
        residual_at = 0 if residual is None else residual.data_ptr()
        weight_at = 0 if weight is None else weight.data_ptr()
        bias_at = 0 if bias is None else bias.data_ptr()
        branch_weight, branch_rstd, branch_eps, branch_offset = branch
        branch_at = 0 if branch_weight is None else branch_weight.data_ptr()
        x_is_off = x_at & x_mask or x_stride & stride_mask
        residual_is_off = residual_at & residual_mask or residual_stride & stride_mask
        if x_is_off or residual_is_off or weight_at & weight_mask or bias_at & bias_mask or branch_at & branch_mask:
            # Copies keep the kernel, and so the bits. Each is aligned, so this recurses once.
            width, count = spec.width * spec.groups, rows // spec.groups
            if x_is_off:
                x, x_stride = _aligned_copy(x, count, width, x_stride), width
            if residual_is_off:
                residual, residual_stride = _aligned_copy(residual, count, width, residual_stride), width
            weight = _aligned_copy(weight, 1, width, 0) if weight_at & weight_mask else weight
            bias = _aligned_copy(bias, 1, width, 0) if bias_at & bias_mask else bias
            branch = (_aligned_copy(branch_weight, 1, width, 0), *branch[1:]) if branch_at & branch_mask else branch
            rest = eps, x_scale, weight_offset, branch, quantizer
            return launch(x, residual, weight, bias, y, h, rstd, mean, rows, x_stride, residual_stride, *rest)
        kernel(
            x_at,
            residual_at,
            weight_at,
            bias_at,
            0 if y is None else y.data_ptr(),
            0 if h is None else h.data_ptr(),
            0 if rstd is None else rstd.data_ptr(),
            0 if mean is None else mean.data_ptr(),
            rows,
            x_stride,
            residual_stride,
            eps,
            x_scale,
            weight_offset,
            branch_at,
            0 if branch_rstd is None else branch_rstd.data_ptr(),
            branch_eps,
            branch_offset,
            *quantizer,
            current_stream(x.get_device()),
        )

    return launch


def run_reference(spec: RowSpec, *operands: Any) -> None:
    """The kernel's algebra and roundings in plain PyTorch."""
    row, width = RowOperands(*operands), spec.width

    def read(tensor: Tensor, stride: int = 0) -> Tensor:
        shape = row.rows // spec.groups, spec.groups, width
        return tensor.as_strided(shape, (stride, width, 1)).float().reshape(row.rows, width)

    def write(tensor: Tensor | None, values: Tensor) -> None:
        if tensor is not None:
            tensor.as_strided(values.shape, (values.shape[1], 1)).copy_(values)

    def weighted(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
        return values if weight is None else values * (read(weight) + offset)

    def joined(values: Tensor) -> Tensor:
        residual = read(row.residual, row.residual_stride)
        return values * ACTIVATIONS[spec.gate](residual) if spec.gate else residual.add(values, alpha=row.x_scale)

    values = read(row.x, row.x_stride)
    if spec.activation:
        factor = 1.0 if row.residual is None else read(row.residual, row.residual_stride)
        return write(row.y, ACTIVATIONS[spec.activation](values) * factor)
    if spec.branch:
        weight, saved, eps, offset = row.branch
        write(saved, rstd := reference_rstd(values.square(), 1 / width, eps, eps_is_floor=False))
        values = weighted(values * rstd, weight, offset)
    if spec.residual and not spec.residual_is_late:
        values = joined(values)
    write(row.h, values)
    values = values.to(spec.h).float() if spec.rounds_sum else values
    early, late = (row.weight, None) if spec.weight_is_early else (None, row.weight)
    values = weighted(values, early, row.weight_offset)
    mean: Any = 0.0
    for _ in range(spec.centerings):
        term = values.mean(1, keepdim=True)
        values, mean = values - term, mean + term
    write(row.mean, mean)
    write(row.rstd, rstd := reference_rstd(values.square(), spec.moment_scale or 1 / width, row.eps, spec.eps_is_floor))
    values = weighted(values * rstd, late, row.weight_offset)
    values = values if row.bias is None else values + read(row.bias)
    write(row.y, joined(values) if spec.residual_is_late else values)


def reference_rstd(squares: Tensor, scale: float, eps: float, eps_is_floor: bool) -> Tensor:
    moment = squares.sum(-1, keepdim=True) * scale
    return torch.rsqrt(moment.clamp_min(eps) if eps_is_floor else moment + eps)


def _aligned_copy(tensor: Any, rows: int, width: int, stride: int) -> Tensor:
    return tensor.as_strided((rows, width), (stride, 1)).clone(memory_format=torch.contiguous_format)
