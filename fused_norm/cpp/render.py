"""Writes a launcher down as a C++ function, with the kernels that it launches."""

import functools
import hashlib
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from fused_norm import compat
from fused_norm.cpp.buffers import Buffer
from fused_norm.cpp.library import library_of
from fused_norm.cpp.symbolic import Number, Path, spelled, statements
from fused_norm.ops import building
from fused_norm.ops.building import Kernel
from fused_norm.ops.direct import Launcher

_ESCAPES = [f"\\{byte:o}" for byte in range(256)]
_BYTES_A_LINE = 4096

_KERNEL = """
static const Kernel& {name}() {{
  static const char library[] =
{library};
  static const Kernel kernel("{name}", library, sizeof(library) - 1);
  return kernel;
}}"""


class Operand(NamedTuple):
    """A tensor that the function takes. Its sizes are whole numbers or expressions."""

    handle: str  # in the caller
    device: torch.device
    dtype: torch.dtype
    shape: Sequence[Any]
    strides: Sequence[Any]


class Function(NamedTuple):
    name: str
    definitions: dict[str, Callable[[], str]]  # by name, in order. A file needs each once
    operands: list[str]  # its first arguments
    sizes: list[sympy.Expr]  # and its others


def render(make_launcher: Callable[[], Launcher], arguments: Sequence[Any]) -> Function:
    """An argument is an `Operand`, a size, a number, `None`, a list of those, or a number with a 0-d factor."""
    operands = list({each.handle: each for each in _leaves(arguments) if isinstance(each, Operand)}.values())
    handles, kernels = [each.handle for each in operands], dict[str, Kernel]()
    sizes = list(dict.fromkeys(each for each in _leaves(arguments) if getattr(each, "free_symbols", None)))

    def run(path: Path) -> None:
        @functools.cache  # a launcher may ask whether two are one tensor
        def buffer(number: int) -> Buffer:
            _, device, dtype, shape, strides = operands[number]
            return Buffer(path, f"tensor{number}", device, dtype, tuple(map(given, shape)), tuple(map(given, strides)))

        def given(argument: Any) -> Any:
            if isinstance(argument, Operand):
                return buffer(handles.index(argument.handle))
            if isinstance(argument, list):
                return list(map(given, argument))
            if isinstance(argument, tuple):
                return argument[0] if argument[1] is None else argument[0] * given(argument[1]).item()
            if isinstance(argument, sympy.Expr):
                return Number(path, f"size{sizes.index(argument)}") if argument.free_symbols else int(argument)
            return argument

        def launch(kernel: Kernel, *numbers: Any) -> None:
            kernels[name := _name("kernel", repr(kernel))] = kernel
            *numbers, _ = compat.tree_leaves(numbers)  # type: ignore[assignment]
            path.lines.append(f"{name}()(tensor0, {{{', '.join(map(spelled, numbers))}}});")

        with building.loading_by(lambda kernel: functools.partial(launch, kernel)):
            make_launcher()(*map(given, arguments))

    parameters = [f"AtenTensorHandle tensor{number}" for number in range(len(operands))]
    parameters += (f"int64_t size{number}" for number in range(len(sizes)))
    body = "\n  ".join([f"({', '.join(parameters)}) {{", *statements(run)])
    name, device = _name("launch", body), operands[0].device.type
    definitions: dict[str, Callable[[], str]] = {
        "support": pathlib.Path(__file__).with_name("support.h").read_text,
        device: lambda: f"#include <torch/csrc/inductor/aoti_torch/generated/c_shim_{device}.h>",
        **{each: functools.partial(_kernel_definition, each, kernel) for each, kernel in kernels.items()},
        name: lambda: _in_our_namespace(f"\nstatic void {name}{body}\n}}"),
    }
    return Function(f"fused_norm::{name}", definitions, handles, sizes)


def _leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, Operand):
        yield from (argument, *argument.shape, *argument.strides)
    elif isinstance(argument, list | tuple):
        yield from (leaf for each in argument for leaf in _leaves(each))
    else:
        yield argument


def _name(kind: str, content: str) -> str:
    return f"{kind}_{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def _kernel_definition(name: str, kernel: Kernel) -> str:
    library = library_of(kernel)
    pieces = (library[start : start + _BYTES_A_LINE] for start in range(0, len(library), _BYTES_A_LINE))
    lines = (f'"{"".join(map(_ESCAPES.__getitem__, piece))}"' for piece in pieces)
    return _in_our_namespace(_KERNEL.format(name=name, library="\n".join(lines)))


def _in_our_namespace(code: str) -> str:
    return f"namespace fused_norm {{{code}\n}}"
