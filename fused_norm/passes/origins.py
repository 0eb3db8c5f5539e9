"""Where in the user's model a node came from."""

import hashlib
import os
import re
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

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
        self.digest = hashlib.sha256(repr((layout, names)).encode()).hexdigest()  # equal where the numbers agree

    def number(self, node: Node) -> int | None:
        return self._numbers.get(_raw_origin(node))

    def describe(self, number: int | None) -> tuple[str, str]:
        """The module path and the source line."""
        if number is None:
            return "", ""
        path, stack_trace = self._raw[number]
        frames = _FRAME.findall(stack_trace)
        users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
        return _module_path(path), ":".join(users[-1]) if users else ""


def _raw_origin(node: Node) -> tuple[str, str]:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    return modules[-1][0] if modules else "", node.meta.get("stack_trace") or ""


def _module_path(source: str) -> str:
    """From Dynamo's `L['self']._modules['layers'][0].norm` to `layers.0.norm`."""
    source = re.sub(r"(\.forward)?(\._torchdynamo_\w+)*\.__self__", "", source)  # reached through a method
    source = re.sub(r".*\.cell_contents", "L['fn']", source)  # or through a closure
    words = [quoted or bare for quoted, bare in re.findall(r"'([^']*)'|(\w+)", source)]
    parts = [word for word in words if word not in ("getattr", "_modules", "_orig_mod")]
    if parts[:1] not in (["L"], ["G"]):
        return ".".join(parts)
    variable, *path = parts[1:]
    if variable == "args":
        path = path[1:]
    return ".".join(path) or ("" if variable in ("self", "args", "fn") else variable)
