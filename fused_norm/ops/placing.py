"""Two ops that only say where tensors are to lie. They exist only between our pass and our lowering."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_norm.ops.definition import define_as


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Our kernels write their parts in place."""
    return torch.cat(list(parts), dim).contiguous()


def _stored(x: Tensor) -> Tensor:
    """Inductor stores it contiguously, unless it already lies so."""
    return x.clone(memory_format=torch.contiguous_format)


cat_in_place, stored = (define_as(function, "CompositeExplicitAutograd") for function in (_cat, _stored))
