"""Which variables and modules a piece of code can name, and whose code it is."""

import contextlib
import dis
import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

# These run the dry run itself, so their variables stay as they are.
_MACHINERY = frozenset({*sys.stdlib_module_names, "fused_norm", "numpy", "sympy", "torch", "triton"})
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def is_machinery(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _MACHINERY


def is_installed(module: ModuleType) -> bool:
    """As opposed to being the user's own."""
    path = vars(module).get("__file__") or ""
    return path.startswith(sysconfig.get_path("purelib")) or "-packages/" in path


def is_published(function: FunctionType) -> bool:
    """Whether it is the function that its name refers to, and not a wrapper that has borrowed the name."""
    module = sys.modules.get(function.__module__)
    paths = function.__qualname__.split("."), [function.__name__]
    return any(
        functools.reduce(lambda owner, name: getattr(owner, name, None), path, module) is function for path in paths
    )


def names_in(code: CodeType) -> set[str]:
    """Its globals and attributes, and the strings that `getattr` could take for one."""
    strings = {
        each for part in _parts(code) for each in part.co_consts if isinstance(each, str) and each.isidentifier()
    }
    return strings.union(*(part.co_names for part in _parts(code)))


def modules_imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """Those that its body imports and that are already loaded."""
    for part in _parts(function.__code__):
        if _IMPORT_NAME not in part.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                with contextlib.suppress(ImportError, KeyError):
                    name = importlib.util.resolve_name(
                        "." * level.argval + step.argval, function.__globals__["__package__"]
                    )
                    yield from filter(None, (sys.modules[name], sys.modules[name.partition(".")[0]]))


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
