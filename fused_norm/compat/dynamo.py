"""For the functions that we compile ourselves."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.exc import FailOnRecompileLimitHit, Unsupported, UserError
from torch.fx import GraphModule

lookup_backend = torch._dynamo.lookup_backend
CANNOT_COMPILE = FailOnRecompileLimitHit, Unsupported, UserError  # into one graph


def many_recompiles() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=max(64, torch._dynamo.config.recompile_limit))


def stays_on_the_gpu(gm: GraphModule) -> bool:
    """Whether a traced graph runs on one, and never asks it for a size or a number. Python's floats are 0-d tensors."""
    values = [node.meta.get("example_value") for node in gm.graph.nodes]
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    are_on_it = any(each.is_cuda for each in tensors) and all(each.is_cuda or not each.ndim for each in tensors)
    read = (node for node in gm.graph.nodes if node.meta.get("unbacked_bindings"))
    sources = (source.meta.get("example_value") for node in read for source in node.all_input_nodes)
    return are_on_it and not any(getattr(each, "is_cuda", False) for each in sources)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def forward_hooks(modules: Iterable[torch.nn.Module]) -> Iterator[Any]:
    """Dynamo does not notice one that is added later."""
    everywhere = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
    own = (hooks for module in modules for hooks in (module._forward_pre_hooks, module._forward_hooks))
    return (hook for hooks in (*everywhere, *own) for hook in hooks.values())


def parameters_of(modules: Iterable[torch.nn.Module]) -> Iterator[torch.Tensor]:
    """Several times quicker than `Module.parameters`, which names each one."""
    return (each for module in modules for each in module._parameters.values() if each is not None)
