"""The `torch.compile` backend: Inductor with its `fused_norm` flag on."""

import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fused_norm import compat, support
from fused_norm.compat import stock
from fused_norm.compat.flag import FLAG

_NAME = "fused_norm"


def fused_norm_backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Pass this as `torch.compile(model, backend=...)`. `mode` and `options` are Inductor's."""
    if support.problem:
        support.warn()
        return stock.compile_graph(gm, example_inputs, mode, options or {})
    return compat.stock_backend(mode, {FLAG: True, **(options or {})})(gm, example_inputs)


fused_norm_backend.reset = compat.reset_cuda_graphs  # type: ignore[attr-defined]  # for torch.compiler.reset()


def register() -> None:
    """Dynamo finds an installed package by its entry point, and refuses a second registration."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=_NAME):
        stock.register_backend(fused_norm_backend, _NAME)
