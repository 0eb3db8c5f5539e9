"""`fused_norm::_add_norm_nvfp4`, the op behind `fused_add_rms_norm_quant`."""

import functools
import logging
import math
from typing import Any

import torch
from torch import Tensor

from fused_norm import support
from fused_norm.kernels.rows.config import RowSpec, exceeded_limit
from fused_norm.ops.direct import Launcher
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.ops.target import find_target
from fused_norm.program.library import add_norm
from fused_norm.program.recipe import AMAX, E4M3, Encoding, Recipe, Term, name_of, swizzled_shape

log = logging.getLogger(__name__)

BLOCK = 16


def _recipe(precision: str, has_global_scale: bool) -> Recipe:
    """scale = e4m3(g * amax / 6), with no floor; codes = e2m1(y * g / scale), or zeros where the scale is zero."""

    def fp32(operation: str, *arguments: Any) -> Term:
        return operation, "float32", *arguments

    global_scale = fp32("input", 0) if has_global_scale else fp32("constant", 1.0)
    scale = "cast", E4M3, fp32("mul", global_scale, fp32("div", AMAX, 6.0))
    step = fp32("mul", fp32("cast", scale), fp32("reciprocal", global_scale))
    factor = fp32("where", ("eq", "bool", step, 0.0), fp32("constant", 0.0), fp32("reciprocal", step))
    return Recipe(precision, BLOCK, factor, False, Encoding("e2m1"), ((scale, "swizzled"),))


@functools.cache
def _launcher(width: int, dtype: torch.dtype, centered: bool, has_global_scale: bool, device: torch.device) -> Launcher:
    recipe = _recipe(name_of(dtype), has_global_scale)
    spec = RowSpec(width, add_norm(dtype, dtype, dtype, h=dtype, centered=centered, recipe=recipe))
    if support.problem:
        support.warn()
        return row_launcher(spec, None)
    target = find_target(device, emulate=None)
    problem = target if isinstance(target, str) else exceeded_limit(spec, target.chip)
    if problem and device.type == "cuda":
        log.warning("fused_add_rms_norm_quant runs its much slower reference: %s", problem)
    return row_launcher(spec, None if problem or isinstance(target, str) else target.chip.name)


def _empty_outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    scales = x.new_empty(math.prod(swizzled_shape(rows, width // BLOCK)), dtype=torch.uint8)
    return x.new_empty((rows, width)), x.new_empty((rows, width // 8), dtype=torch.int32), scales


@torch.library.custom_op("fused_norm::_add_norm_nvfp4", mutates_args=())
def add_norm_nvfp4(
    x: Tensor, residual: Tensor, gamma: Tensor, global_scale: Tensor | None, is_rms: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    h, codes, scales = _empty_outputs(x)
    x, residual, gamma = (each if each.stride(-1) == 1 else each.contiguous() for each in (x, residual, gamma))
    rows, width = x.shape
    inputs = [(x, x.stride(0)), (residual, residual.stride(0)), (gamma,)]
    outputs = h, codes.view(torch.uint8), scales.view(torch.float8_e4m3fn)
    with torch.cuda.device_of(x):
        launch = _launcher(width, x.dtype, not is_rms, global_scale is not None, x.device)
        launch(inputs if global_scale is None else [*inputs, (global_scale,)], outputs, rows, 1, (eps,))
    return h, codes, scales


def _backward(context: Any, h: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor | None, ...]:
    """Only the sum has a gradient."""
    return h, h, None, None, None, None


add_norm_nvfp4.register_fake(_empty_outputs)
add_norm_nvfp4.register_autograd(_backward)
