"""Runs the row kernels on real tensors.

Host time is what counts here, so all that follows from widths and dtypes is worked out once, and nothing loops.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat, config, support
from fused_norm.kernels.rows.backward_config import choose_backward_config, exceeded_backward_limit
from fused_norm.kernels.rows.config import RowSpec, exceeded_limit
from fused_norm.kernels.units import DTYPES, FULL_ALIGNMENT
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.building import Kernel, build_problem_for
from fused_norm.ops.row_launcher import row_kernels, row_launcher
from fused_norm.ops.target import Target, find_target
from fused_norm.program.library import add_norm, norm_backward

log = logging.getLogger(__name__)

PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_FP32 = torch.float32


def are_plain(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are ordinary tensors on one device, and nothing is watching the ops that run on them."""
    if support.problem:
        support.warn()
        return False
    if type(x) not in PLAIN or x.is_nested or x.is_neg() or compat.is_intercepted():
        return False
    device = x.device
    for each in others:
        if each is not None and (type(each) not in PLAIN or each.device != device or each.is_neg()):
            return False
    return True


def are_plain_gradients(dy: Tensor, *others: Tensor | None) -> bool:
    """Autograd also passes zeros that have no memory, and batches of gradients."""
    if torch.compiler.is_compiling() or not are_plain(dy, *others):
        return False
    return not any(compat.lacks_own_memory(each) for each in (dy, *others) if each is not None)


def target_of(device: torch.device) -> Target | None:
    return _target(device, None if device.type == "cuda" else config.emulate)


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
    shape, dtype, index = tuple(x.shape), x.dtype, x.get_device() if x.is_cuda else -1
    if not (count := x.numel()):
        return None
    if index >= 0 and index != compat.current_device():
        with torch.cuda.device(index):
            return forward(x, residual, weight, bias, eps, centered, saves)
    width = x_stride = residual_stride = shape[-1]
    if not x.is_contiguous():
        x, x_stride = _in_rows(x)
    strides = dense_strides(shape)
    # Narrower accesses cost less than a copy. A vector is small, so the launcher copies that instead.
    steps = x.data_ptr() // dtype.itemsize | width | x_stride | FULL_ALIGNMENT
    if residual is not None:
        if not residual.is_contiguous():
            residual, residual_stride = _in_rows(residual)
        steps |= residual.data_ptr() // residual.itemsize | residual_stride
    prepared = forward_kernel(
        x.device,
        None if index >= 0 else config.emulate,
        width,
        steps & -steps,
        centered,
        saves,
        dtype,
        None if residual is None else residual.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
    )
    if prepared is None:
        return None
    launch, empty = prepared
    inputs: list[tuple[Any, ...]] = [(x, x_stride)]
    outputs = [y := empty(shape, strides, dtype)]
    h = rstd = mean = None
    if residual is not None:
        inputs.append((residual, residual_stride))
        outputs.append(h := empty(shape, strides, dtype))
    if weight is not None:
        inputs.append((weight if weight.is_contiguous() else weight.contiguous(),))
    if bias is not None:
        inputs.append((bias if bias.is_contiguous() else bias.contiguous(),))
    if saves:
        outputs.append(rstd := x.new_empty((*shape[:-1], 1), dtype=_FP32))
        if centered:
            outputs.append(mean := torch.empty_like(rstd))
    launch(inputs, outputs, count // width, 1, (eps,))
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
    width, index = x.shape[-1], x.get_device() if x.is_cuda else -1
    if not (count := x.numel()):
        return None
    if index >= 0 and index != compat.current_device():
        with torch.cuda.device(index):
            return backward(x, rstd, mean, weight, dy, dresidual, dweight, dbias)
    prepared = _backward_kernel(
        x.device,
        None if index >= 0 else config.emulate,
        width,
        mean is not None,
        x.dtype,
        dy.dtype,
        None if dresidual is None else dresidual.dtype,
        None if weight is None else weight.dtype,
        dweight,
        dbias,
    )
    if prepared is None:
        return None
    (launch, empty, scratch), x = prepared, x.contiguous()
    inputs = [
        (x, width),
        (dy.contiguous(), width),
        *((each.contiguous(), 1) for each in (rstd, mean) if each is not None),
        *([] if weight is None else [(weight.contiguous(),)]),
        *([] if dresidual is None else [(dresidual.contiguous(), width)]),
    ]
    dx = empty(shape := tuple(x.shape), dense_strides(shape), x.dtype)
    totals = [empty((width,), (1,), dtype) for dtype in (dweight, dbias) if dtype]
    launch(inputs, [dx, *totals, empty((scratch,), (1,), _FP32)] if totals else [dx], count // width, 1, ())
    return dx, totals[0] if dweight else None, totals[-1] if dbias else None


def _in_rows(x: Tensor) -> tuple[Tensor, int]:
    """With the distance between its rows. It is copied only if they are not evenly spaced."""
    rows = x.reshape(-1, x.shape[-1])
    if rows.stride(1) != 1 or rows.data_ptr() != x.data_ptr():
        return rows.contiguous().view(x.shape), x.shape[-1]
    return x, rows.stride(0)


@functools.lru_cache(maxsize=256)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A contiguous tensor's own may be anything where its size is one."""
    return tuple(compat.contiguous_strides(shape))


@functools.cache
def _target(device: torch.device, emulate: str | None) -> Target | None:
    if support.problem:
        support.warn()
        return None
    if isinstance(target := find_target(device, emulate), Target):
        return target
    if device.type == "cuda":
        _warn(target)
    return None


def can_build(target: Target, kernels: Iterable[Kernel]) -> bool:
    if problem := build_problem_for(target, kernels):
        _warn(problem)
    return not problem


def _warn(problem: str) -> None:
    log.warning("an eager call runs without its kernel, because %s", problem)


@functools.cache
def forward_kernel(
    device: torch.device, emulate: str | None, width: int, alignment: int, centered: bool, saves: bool, *dtypes: Any
) -> tuple[Callable[..., None], Callable[..., Tensor]] | None:
    x, residual, *_ = dtypes
    if not (target := _target(device, emulate)) or not set(filter(None, dtypes)) <= set(DTYPES):
        return None
    statistics = ("rstd", "mean")[: saves * (1 + centered)]
    program = add_norm(*dtypes, y=x, h=residual and x, centered=centered, saves=statistics)
    spec = RowSpec(width, program, math.gcd(alignment, width))
    if exceeded_limit(spec, target.chip):
        return None
    if not can_build(target, row_kernels(spec, target.chip)):
        return None
    return row_launcher(spec, target.chip_to_run), compat.allocator(device)


@functools.cache
def _backward_kernel(
    device: torch.device, emulate: str | None, width: int, centered: bool, *dtypes: Any
) -> tuple[Callable[..., None], Callable[..., Tensor], int] | None:
    """With the size of its scratch buffer."""
    if not (target := _target(device, emulate)) or not set(filter(None, dtypes)) <= set(DTYPES):
        return None
    spec = RowSpec(width, norm_backward(*dtypes, centered), math.gcd(FULL_ALIGNMENT, width))
    if exceeded_backward_limit(spec, target.chip):
        return None
    launch_config = choose_backward_config(spec, target.chip)
    plan = BackwardPlan(spec, launch_config, launch_config.workers(target.multiprocessors))
    if not can_build(target, plan.kernels(target.chip)):
        return None
    scratch = len(spec.program.totals) * plan.most_workers * width
    return backward_launcher(plan, target.chip_to_run), compat.allocator(device), scratch
