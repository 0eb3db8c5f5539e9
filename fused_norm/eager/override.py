"""Puts our kernels in the place of ATen's CUDA kernels for RMSNorm and its backward."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fused_norm import compat, config, support
from fused_norm.eager import rows
from fused_norm.kernels.units import ACCESS_BYTES

# With fewer elements, what the GPU saves does not make up for a kernel that is called through Python.
_FEWEST_ELEMENTS = 2**25
_FEWEST_BACKWARD_ELEMENTS = 2**26  # from autograd's thread such a call costs far more
_DEFAULT_EPS = torch.finfo(torch.float32).eps  # ATen takes it from the dtype that it sums in


def forward(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    """Like `aten._fused_rms_norm`, or `None` to leave the call, and any error, to the kernel before."""
    if not _is_ours(x, shape, weight, _FEWEST_ELEMENTS):
        return None
    eps, vector = _DEFAULT_EPS if eps is None else eps, None if weight is None else weight.flatten()
    if not (results := rows.forward(x.flatten(-len(shape)), None, vector, None, eps, saves=True)):
        return None
    y, _, rstd, _ = results
    return compat.reshaped(y, x.shape), compat.reshaped(rstd, (*x.shape[: -len(shape)], *[1] * len(shape)))


def backward(
    dy: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Sequence[bool]
) -> Any:
    """Like `aten._fused_rms_norm_backward`, or `None`. Ours always computes dx, and would copy what is misaligned."""
    if not wanted[0] or not _is_ours(x, shape, weight, _FEWEST_BACKWARD_ELEMENTS) or (wanted[1] and weight is None):
        return None
    is_like_x = (dy.shape, dy.dtype, dy.device) == (x.shape, x.dtype, x.device)
    if not is_like_x or (rstd.dtype, rstd.device) != (torch.float32, x.device):
        return None
    if rstd.numel() * math.prod(shape) != x.numel() or (x.data_ptr() | dy.data_ptr()) % ACCESS_BYTES:
        return None
    flat_x, flat_dy = x.flatten(-len(shape)), dy.flatten(-len(shape))
    vector = None if weight is None else weight.flatten()
    if not (results := rows.backward(flat_x, rstd, None, vector, flat_dy, dweight=x.dtype if wanted[1] else None)):
        return None
    dx, dweight, _ = results
    return compat.reshaped(dx, x.shape), compat.reshaped(dweight, shape) if wanted[1] else None


def _is_ours(x: Tensor, shape: Sequence[int], weight: Tensor | None, fewest_elements: int) -> bool:
    if x.numel() < fewest_elements and not (config.force and x.numel()):
        return False
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        return False
    return weight is None or (weight.shape, weight.dtype, weight.device) == (tuple(shape), x.dtype, x.device)


class Override:
    """In force from its creation until `remove`, or the end of a `with` block. Several may overlap."""

    _lock = threading.Lock()
    _active: set["Override"] = set()  # noqa: RUF012
    _library: torch.library.Library | None = None

    def __init__(self) -> None:
        with self._lock:
            if support.problem:
                support.warn()
            elif not self._active and torch.version.cuda:
                Override._library = _register({"_fused_rms_norm": forward, "_fused_rms_norm_backward": backward})
            self._active.add(self)

    def remove(self) -> None:
        with self._lock:
            self._active.discard(self)
            if not self._active and Override._library:
                compat.unregister(Override._library)
                Override._library = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _register(kernels: dict[str, Callable[..., Any]]) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")

    def register(name: str, ours: Callable[..., Any]) -> None:
        previous = torch.library.get_kernel(f"aten::{name}", "CUDA")

        @torch.compiler.disable  # it may be called from a compiled function that has fallen back to eager
        def kernel(keys: Any, *args: Any) -> Any:
            return ours(*args) or previous.call_boxed(keys, *args)

        library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, ours in kernels.items():
            register(name, ours)
    return library
