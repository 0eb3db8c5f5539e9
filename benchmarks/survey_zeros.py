"""Runs a model from the meta device on zeros, with no matrix products and next to no memory for its weights."""

import copy
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_PRODUCTS = aten.mm, aten.addmm, aten.bmm, aten._grouped_mm


def untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """NumPy's zeros take no memory until they are written."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    memory = torch.from_numpy(numpy.zeros(like.untyped_storage().nbytes(), numpy.uint8))
    return torch.empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, like.stride())


def copy_with(model: nn.Module, make: Any) -> nn.Module:
    """A copy that holds `make(tensor)` for each of the model's tensors."""
    attributes = [each for module in model.modules() for each in vars(module).values() if torch.is_tensor(each)]
    memo = {id(each): make(each) for each in (*model.buffers(), *attributes)}
    memo |= {id(each): nn.Parameter(make(each), requires_grad=False) for each in model.parameters()}
    return copy.deepcopy(model, memo)


class SkipProducts(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) not in _PRODUCTS:
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs or {}))
        return untouched_zeros(func(*args, **kwargs))
