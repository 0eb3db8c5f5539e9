"""Which variables of modules and classes the user's code can reach."""

import contextlib
import dis
import enum
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fused_norm.compat import dry_run as dry_run_compat
from fused_norm.sandbox.bindings import Bindings, Owner, is_method, is_special

# These run the dry run itself, so their variables stay as they are.
_MACHINERY = frozenset(
    {
        *sys.stdlib_module_names,
        "_pytest",
        "cuda",
        "cutlass",
        "fused_norm",
        "numpy",
        "sympy",
        "torch",
        "triton",
        "tvm_ffi",
    }
)
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


class Reach:
    """Adds variables to `bindings`. Of a library it adds only those that some code names: all of them would lead to
    most of the process."""

    def __init__(self, stand_in_for: Callable[[Any], Any]) -> None:
        self.bindings = Bindings(stand_in_for)
        self._stand_in_for = stand_in_for
        self._names: set[str] = set()
        self._packages: set[str] = set()
        self._of_libraries: list[Owner] = []

    def add_pytorchs_globals(self) -> None:
        for variables, names in dry_run_compat.users_globals():
            self.bindings.add(variables, names)

    def add_function(self, function: FunctionType) -> None:
        if not is_machinery(function.__globals__.get("__name__")):
            names = _names_in(function.__code__)
            self._names |= names
            self.bindings.add(function.__globals__, None if "globals" in names else names)
            for module in _modules_imported_by(function):
                self._stand_in_for(module)

    def add_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._stand_in_for(base)
        if is_machinery(kind.__module__) or issubclass(kind, enum.Enum):
            return
        if not is_library(kind.__module__):
            return self.bindings.add(kind)
        # The machinery calls the methods that its own classes declare, such as `forward`.
        declared = {name for base in kind.__mro__ if is_machinery(base.__module__) for name in vars(base)}
        names = [
            name for name, value in vars(kind).items() if name in declared or is_special(name) or not is_method(value)
        ]
        self.bindings.add(kind, names)
        self._of_libraries.append(kind)

    def add_module(self, module: ModuleType) -> None:
        name = vars(module).get("__name__", "")
        if is_machinery(name):
            return
        if is_library(name):
            self._packages.add(_package_of(name))
            self._of_libraries.append(vars(module))
        else:
            self.bindings.add(vars(module))

    def add_imported(self, module_name: str) -> None:
        """Unless it is a library that only the machinery wants."""
        package = _package_of(module_name)
        if package in self._packages or package in map(_package_of, self._names) or not is_library(module_name):
            self._stand_in_for(sys.modules.get(package))
            self._stand_in_for(sys.modules.get(module_name))

    def add_what_is_named(self) -> None:
        for owner in list(self._of_libraries):
            variables = vars(owner) if isinstance(owner, type) else owner
            self.bindings.add(owner, self._names.intersection(variables))


def is_machinery(module_name: object) -> bool:
    return isinstance(module_name, str) and _package_of(module_name) in _MACHINERY


def is_published(function: FunctionType) -> bool:
    """Whether it is the function that its name refers to, and not a wrapper that has borrowed the name."""
    module = sys.modules.get(function.__module__)
    paths = function.__qualname__.split("."), [function.__name__]
    return any(functools.reduce(lambda it, name: getattr(it, name, None), path, module) is function for path in paths)


def _package_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def is_library(module_name: str) -> bool:
    path = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _names_in(code: CodeType) -> set[str]:
    """Its globals and attributes, and the strings that `getattr` could take for one."""
    parts = list(_parts(code))
    strings = {each for part in parts for each in part.co_consts if isinstance(each, str) and each.isidentifier()}
    return strings.union(*(part.co_names for part in parts))


def _modules_imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """Those that its body imports and that are already loaded."""
    package = function.__globals__.get("__package__")
    for part in _parts(function.__code__):
        if _IMPORT_NAME not in part.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    yield from filter(None, map(sys.modules.get, (name, _package_of(name))))


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)
