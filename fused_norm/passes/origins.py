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

Calls = tuple[str, ...]  # the expressions by which the code reached the modules around a node, outermost first


class Origins:
    """Numbers the origins in Dynamo's graph.

    Inductor's cache key leaves out names and line numbers, so a hit may come from another model with the same graph.
    A cached site therefore keeps only a number, to be looked up in the model now being compiled.
    """

    def __init__(self, gm: torch.nn.Module) -> None:
        self._numbers: dict[tuple[Calls, str], int] = {}
        graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
        nodes = [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]
        layout = [self._numbers.setdefault(_raw_origin(node), len(self._numbers)) for node in nodes]
        names = [getattr(node.target, "__name__", str(node.target)) for node in nodes]
        self._raw = list(self._numbers)
        places = _places_by_id(compat_origins.modules_in_sight())
        one_of_each = {_calls(node): node for node in nodes}
        self._paths = {calls: _module_path(node, places) for calls, node in one_of_each.items()}
        self.digest = hashlib.sha256(repr((layout, names)).encode()).hexdigest()  # equal where the numbers agree

    def number(self, node: Node) -> int | None:
        return self._numbers.get(_raw_origin(node))

    def describe(self, number: int | None) -> tuple[str, str]:
        """The module path and the source line."""
        if number is None:
            return "", ""
        calls, stack_trace = self._raw[number]
        frames = _FRAME.findall(stack_trace)
        users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
        return self._paths[calls], ":".join(users[-1]) if users else ""


def _raw_origin(node: Node) -> tuple[Calls, str]:
    return _calls(node), node.meta.get("stack_trace") or ""


def _calls(node: Node) -> Calls:
    return tuple(source for source, _ in (node.meta.get("nn_module_stack") or {}).values())


def _module_path(node: Node, places: dict[str, tuple[nn.Module, str]]) -> str:
    """Of the innermost module around `node` that is part of the model."""
    if not places:  # a graph that Dynamo is not tracing, such as an exported one, has paths for expressions
        return next(reversed(_calls(node)), "").removeprefix("L['self'].")  # as under vLLM
    ids = [key.partition("@")[0] for key in node.meta.get("nn_module_stack") or ()]
    around = [places[each] for each in ids if each in places]
    return next((path for model, path in reversed(around) if model is around[0][0]), "")


def _places_by_id(modules: Iterable[nn.Module]) -> dict[str, tuple[nn.Module, str]]:
    """For each module, the outermost of `modules` that holds it, and its path there.

    The expression that reached a module may go through properties, `__getattr__` and plain lists, and so is no path.
    """
    places: dict[str, tuple[nn.Module, str]] = {}
    for model in modules:
        if str(id(model)) not in places:  # one that comes later may still hold this one
            for path, module in model.named_modules():
                places[str(id(module))] = model, ".".join(name for name in path.split(".") if name != "_orig_mod")
    return places
