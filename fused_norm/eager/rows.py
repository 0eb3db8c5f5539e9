"""Runs the row kernels on real tensors, with as little host time as possible."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat, config
from fused_norm.kernels.backward_config import exceeded_backward_limit
from fused_norm.kernels.row_config import ACCESS_BYTES, DTYPES, FULL_ALIGNMENT, RowSpec, exceeded_limit
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.building import first_build_problem
from fused_norm.ops.norm_backward import NormBackwardCall
from fused_norm.ops.row_launcher import Launcher, row_kernel, row_launcher
from fused_norm.ops.target import Target, find_target

_PLAIN = Tensor, torch.nn.Parameter, type(None)


def are_plain(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are ordinary tensors on one device, and nothing is watching the ops that run on them."""
    if type(x) not in _PLAIN or x.is_nested or compat.is_intercepted():
        return False
    device = x.device
    return all(each is None or (type(each) in _PLAIN and each.device == device) for each in others)


def target_of(device: torch.device) -> Target | None:
    return _target(device, None if device.type == "cuda" else config.emulate)


@functools.cache
def _target(device: torch.device, emulate: str | None) -> Target | None:
    target = find_target(device, emulate)
    return target if isinstance(target, Target) else None


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool = False,
    saves: bool = False,
) -> tuple[Tensor, Any, Any, Any] | None:
    """y and h, and with `saves` rstd and mean. `None` where there is no kernel. The operands' shapes must agree."""
    width, device = x.shape[-1], x.device
    if not (count := x.numel()):
        return None
    x, x_stride = (x, width) if x.is_contiguous() else _in_rows(x)
    residual, stride = (residual, width) if residual is None or residual.is_contiguous() else _in_rows(residual)
    # Narrower accesses cost less than a copy. A vector is small, so the launcher copies that instead.
    steps = x.data_ptr() // x.element_size() | width | x_stride | stride | FULL_ALIGNMENT
    if residual is not None:
        steps |= residual.data_ptr() // residual.element_size()
    launch = _launcher(
        device,
        None if x.is_cuda else config.emulate,
        width,
        steps & -steps,
        centered,
        saves,
        x.dtype,
        None if residual is None else residual.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
    )
    if launch is None:
        return None
    weight = weight if weight is None or weight.is_contiguous() else weight.contiguous()
    bias = bias if bias is None or bias.is_contiguous() else bias.contiguous()
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    h = None if residual is None else torch.empty_like(y)
    rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32) if saves else None
    mean = torch.empty_like(rstd) if rstd is not None and centered else None
    arguments = x, residual, weight, bias, y, h, rstd, mean, count // width, x_stride, stride, eps, 1.0, 0.0
    if device.index is None or device.index == compat.current_device():
        launch(*arguments)
    else:
        with torch.cuda.device(device):
            launch(*arguments)
    return y, h, rstd, mean


def backward(
    x: Tensor,
    rstd: Tensor,
    mean: Tensor | None,
    weight: Tensor | None,
    dy: Tensor,
    dresidual: Tensor | None = None,
    dweight: torch.dtype | None = None,
    dbias: torch.dtype | None = None,
) -> tuple[Tensor, Any, Any] | None:
    """dx, and dweight and dbias in the dtypes that ask for them. `None` where there is no kernel."""
    if not x.numel() or not (target := target_of(x.device)):
        return None
    inputs: Any = [None if each is None else each.contiguous() for each in (x, rstd, mean, weight, dresidual)]
    chip = target.chip.name, target.multiprocessors
    call = NormBackwardCall(*inputs, [dy.contiguous()], *chip, x.dtype, None, dweight, dbias)  # type: ignore[call-arg]
    if not {each.dtype for each in (*inputs, dy) if each is not None} <= set(DTYPES):
        return None
    if (launch := _backward_launcher(target, call.plan())) is None:
        return None
    outputs = call.empty_outputs()
    with torch.cuda.device_of(x):
        launch(*call.launch_arguments(call, outputs, call.rows))
    return outputs["dx"], outputs.get("dweight"), outputs.get("dbias")


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ACCESS_BYTES == 0


def _in_rows(x: Tensor) -> tuple[Tensor, int]:
    """With the distance between its rows. It is copied only if they are not evenly spaced."""
    rows = x.reshape(-1, x.shape[-1])
    if rows.stride(1) != 1 or rows.data_ptr() != x.data_ptr():
        return rows.contiguous().view(x.shape), x.shape[-1]
    return x, rows.stride(0)


@functools.cache
def _launcher(
    device: torch.device, emulate: str | None, width: int, alignment: int, centered: bool, saves: bool, *dtypes: Any
) -> Launcher | None:
    x, residual, weight, bias = dtypes
    if not (target := _target(device, emulate)) or not set(filter(None, dtypes)) <= set(DTYPES):
        return None
    operands = x, x, residual, residual and x, weight, bias
    statistics: Any = {"save_rstd": saves, "save_mean": saves and centered}
    spec = RowSpec(width, *operands, centered, alignment=math.gcd(alignment, width), **statistics)
    if exceeded_limit(spec, target.chip) or (
        target.chip_to_run and first_build_problem([row_kernel(spec, target.chip)])
    ):
        return None
    return row_launcher(spec, target.chip_to_run)


@functools.cache
def _backward_launcher(target: Target, plan: BackwardPlan) -> Launcher | None:
    if exceeded_backward_limit(plan.spec, target.chip):
        return None
    if target.chip_to_run and first_build_problem(plan.kernels(target.chip)):
        return None
    return backward_launcher(plan, target.chip_to_run)
