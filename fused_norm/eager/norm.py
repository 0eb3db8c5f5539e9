"""[add ->] norm over the last dimension: by the kernels where they apply, or else in ATen's ops.

Those are also what a compiler traces, so there the norm is recognised and fused like any other.
"""

from typing import Any

import torch
from torch import Tensor

from fused_norm.eager import aiter_norm, rows, shortcut


def norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool = False,
    variance_size: int | None = None,
) -> tuple[Tensor, Any]:
    """y, and the sum if there is a residual."""
    if not torch.compiler.is_compiling() and isinstance(eps, (float, int)):
        if variance_size is None and (results := shortcut.take(x, residual, weight, bias, eps, centered)):
            return results
        if rows.are_plain(x, residual, weight, bias) and _fit(x, residual, weight, bias, variance_size):
            tensors = (each for each in (x, residual, weight, bias) if each is not None)
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                if rows.target_of(x.device):
                    return _Norm.apply(x, residual, weight, bias, eps, centered)
            elif bias is None and not centered and (results := aiter_norm.forward(x, residual, weight, eps, reference)):
                return results
            elif outputs := rows.forward(x, residual, weight, bias, eps, centered):
                if variance_size is None:
                    shortcut.remember(x, residual, weight, bias, centered)
                return outputs[:2]
    return reference(x, residual, weight, bias, eps, centered, variance_size)


def _fit(x: Tensor, residual: Any, weight: Any, bias: Any, variance_size: int | None) -> bool:
    shape, last = x.shape, x.shape[-1:]
    rows_fit = (residual is None or residual.shape == shape) and (variance_size is None or (variance_size,) == last)
    return (
        bool(shape) and rows_fit and (weight is None or weight.shape == last) and (bias is None or bias.shape == last)
    )


def reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    variance_size: int | None = None,
) -> tuple[Tensor, Any]:
    """Like the kernel, it rounds only what it returns."""
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, not {x.dtype}")
    if variance_size is not None and not 0 < variance_size <= x.shape[-1]:
        raise ValueError(f"variance_size must be from 1 to the width {x.shape[-1]}, not {variance_size}")
    h = x.to(torch.promote_types(x.dtype, torch.float32))
    h = h if residual is None else h + residual.to(h.dtype)
    if centered:  # a plain mean would lose the digits of a row far from zero
        variance, mean = torch.var_mean(h, -1, correction=0, keepdim=True)
        y = (h - mean) * torch.rsqrt(variance + eps)
    else:
        measured = h if variance_size is None else h[..., :variance_size]
        y = h * torch.rsqrt(measured.pow(2).mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y.to(x.dtype).contiguous(), None if residual is None else h.to(x.dtype).contiguous()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, centered: bool) -> Any:
        results = rows.forward(x, residual, weight, bias, eps, centered, saves=True)
        y, h, rstd, mean = results or (*reference(x, residual, weight, bias, eps, centered), None, None)
        context.save_for_backward(x if h is None else h, weight, bias, rstd, mean)
        context.options = eps, centered
        context.set_materialize_grads(False)
        return y, h

    @staticmethod
    def backward(context: Any, dy: Tensor | None, dh: Tensor | None) -> Any:
        h, weight, bias, rstd, mean = context.saved_tensors
        needs_x, needs_residual, *needs_vectors = context.needs_input_grad[:4]
        gradients: Any = (dh, None, None) if dy is None else None
        if dy is not None and rstd is not None and not torch.is_grad_enabled() and rows.are_plain_gradients(dy, dh):
            dtypes = (
                vector.dtype if needed else None for vector, needed in zip((weight, bias), needs_vectors, strict=True)
            )
            gradients = rows.backward(h, rstd, mean, weight, dy, dh, *dtypes)
        dx, dweight, dbias = gradients or _reference_gradients(h, weight, bias, dy, dh, *context.options)
        return dx if needs_x else None, dx if needs_residual else None, dweight, dbias, None, None


def _reference_gradients(h: Tensor, weight: Any, bias: Any, dy: Any, dh: Any, eps: float, centered: bool) -> Any:
    """In differentiable ops, for a second derivative or where there is no kernel."""
    wide = torch.promote_types(h.dtype, torch.float32)
    n, dy = h.to(wide), dy.to(wide)
    n = n - torch.var_mean(n, -1, correction=0, keepdim=True)[1] if centered else n
    rstd = torch.rsqrt(n.pow(2).mean(-1, keepdim=True) + eps)
    n, g = n * rstd, dy if weight is None else dy * weight
    dx = rstd * (g - n * (g * n).mean(-1, keepdim=True) - (g.mean(-1, keepdim=True) if centered else 0))
    totals = (
        None if vector is None else terms.sum_to_size(vector.shape) for vector, terms in ((weight, dy * n), (bias, dy))
    )
    return dx if dh is None else dx + dh, *totals
