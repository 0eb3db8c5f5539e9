"""Defines an op from the named tuple of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Call = TypeVar("Call", bound=tuple[Any, ...])

_library = torch.library.Library("fused_norm", "FRAGMENT")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    torch.dtype | None: "ScalarType?",
    bool: "bool",
    int: "int",
    Sequence[int]: "int[]",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


def define(name: str, call_type: type[Any], interpret: Callable[[Any, dict[str, Tensor]], None]) -> Any:
    """The op returns `call.empty_outputs()`. `interpret` fills them, for tools that run a graph without Inductor."""
    defaults = {
        field: list(each) if isinstance(each, tuple) else each for field, each in call_type._field_defaults.items()
    }
    parameters = (
        f"{_SCHEMA_TYPES[kind]} {field}{f'={defaults[field]}' if field in defaults else ''}"
        for field, kind in call_type.__annotations__.items()
    )
    _library.define(f"{name}({', '.join(parameters)}) -> Tensor[]")

    def fake(*args: Any) -> list[Tensor]:
        return list(call_type(*args).empty_outputs().values())

    def run(*args: Any) -> list[Tensor]:
        call = call_type(*args)
        outputs = call.empty_outputs()
        interpret(call, outputs)
        return list(outputs.values())

    torch.library.register_fake(f"fused_norm::{name}", fake, lib=_library)
    _library.impl(name, run, "CompositeExplicitAutograd")
    return getattr(torch.ops.fused_norm, name).default


def from_nodes(call_type: type[Call], args: Any, kwargs: Any) -> Call:
    """From a node's arguments, with the fake tensors that they stand for."""
    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    return call_type(*args, **kwargs)


def without_defaults(call_type: type[Any], options: dict[str, Any]) -> dict[str, Any]:
    defaults = call_type._field_defaults
    return {name: option for name, option in options.items() if name not in defaults or option != defaults[name]}


def times(number: float, factor: Tensor | None) -> float:
    """A factor is a Python float that Dynamo left dynamic, as a 0-d CPU tensor."""
    return number if factor is None else number * factor.item()
