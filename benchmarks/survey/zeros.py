"""Runs a model from the meta device on zeros, with no heavy arithmetic and next to no memory for its weights."""

import copy
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm, aten.convolution}
_PRODUCTS |= {aten._scaled_dot_product_flash_attention_for_cpu}
_ROW_BY_ROW = {aten._to_copy, aten.cat, aten.stack, aten.mean, aten.native_layer_norm, aten._softmax}
_BULK = 1 << 22


def untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """NumPy's zeros take no memory until they are written."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    memory = torch.from_numpy(numpy.zeros(like.untyped_storage().nbytes(), numpy.uint8))
    return torch.empty(0, dtype=like.dtype).set_(memory.untyped_storage(), 0, like.shape, like.stride())


def copy_with(model: nn.Module, make: Any) -> nn.Module:
    """A copy that holds `make(tensor)` for each of the model's tensors."""
    attributes = filter(torch.is_tensor, tree_leaves([[*vars(module).values()] for module in model.modules()]))
    memo = {id(each): make(each) for each in attributes if not isinstance(each, nn.Parameter)}
    memo |= {id(each): nn.Parameter(make(each), requires_grad=False) for each in model.parameters()}
    return copy.deepcopy(model, memo)


def _is_bulk_arithmetic(func: Any, args: Any) -> bool:
    """On activations, whose values no model branches on. A router's scores are smaller."""
    if not isinstance(func, torch._ops.OpOverload) or func._schema.is_mutable:
        return False
    return (torch.Tag.pointwise in func.tags or func.overloadpacket in _ROW_BY_ROW) and any(
        torch.is_tensor(each) and each.is_floating_point() and each.numel() >= _BULK for each in tree_leaves(args)
    )


class SkipProducts(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would compile nothing under this mode."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", None) not in _PRODUCTS and not _is_bulk_arithmetic(func, args):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs or {}))
        kwargs.pop("device", None)
        return tree_map_only(torch.Tensor, untouched_zeros, func(*args, **kwargs))
