"""What generated code calls for `_norm_rope`. `ops/norm_rope.py` has the tensors' shapes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.heads.config import HEADS_PER_THREAD, RopeSpec
from fused_norm.kernels.units import ACCESS_BYTES, FULL_ALIGNMENT, ceil_div
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher
from fused_norm.program.reference import reference_rstd


def rope_kernel(spec: RopeSpec, chip: Chip) -> Kernel:
    return Kernel("heads.rope.Rope", (spec,), chip)


def rope_launcher(spec: RopeSpec, chip_name: str | None) -> Launcher:
    chip = usable_chip(chip_name, lambda chip: [rope_kernel(spec, chip)])
    kernel = chip and rope_kernel(spec, chip).load()
    run = functools.partial(_launch, kernel, spec) if kernel else functools.partial(_run_reference, spec)
    return functools.partial(_with_cache, run) if spec.positions else run


def _with_cache(run: Launcher, *arguments: Any) -> None:
    xs, weights, cos, sin, ys, *others, cache, updated, positions, position_step = arguments
    filled = [new if new is old else new.copy_(old) for old, new in zip(cache, updated, strict=True)]
    with aligned_for_writing(filled) as aligned:
        ys = [*ys, *(each.transpose(1, 2).unsqueeze(3) for each in aligned)]
        run(xs, weights, cos, sin, ys, *others, positions, position_step)


@contextlib.contextmanager
def aligned_for_writing(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Themselves, or copies that are written back."""
    if all(_is_aligned(each, FULL_ALIGNMENT, _leading_strides(each)) for each in tensors):
        yield tensors
        return
    yield (copies := [each.clone(memory_format=torch.contiguous_format) for each in tensors])
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)


def _launch(
    kernel: Any,
    spec: RopeSpec,
    xs: Sequence[Tensor],
    weights: Sequence[Tensor],
    cos: Tensor,
    sin: Tensor,
    ys: Sequence[Tensor],
    rstds: Sequence[Tensor],
    eps: float,
    weight_offset: float,
    positions: Tensor | None = None,
    position_step: int = 0,
) -> None:
    (outer, inner), vector = xs[0].shape[:2], spec.vector
    units = sum(ceil_div(x.shape[2], HEADS_PER_THREAD) for x in xs)
    if outer * inner * units == 0:
        return
    copies: list[Tensor] = []  # alive until the launch
    tensors = [
        (
            addressed(x, vector, copies),
            (y.data_ptr(), *y.stride()[:4]),
            (rstds[index].data_ptr(), *rstds[index].stride()[:3]) if rstds else (0, 0, 0, 0),
            addressed(weights[min(index, 1)], vector, copies)[0] if weights else 0,
            *y.shape[2:4],
        )
        for index, (x, y) in enumerate(zip(xs, ys, strict=True))
    ]
    tables = (addressed(table, spec.table_vector, copies) for table in (cos, sin))
    places = positions_in(ys[-1].shape[1], positions, position_step)
    numbers = inner, units, outer * inner * units, eps, weight_offset
    kernel((tuple(tensors * 3)[:3], *tables, places, *numbers), compat.raw_stream_getter()(cos.get_device()))


def positions_in(length: int, positions: Tensor | None, step: int) -> tuple[int, int, int, int]:
    """As the kernels take them."""
    if positions is None:
        return 0, 0, 0, length
    return positions.data_ptr(), positions.stride(0) if positions.shape[0] > 1 else 0, step, length


def addressed(tensor: Tensor, vector: int, copies: list[Tensor]) -> tuple[int, ...]:
    """Its address and its leading strides, which are zero where it is broadcast. A misaligned one is copied."""
    if not _is_aligned(tensor, vector, strides := _leading_strides(tensor)):
        copies.append(tensor.clone(memory_format=torch.contiguous_format))
        return addressed(copies[-1], vector, copies)
    return tensor.data_ptr(), *strides


def _leading_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride()[:-1], strict=False)]


def _is_aligned(tensor: Tensor, vector: int, strides: Sequence[int]) -> bool:
    is_shifted = tensor.data_ptr() % min(ACCESS_BYTES, vector * tensor.itemsize)
    return not (is_shifted or any(stride % vector for stride in strides))


def _run_reference(spec: RopeSpec, *operands: Any) -> None:
    xs, weights, cos, sin, ys, rstds, eps, weight_offset, *in_cache = operands
    places = in_cache[0] + in_cache[1] * torch.arange(xs[0].shape[1], device=cos.device) if in_cache else slice(None)
    for index, (x, y) in enumerate(zip(xs[:2], ys, strict=False)):
        rotated, rstd = reference_rope(spec, x, weights[index] if weights else None, (cos, sin), eps, weight_offset)
        y[:, places if index else slice(None)] = rotated.unsqueeze(3).to(y.dtype)
        if rstds:
            rstds[index].copy_(rstd)
    if in_cache:
        ys[2][:, places] = xs[2].unsqueeze(3)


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
