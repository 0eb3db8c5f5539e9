"""Drops the layers of a model that only repeat earlier ones."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

STACK_NAMES = "h|layers?|blocks?|encoders"
_DEPTH = re.compile(r"(n_|num_)?(hidden_|encoder_|decoder_)?(layers?|blocks)")


def drop_repeated_layers(model: nn.Module, stack_names: str = STACK_NAMES, in_stages: bool = False) -> None:
    """Cuts each stack after the first layer of its last new kind. Two stay, so that one layer follows another.

    With `in_stages`, a new width makes a new kind, and the stacks within a layer are cut too. A stack of convolutions
    stays whole, since each may shorten the input.
    """
    for stack, config, counts in list(_stacks(model, None, stack_names, in_stages)):
        if in_stages and not all(map(_has_a_linear, stack)):
            continue
        types = getattr(config, "layer_types", None) or ()
        kinds = [(_structure(layer, in_stages), types[index : index + 1]) for index, layer in enumerate(stack)]
        depth = len(stack)
        del stack[max(2, *(kinds.index(kind) + 1 for kind in kinds)) :]
        if counts:
            vars(config).update(dict.fromkeys(counts, len(stack)))
        if counts and len(types) == depth:
            with contextlib.suppress(AttributeError):  # some configs work them out from the depth
                config.layer_types = types[: len(stack)]


def _stacks(module: nn.Module, config: Any, names: str, nested: bool) -> Iterator[tuple[nn.ModuleList, Any, list[str]]]:
    """Each list of layers, its config, and the settings there that give its length."""
    config = getattr(module, "config", config)
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and len(child) > 2 and re.fullmatch(names, name):
            yield child, config, [key for key, n in vars(config).items() if _DEPTH.fullmatch(key) and n == len(child)]
            if not nested:
                continue
        yield from _stacks(child, config, names, nested)


def _has_a_linear(layer: nn.Module) -> bool:
    return any(isinstance(part, nn.Linear | Conv1D) for part in layer.modules())


def _structure(layer: nn.Module, with_widths: bool) -> list[Any]:
    parts = [(name, type(module)) for name, module in layer.named_modules()]
    return [parts, [parameter.shape for parameter in layer.parameters() if with_widths]]
