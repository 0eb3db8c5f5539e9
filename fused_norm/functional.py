"""Kernels to call by hand, eagerly or in a compiled graph."""

import torch
from torch import Tensor

from fused_norm.eager import gemm
from fused_norm.eager.norm import norm
from fused_norm.eager.override import Override
from fused_norm.ops.add_norm_nvfp4 import BLOCK, add_norm_nvfp4
from fused_norm.ops.definition import publish


@publish
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    """RMSNorm over the last dimension. With `variance_size`, only that many of its first columns give the statistic."""
    return norm(x, None, weight, None, epsilon, False, variance_size)[0]


@publish
def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`rms_norm` of `x + x_residual`, and that sum, both in x's dtype. The inputs are left as they are."""
    return norm(x, x_residual, weight, None, epsilon, False, variance_size)


@publish
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """LayerNorm over the last dimension."""
    return norm(x, None, weight, bias, epsilon, True)[0]


@publish
def gemm_rms(
    a: Tensor, b: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For `h = a @ b + residual`: `h * weight`, `h`, and each row's `rstd` in fp32.

    The first times the last is RMSNorm's result, and `rstd` may as well be applied after the next GEMM.
    """
    return gemm.gemm_rms(a, b, residual, weight, epsilon)


@publish
def rms_final_reduce(partials: Tensor, scale: float, eps: float) -> Tensor:
    """`rsqrt(partials.sum(-1) * scale + eps)`."""
    return gemm.final_reduce(partials, scale, eps)


def override_aten() -> Override:
    """`nn.RMSNorm` runs our kernels on CUDA until the result's `remove()`, or until it is left as a context."""
    return Override()


def fused_add_rms_norm_quant(
    input: Tensor,
    residual: Tensor,
    gamma: Tensor,
    sf_scale: Tensor | None = None,
    use_rms_norm: bool = True,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises `input + residual` and quantizes it to NVFP4, with the layouts of TensorRT-LLM's op of this name.

    `input` and `residual` are fp16 or bf16 [M, N], with N a multiple of 16, and `gamma` is [N]. `sf_scale` is one
    float32, usually 448 * 6 / amax: a value is its code, times its block's scale, over `sf_scale`.
    `use_rms_norm=False` is LayerNorm without a bias.

    Returns the codes as int32 [M, N / 8], the sum, and the e4m3 block scales as flat uint8 in 128 x 4 tiles.
    """
    if input.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"input must be float16 or bfloat16, not {input.dtype}")
    if input.ndim != 2 or input.shape[1] == 0 or input.shape[1] % BLOCK:
        raise ValueError(f"input must be [M, N] with N a positive multiple of {BLOCK}, not {list(input.shape)}")
    _check_operand("residual", residual, input.dtype, input.device)
    _check_operand("gamma", gamma, input.dtype, input.device)
    if residual.shape != input.shape:
        raise ValueError(f"residual must have input's shape {list(input.shape)}, not {list(residual.shape)}")
    if gamma.shape != input.shape[1:]:
        raise ValueError(f"gamma must have shape [{input.shape[1]}], not {list(gamma.shape)}")
    if sf_scale is not None:
        _check_operand("sf_scale", sf_scale, torch.float32, input.device)
        if sf_scale.numel() != 1:
            raise ValueError(f"sf_scale must have one element, not shape {list(sf_scale.shape)}")
    h, codes, scales = add_norm_nvfp4(input, residual, gamma, sf_scale, use_rms_norm, eps)
    return codes, h, scales


def _check_operand(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        raise TypeError(f"{name} must be a {dtype} tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on input's device {device}, not {tensor.device}")
