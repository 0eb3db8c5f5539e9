"""The two stages of a norm inside GEMMs, called by hand: by the kernels where they apply, or else in ATen's ops."""

import functools
from typing import Any

import torch
from torch import Tensor

from fused_norm import config
from fused_norm.eager import rows
from fused_norm.kernels.gemm.spec import GEMM_DTYPES, MOST_ROWS, VECTOR, GemmSpec
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.direct import Launcher
from fused_norm.ops.gemm.launchers import FinalReduce, OurGemm
from fused_norm.ops.plan import Work
from fused_norm.ops.target import Target
from fused_norm.planning.costs import Costs
from fused_norm.program.ir import Program
from fused_norm.program.library import add_norm
from fused_norm.program.parts import deferred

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
        if launch := target.chip.has_wgmma and _launcher(target, OurGemm(spec, tiling)):
            scaled, h = (a.new_empty(len(a), len(weight)) for _ in range(2))
            partials = a.new_empty(len(a), *tiling.column_tiles(spec), dtype=torch.float32)
            added = [] if residual is None else [(residual, residual.stride(0))]
            inputs = (a, a.stride(0)), (b, b.stride(int(spec.k_major))), *added, (weight,)
            with torch.cuda.device_of(a):
                launch(inputs, (h, partials, scaled), len(a), 1, (0.0, 1.0, 1.0, 1.0, 0.0))
            return scaled, h, final_reduce(partials, 1 / len(weight), eps)
    product = a @ b
    wide = product.to(torch.promote_types(product.dtype, torch.float32))
    wide = wide if residual is None else wide + residual
    rstd = torch.rsqrt(wide.pow(2).mean(-1) + eps)
    return (wide * weight).to(product.dtype), product if residual is None else wide.to(product.dtype), rstd


def final_reduce(partials: Tensor, scale: float, eps: float) -> Tensor:
    target = _target_for(partials, scalars=[scale, eps])
    fits = target and partials.dtype == torch.float32 and partials.ndim and partials.numel()
    if (
        fits
        and (count := partials.shape[-1]) <= _MOST_PARTIALS
        and (launch := _launcher(target, FinalReduce(count, False)))
    ):
        flat, rstd = partials.reshape(-1, partials.shape[-1]).contiguous(), partials.new_empty(partials.shape[:-1])
        with torch.cuda.device_of(partials):
            launch([(flat,)], [rstd], len(flat), 1, (scale, eps))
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
    (k, n), added = b.shape, [] if residual is None else [residual]
    if a.shape[1] != k or weight.shape != (n,) or any(each.shape != (len(a), n) for each in added):
        return None
    matrices = a, b.T if b.stride(0) == 1 else b, *added
    if not b.numel() or (k | n) % VECTOR or any(each.stride(0) < each.shape[1] for each in matrices):
        return None
    if any(each.stride(-1) != 1 or each.dtype not in DTYPES for each in (*matrices, weight)):
        return None
    epilogue = _epilogue(a.dtype, None if residual is None else residual.dtype, weight.dtype)
    return GemmSpec(a.dtype, k, (n,), epilogue, k_major=b.stride(0) == 1)


@functools.cache
def _epilogue(dtype: torch.dtype, residual: torch.dtype | None, weight: torch.dtype) -> Program:
    """It stores h, the sums of its squares, and h * weight."""
    part = deferred(add_norm(dtype, residual, weight, y=dtype, h=dtype))
    assert part is not None
    return part.program


@functools.cache
def _launcher(target: Target, work: Work) -> Launcher | None:
    if not rows.can_build(target, list(work.kernels(target.chip))):
        return None
    return work.launcher(None if target.emulated else target.chip)
