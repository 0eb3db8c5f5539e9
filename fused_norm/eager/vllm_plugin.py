"""Registers the provider "fused_norm" for vLLM's norm ops. vLLM calls `register` through an entry point."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fused_norm.eager import rows
from fused_norm.eager.norm import norm
from fused_norm.kernels.cache import source_digest
from fused_norm.kernels.row_config import DTYPES, WIDEST_IN_REGISTERS
from fused_norm.ops.row_norm import row_norm
from fused_norm.ops.shapes import same_shape

_PROVIDER = "fused_norm"


def register() -> None:
    """It may be called several times in a process. It starts no CUDA, since vLLM forks afterwards."""
    if not importlib.util.find_spec("vllm.ir"):  # a vLLM from before its IR
        return
    from vllm.ir import ops

    supported = torch.version.cuda is not None and importlib.util.find_spec("cutlass") is not None
    for op, function, supports_args in [
        (ops.rms_norm, rms_norm, _supports_rms_norm),
        (ops.fused_add_rms_norm, fused_add_rms_norm, _supports),
    ]:
        if _PROVIDER not in op.impls:
            provider = op.register_impl(_PROVIDER, supported=supported, supports_args=supports_args)(function)
            # vLLM's compile cache would look at this file alone, but its generated code calls into all the package.
            provider.uuid = lambda: source_digest(Path(__file__).parents[1])


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return _run(x, None, weight, epsilon)[0]


def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    y, h = _run(x, x_residual, weight, epsilon)
    return y, h


def _run(x: Tensor, residual: Tensor | None, weight: Tensor | None, epsilon: float) -> Any:
    """vLLM compiles without our pass, so where it traces this it gets the op that the pass would have left."""
    if not torch.compiler.is_compiling() and rows.are_plain(x, residual, weight):
        return norm(x, residual, weight, None, epsilon)
    return row_norm(x, residual, weight, None, x.dtype, epsilon, None if residual is None else x.dtype)


def _supports_rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return _supports(x, None, weight, epsilon, variance_size)


def _supports(
    x: Tensor, x_residual: Tensor | None, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if variance_size is not None or not x.ndim or type(width := x.shape[-1]) is not int or not width:
        return False
    for tensor, shape in (x, x.shape), (x_residual, x.shape), (weight, x.shape[-1:]):
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES or tensor.device != x.device or not same_shape(tensor.shape, shape):
            return False
        if not (tensor.is_contiguous() or (tensor.ndim == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= width)):
            return False
    return (target := rows.target_of(x.device)) is not None and width <= WIDEST_IN_REGISTERS * target.chip.max_cluster
