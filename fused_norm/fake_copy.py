"""Copies a model and its arguments with fake tensors, so that a dry run leaves the user's objects alone."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_norm import compat
from fused_norm.compat import dry_run as dry_run_compat


def fake_copy(objects: Any, fake_mode: Any) -> Any:
    owners = [leaf.__self__ if inspect.ismethod(leaf) else leaf for leaf in compat.tree_leaves(objects)]
    modules = [module for owner in owners if isinstance(owner, nn.Module) for module in owner.modules()]
    # Unlike other tensors, a parameter copies its data without asking the mode.
    parameters = [each for module in modules for each in module.parameters(recurse=False)]
    parameters += [owner for owner in owners if isinstance(owner, nn.Parameter)]
    memo: dict[int, Any] = {id(parameter): _fake(parameter, fake_mode) for parameter in parameters}
    attributes = [attribute for module in modules for attribute in vars(module).values()]
    memo |= {id(attribute): attribute for attribute in attributes if _cannot_be_copied(attribute)}
    with _CopyAsFake(fake_mode):
        copies = copy.deepcopy(objects, memo)
        for module in modules:
            if "forward" in vars(module):  # as after `model.forward = torch.compile(model.forward)`
                memo[id(module)].forward = copy.deepcopy(dry_run_compat.uncompiled(module.forward), memo)
    return copies


class _CopyAsFake(TorchFunctionMode):
    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.fake_mode = fake_mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _fake(args[0], self.fake_mode) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _cannot_be_copied(attribute: Any) -> bool:
    """A lock or an open file, say. The copy shares it."""
    if isinstance(attribute, Tensor) or hasattr(attribute, "__deepcopy__"):
        return False
    try:
        attribute.__reduce_ex__(4)
    except (TypeError, AttributeError):  # the second from a method that has no name
        return True
    return False


def _fake(tensor: Tensor, fake_mode: Any) -> Tensor:
    if not tensor.is_meta:
        return fake_mode.from_tensor(tensor, static_shapes=True)
    with fake_mode:  # the meta device decomposes some ops differently
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)
