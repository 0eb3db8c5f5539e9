"""What generated code calls for `_norm_rope`. `ops/norm_rope.py` has the tensors' shapes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.heads.config import HEADS_PER_THREAD, RopeSpec
from fused_norm.kernels.units import ACCESS_BYTES, ceil_div
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher
from fused_norm.program.reference import reference_rstd


def rope_kernel(spec: RopeSpec, chip: Chip) -> Kernel:
    return Kernel("heads.rope.Rope", (spec,), chip)


def rope_launcher(spec: RopeSpec, chip_name: str | None) -> Launcher:
    if (chip := usable_chip(chip_name, lambda chip: [rope_kernel(spec, chip)])) is None:
        return functools.partial(run_reference, spec)
    kernel, current_stream = rope_kernel(spec, chip).load(), compat.raw_stream_getter()
    vector, table_vector = spec.vector, spec.table_vector

    def launch(
        xs: Sequence[Tensor],
        weights: Sequence[Tensor],
        cos: Tensor,
        sin: Tensor,
        ys: Sequence[Tensor],
        rstds: Sequence[Tensor],
        eps: float,
        weight_offset: float,
    ) -> None:
        outer, inner = xs[0].shape[:2]
        units = sum(ceil_div(x.shape[2], HEADS_PER_THREAD) for x in xs)
        if outer * inner * units == 0:
            return
        copies: list[Tensor] = []  # alive until the launch
        tensors = [
            (
                addressed(x, vector, copies),
                (y.data_ptr(), *y.stride()[:4]),
                (rstds[index].data_ptr(), *rstds[index].stride()[:3]) if rstds else (0, 0, 0, 0),
                addressed(weights[index], vector, copies)[0] if weights else 0,
                *y.shape[2:4],
            )
            for index, (x, y) in enumerate(zip(xs, ys, strict=True))
        ]
        tables = (addressed(table, table_vector, copies) for table in (cos, sin))
        arguments = (tensors[0], tensors[-1]), *tables, inner, units, outer * inner * units, eps, weight_offset
        kernel(arguments, current_stream(cos.get_device()))

    return launch


def addressed(tensor: Tensor, vector: int, copies: list[Tensor]) -> tuple[int, ...]:
    """Its address and its leading strides, which are zero where it is broadcast. A misaligned one is copied."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    if tensor.data_ptr() % min(ACCESS_BYTES, vector * tensor.itemsize) or any(stride % vector for stride in strides):
        copies.append(tensor.clone(memory_format=torch.contiguous_format))
        return addressed(copies[-1], vector, copies)
    return tensor.data_ptr(), *strides


def run_reference(spec: RopeSpec, *operands: Any) -> None:
    xs, weights, cos, sin, ys, rstds, *scalars = operands
    for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
        rotated, rstd = reference_rope(spec, x, weights[index] if weights else None, (cos, sin), *scalars)
        y.copy_(rotated.unsqueeze(3))
        if rstds:
            rstds[index].copy_(rstd)


def reference_rope(
    spec: RopeSpec, x: Tensor, weight: Tensor | None, tables: Sequence[Tensor], eps: float, weight_offset: float
) -> tuple[Tensor, Any]:
    """The kernel's algebra in plain PyTorch: the heads in fp32, and their rstd."""
    rotation = spec.rotation
    shape, axis = ((-1, 2), -1) if rotation.interleaved else ((2, -1), -2)  # the pairs lie along `axis`

    def in_pairs(table: Tensor) -> Tensor:
        table = table.float().unsqueeze(2)
        return table.unsqueeze(axis) if rotation.has_angle_per_pair else table.unflatten(-1, shape)

    rstd = reference_rstd(x.float().square(), 1 / spec.width, eps, spec.eps_is_floor) if spec.normalises else 1.0
    values = x.float() * rstd * (1.0 if weight is None else weight.float().flatten() + weight_offset)
    if not tables:
        return values, rstd
    pairs, (cos, sin) = values[..., : rotation.columns].unflatten(-1, shape), map(in_pairs, tables)
    first, second = pairs.unbind(axis)
    rotated = pairs * cos + torch.stack([-second, first], axis) * sin
    return torch.cat([rotated.flatten(-2), values[..., rotation.columns :]], -1), rstd
