"""Where in the user's model a node came from."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from torch.fx import GraphModule, Node

from fused_norm.compat import origins as compat_origins

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))


class Origins:
    """Numbers the origins in Dynamo's graph.

    Inductor's cache key leaves out names and line numbers, so a hit may come from another model with the same graph.
    A cached site therefore keeps only a number, to be looked up in the model now being compiled.
    """

    def __init__(self, gm: torch.nn.Module) -> None:
        self._numbers: dict[tuple[str, str], int] = {}
        graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
        nodes = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
        layout = [self._numbers.setdefault(_raw_origin(node), len(self._numbers)) for node in nodes]
        names = [getattr(node.target, "__name__", str(node.target)) for node in nodes]
        self._raw = list(self._numbers)
        paths = _paths_by_id(compat_origins.modules_in_sight())
        # A graph that Dynamo is not tracing now, such as an exported one, has paths for expressions.
        self._paths = {source: paths.get(key, "" if paths else source) for key, source in map(_innermost_module, nodes)}
        self.digest = hashlib.sha256(repr((layout, names)).encode()).hexdigest()  # equal where the numbers agree

    def number(self, node: Node) -> int | None:
        return self._numbers.get(_raw_origin(node))

    def describe(self, number: int | None) -> tuple[str, str]:
        """The module path and the source line."""
        if number is None:
            return "", ""
        source, stack_trace = self._raw[number]
        frames = _FRAME.findall(stack_trace)
        users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
        return self._paths[source], ":".join(users[-1]) if users else ""


def _raw_origin(node: Node) -> tuple[str, str]:
    return _innermost_module(node)[1], node.meta.get("stack_trace") or ""


def _innermost_module(node: Node) -> tuple[str, str]:
    """Its id, and the expression by which the code reached it."""
    calls = node.meta.get("nn_module_stack") or {}
    key = next(reversed(calls), None)
    return ("", "") if key is None else (key.partition("@")[0], calls[key][0])


def _paths_by_id(modules: Iterable[nn.Module]) -> dict[str, str]:
    """From the outermost of `modules` that holds each one.

    The expression that reached a module may go through properties, `__getattr__` and plain lists, and so is no path.
    """
    paths: dict[str, str] = {}
    for root in modules:
        if str(id(root)) not in paths:  # a root that comes later may still hold this one
            for path, module in root.named_modules():
                paths[str(id(module))] = ".".join(name for name in path.split(".") if name != "_orig_mod")
    return paths
