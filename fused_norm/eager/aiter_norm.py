"""The callable RMSNorms on ROCm: by AITER, for each kind of call where it has proved right and no slower."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat, config
from fused_norm.compat.settings import forbids_timing
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.ops import aiter_target
from fused_norm.ops.aiter_launcher import MOST_ROWS, call_aiter, exceeded_aiter_limit

_has_passed: dict[tuple[Any, ...], bool] = {}


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, reference: Callable[..., Any]
) -> tuple[Tensor, Any] | None:
    """y and h, or `None` where AITER is not used. The operands' shapes must agree."""
    if not aiter_target.is_rocm(x.device):
        return None
    if weight is None or not x.numel() or config.batch_invariant or forbids_timing():
        return None
    width, operands = x.shape[-1], [each for each in (x, residual, weight) if each is not None]
    if exceeded_aiter_limit(width, {each.dtype for each in operands}, residual is not None):
        return None
    if x.numel() > MOST_ROWS * width or any(
        not each.is_contiguous() or each.data_ptr() % ACCESS_BYTES for each in operands
    ):
        return None
    terms = [each.as_strided((x.numel() // width, width), (width, 1)) for each in operands[:-1]]
    with torch.cuda.device_of(x):
        if not _passes(terms, weight, reference):
            return None
        y, *total = (compat.reshaped(each, x.shape) for each in call_aiter(terms, weight, float(eps)))
    return y, total[0] if total else None


def _passes(terms: Sequence[Tensor], weight: Tensor, reference: Callable[..., Any]) -> bool:
    def plain(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
        return reference(x, residual, weight, None, eps, False)

    (rows, width), device = terms[0].shape, weight.device
    kind = device, weight.dtype, width, len(terms), rows.bit_length()
    if kind not in _has_passed:
        # A capture can neither time nor let AITER build and load its code.
        if torch.cuda.is_current_stream_capturing():
            return False
        # It brings in the planner, which a PyTorch that we do not support may fail to import.
        from fused_norm.tuning.aiter_costs import EagerAiterCosts

        target = aiter_target.find(device)
        _has_passed[kind] = target is not None and not EagerAiterCosts(target, terms, weight, plain).refute_call()
    return _has_passed[kind]
