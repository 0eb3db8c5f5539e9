"""Defines an op from the named tuple of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.ops.aiter_target import chip_to_launch_on
from fused_norm.ops.shapes import Size

Call = TypeVar("Call", bound=tuple[Any, ...])
Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("fused_norm", "FRAGMENT")
_interpreters: dict[Any, Callable[[Any, dict[str, Tensor], str | None], None]] = {}
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    Sequence[Tensor | None]: "Tensor?[]",
    Sequence[float]: "float[]",
    torch.dtype | None: "ScalarType?",
    bool: "bool",
    int: "int",
    Sequence[int]: "int[]",
    Sequence[Size]: "SymInt[]",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}


def define(name: str, call_type: type[Any], interpret: Callable[[Any, dict[str, Tensor], str | None], None]) -> Any:
    """The op returns `call.empty_outputs()`. `interpret` fills them on a chip, or with `None` by the reference."""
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

    def kernel(*args: Any) -> list[Tensor]:
        first = compat.tree_leaves(args[0])[0]
        return list(run(op, call_type(*args), chip_to_launch_on(first.device)).values())

    torch.library.register_fake(f"fused_norm::{name}", fake, lib=_library)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.fused_norm, name).default
    _interpreters[op] = interpret
    return op


def run(op: Any, call: Any, chip: str | None, in_place: Sequence[str] = ()) -> dict[str, Tensor]:
    """On real tensors, without Inductor. The outputs `in_place` are the inputs of the same names."""
    outputs = call.empty_outputs() | {name: getattr(call, name) for name in in_place}
    with torch.cuda.device_of(next(iter(outputs.values()))):
        _interpreters[op](call, outputs, chip)
    return outputs


def define_as(function: Callable[..., Any], dispatch_key: str) -> Any:
    """The op `torch.ops.fused_norm.<name>`."""
    _library.define(function.__name__ + torch.library.infer_schema(function, mutates_args=()))
    _library.impl(function.__name__, function, dispatch_key)
    return getattr(torch.ops.fused_norm, function.__name__).default


def publish(function: Function) -> Function:
    """Also makes it an op, which tracing and autograd see through."""
    define_as(function, "CompositeImplicitAutograd")
    return function


def from_nodes(call_type: type[Call], args: Any, kwargs: Any) -> Call:
    """From a node's arguments, with the fake tensors that they stand for."""
    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    return call_type(*args, **kwargs)


def without_defaults(call_type: type[Any], options: dict[str, Any]) -> dict[str, Any]:
    defaults = call_type._field_defaults
    return {
        name: option
        for name, option in options.items()
        if name not in defaults or isinstance(option, Tensor) or option != defaults[name]
    }


def times(number: float, factor: Tensor | None) -> float:
    """A factor is a Python float that Dynamo left dynamic, as a 0-d CPU tensor."""
    return number if factor is None else number * factor.item()
