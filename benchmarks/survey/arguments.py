"""Tensors that are described once, and made on whichever device a stage needs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class Described:
    shape: tuple[int, ...]
    dtype: torch.dtype
    value: Any = 0  # a number, or nested lists of them that broadcast to the shape

    def on(self, device: str) -> torch.Tensor:
        values = torch.tensor(self.value, dtype=self.dtype, device=device)
        return torch.empty(self.shape, dtype=self.dtype, device=device).copy_(values)


def floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Described:
    return Described(shape, dtype)


def integers(*shape: int, value: Any = 0) -> Described:
    return Described(shape, torch.long, value)


def mask(*shape: int, value: Any = True) -> Described:
    return Described(shape, torch.bool, value)


def span(start: int, stop: int) -> Described:
    return integers(stop - start, value=list(range(start, stop)))


def made_on(device: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Described, lambda described: described.on(device), arguments)
