"""`fused_norm::_cat`: a `cat` whose parts our kernels write in place. It exists only between our pass and lowering."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fused_norm.ops.definition import define_as


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(list(parts), dim)


cat_in_place = define_as(_cat, "CompositeExplicitAutograd")
