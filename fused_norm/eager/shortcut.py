"""Skips the checks of an eager norm whose operands are like those of an earlier call: one guard stands for them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat, config
from fused_norm.eager import rows
from fused_norm.kernels.units import ACCESS_BYTES, FULL_ALIGNMENT

_MOST_KEYS = 4096
_MOST_A_KEY = 4  # each that fails costs time, and making one costs more than the checks

_shortcuts: dict[tuple[Any, ...], list[Callable[..., Any]]] = {}


def take(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float, centered: bool) -> tuple[Tensor, Any] | None:
    """y and h, or `None` for a call that needs the checks."""
    if not _shortcuts or type(x) not in rows.PLAIN or x.is_nested or compat.is_intercepted():
        return None
    for shortcut in _shortcuts.get(_key(x, residual, weight, bias, centered), ()):
        if results := shortcut(x, residual, weight, bias, eps):
            return results
    return None


def remember(x: Tensor, residual: Any, weight: Any, bias: Any, centered: bool) -> None:
    """After a call that passed the checks, ran the kernel and needed no gradient."""
    if len(_shortcuts) >= _MOST_KEYS:
        _shortcuts.clear()
    known = _shortcuts.setdefault(_key(x, residual, weight, bias, centered), [])
    if len(known) < _MOST_A_KEY and (shortcut := _make(x, residual, weight, bias, centered)):
        known.append(shortcut)


def _make(x: Tensor, residual: Any, weight: Any, bias: Any, centered: bool) -> Callable[..., Any] | None:
    tensors = [each for each in (x, residual, weight, bias) if each is not None]
    if len(set(map(id, tensors))) < len(tensors):  # the guard never passes a tensor twice
        return None
    if not all(each.is_contiguous() and each.data_ptr() % ACCESS_BYTES == 0 for each in tensors):
        return None
    shape, dtype, device, index = tuple(x.shape), x.dtype, x.device, x.get_device()
    strides, width, count = rows.dense_strides(shape), shape[-1], x.numel() // shape[-1]
    dtypes = (None if each is None else each.dtype for each in (x, residual, weight, bias))
    emulate = None if x.is_cuda else config.emulate
    if not (prepared := rows.forward_kernel(device, emulate, width, FULL_ALIGNMENT, centered, False, *dtypes)):
        return None
    (launch, empty), are_alike = prepared, compat.guard_on(tensors)
    could_need_gradients = any(each.requires_grad for each in tensors)

    def shortcut(x: Tensor, residual: Any, weight: Any, bias: Any, eps: float) -> Any:
        operands = [x]
        inputs: list[Any] = [(x, width)]
        for each in residual, weight, bias:
            if each is not None:
                if each.is_nested:  # the guard would end the process
                    return None
                operands.append(each)
                inputs.append((each, width) if len(inputs) == 1 and residual is not None else (each,))
        if not are_alike(*operands) or (could_need_gradients and torch.is_grad_enabled()):
            return None
        if (x.data_ptr() | (0 if residual is None else residual.data_ptr())) % ACCESS_BYTES:
            return None
        if index >= 0 and index != compat.current_device():
            return None
        y, h = empty(shape, strides, dtype), None if residual is None else empty(shape, strides, dtype)
        launch(inputs, (y, h), count, 1, (eps,))
        return y, h

    return shortcut


def _key(x: Tensor, residual: Any, weight: Any, bias: Any, centered: bool) -> tuple[Any, ...]:
    return x.shape, x.dtype, type(residual), type(weight), type(bias), centered, x.is_cuda or config.emulate
