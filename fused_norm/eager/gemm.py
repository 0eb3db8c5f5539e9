"""The two stages of a norm inside GEMMs, called by hand: by the kernels where they apply, or else in ATen's ops."""

import functools
from typing import Any

import torch
from torch import Tensor

from fused_norm import config
from fused_norm.eager import rows
from fused_norm.kernels.gemm.config import GEMM_DTYPES, MOST_ROWS, VECTOR, GemmConfig, GemmSpec
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.gemm_launcher import GemmOperands, gemm_kernel, gemm_launcher
from fused_norm.ops.gemm_norm_launcher import final_reduce_kernel, final_reduce_launcher
from fused_norm.ops.row_launcher import Launcher
from fused_norm.ops.target import Target
from fused_norm.planning.costs import Costs

_MOST_PARTIALS = 256  # the final reduce is unrolled


def gemm_rms(
    a: Tensor, b: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if not a.is_floating_point():
        raise TypeError(f"a must be a floating-point tensor, not {a.dtype}")
    target = _target_for(a, b, residual, weight, scalars=[eps])
    # The squares are summed by tile, and the tiles depend on the row count.
    if target and not config.batch_invariant and (spec := _spec(a, b, residual, weight)):
        tiling = Costs().fastest(spec, len(a))
        if launch := _gemm(target, spec, tiling):
            scaled, h = (a.new_empty(len(a), len(weight)) for _ in range(2))
            partials = a.new_empty(len(a), *tiling.column_tiles(spec), dtype=torch.float32)
            with torch.cuda.device_of(a):
                launch(GemmOperands(a, [b], (), [h], residual, weight, scaled, partials))
            return scaled, h, final_reduce(partials, 1 / len(weight), eps)
    product = a @ b
    wide = product.to(torch.promote_types(product.dtype, torch.float32))
    wide = wide if residual is None else wide + residual
    rstd = torch.rsqrt(wide.pow(2).mean(-1) + eps)
    return (wide * weight).to(product.dtype), product if residual is None else wide.to(product.dtype), rstd


def final_reduce(partials: Tensor, scale: float, eps: float) -> Tensor:
    target = _target_for(partials, scalars=[scale, eps])
    fits = target and partials.dtype == torch.float32 and partials.ndim and partials.numel()
    if fits and (launch := _final_reduce(target, partials.shape[-1])):
        flat, rstd = partials.reshape(-1, partials.shape[-1]).contiguous(), partials.new_empty(partials.shape[:-1])
        with torch.cuda.device_of(partials):
            launch(flat, rstd.view(-1, 1), scale, eps)
        return rstd
    return torch.rsqrt(partials.sum(-1) * scale + eps)


def _target_for(first: Tensor, *others: Tensor | None, scalars: list[Any]) -> Target | None:
    """The kernels have no backward, and know nothing of autocast."""
    if torch.compiler.is_compiling() or not rows.are_plain(first, *others):
        return None
    if not all(isinstance(each, float | int) for each in scalars):
        return None
    needs_grad = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (first, *others))
    target = None if needs_grad else rows.target_of(first.device)
    return None if target is None or torch.is_autocast_enabled(first.device.type) else target


def _spec(a: Tensor, b: Tensor, residual: Tensor | None, weight: Tensor) -> GemmSpec | None:
    if not (a.ndim == b.ndim == 2 and a.dtype == b.dtype in GEMM_DTYPES and 0 < len(a) < MOST_ROWS):
        return None
    (depth, width), added = b.shape, [] if residual is None else [residual]
    if a.shape[1] != depth or weight.shape != (width,) or any(each.shape != (len(a), width) for each in added):
        return None
    matrices = a, b.T if b.stride(0) == 1 else b, *added
    if not b.numel() or (depth | width) % VECTOR or any(each.stride(0) < each.shape[1] for each in matrices):
        return None
    if any(each.stride(-1) != 1 or each.dtype not in DTYPES for each in (*matrices, weight)):
        return None
    parts: Any = {"residual": None if residual is None else residual.dtype, "gamma": weight.dtype, "output": a.dtype}
    return GemmSpec(a.dtype, depth, (width,), b.stride(0) == 1, sums_squares=True, stores_scaled=True, **parts)


@functools.cache
def _gemm(target: Target, spec: GemmSpec, tiling: GemmConfig) -> Launcher | None:
    if not target.chip.has_wgmma or not rows.can_build(target, [gemm_kernel(spec, tiling, target.chip)]):
        return None
    return gemm_launcher(spec, tiling, None if target.emulated else target.chip)


@functools.cache
def _final_reduce(target: Target, count: int) -> Launcher | None:
    kernel = final_reduce_kernel(count, False, target.chip)
    if count > _MOST_PARTIALS or not rows.can_build(target, [kernel]):
        return None
    return final_reduce_launcher(count, False, None if target.emulated else target.chip)
