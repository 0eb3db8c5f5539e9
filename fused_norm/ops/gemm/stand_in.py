"""`fused_norm::_quantized_mm` stands for a quantized product while the rules run. It is never lowered."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.ops.definition import define_as


class QuantizedMm(NamedTuple):
    """Its operands are laid out as `Quantization` says, but for the weight, which is transposed as `mm` takes it."""

    a: Any
    weight: Any
    scales: Sequence[Any]  # the weight's, then those of any codes in `a`
    bias: Any
    quantization: str
    dtype: torch.dtype
    others: Sequence[Any]  # what the original steps read, besides `a`
    sizes: Sequence[Any]  # likewise


def _quantized_mm(
    a: Tensor,
    weight: Tensor,
    scales: list[Tensor],
    bias: Tensor | None,
    quantization: str,
    dtype: torch.dtype,
    others: list[Tensor],
    sizes: list[int],
) -> Tensor:
    columns = weight.shape[1] * Quantization.from_text(quantization).columns_per_row
    return a.new_empty((a.shape[0], columns), dtype=dtype)


quantized_mm = define_as(_quantized_mm, "Meta")
