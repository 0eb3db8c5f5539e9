"""What our backend needs even where `compat` is unusable: only names that their modules declare public."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule


def register_backend(backend: Callable[..., Any], name: str) -> None:
    torch._dynamo.register_backend(backend, name=name)


def compile_graph(gm: GraphModule, example_inputs: Any, mode: str | None, options: dict[str, Any]) -> Any:
    return torch._inductor.compile(gm, example_inputs, torch._inductor.list_mode_options(mode or "default") | options)
