"""Counts the norms that a model runs, in eager mode and without the recogniser."""

import re
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from benchmarks.survey.groups import Group
from benchmarks.survey.zeros import SkipProducts, copy_with, untouched_zeros

_NORM_CLASS = re.compile(r"(RMS|Rms|Layer|L2)\w*Norm")
_NO_PART_OF_A_NORM = nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.GroupNorm
_ROWS = 64  # the count does not depend on them


def is_norm(module: nn.Module) -> bool:
    """By its class. A name such as RobertaPreLayerNormLayer does not make a norm of what has parts of its own."""
    return bool(_NORM_CLASS.search(type(module).__name__)) and not any(
        isinstance(part, _NO_PART_OF_A_NORM) or (part is not module and is_norm(part)) for part in module.modules()
    )


class _Calls(TorchFunctionMode):
    """Counts norm modules, and PyTorch's norm functions outside them, by `path:class`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.paths = {module: path for path, module in model.named_modules()}
        self.running: list[nn.Module] = []
        for module in self.paths:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave)

    def _enter(self, module: nn.Module, args: Any) -> None:
        self.running.append(module)
        if is_norm(module):
            self.counts[f"{self.paths[module]}:{type(module).__name__}"] += 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.layer_norm, F.rms_norm) and not is_norm(self.running[-1]):
            self.counts[f"{self.paths[self.running[-1]]}:{func.__name__}"] += 1
        return func(*args, **kwargs or {})


def count_norms(group: Group, model: nn.Module) -> Counter[str]:
    """On fake tensors or, for a model that reads values, on zeros."""
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return _count(group, copy_with(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype)))
    except Exception:
        on_zeros = copy_with(model, untouched_zeros)
        with SkipProducts():
            return _count(group, on_zeros)


def _count(group: Group, model: nn.Module) -> Counter[str]:
    inputs = group.inputs(model, _ROWS, "cpu")
    with _Calls(model) as calls:
        model(**inputs)
    return calls.counts
