"""Finds the names in PyTorch that a module's functions would look up when called, and that are not there."""

import dis
import functools
import importlib
import itertools
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch


def check(module: ModuleType) -> None:
    """Raises for a name such as `torch._C._is_tracing` that is gone.

    A name is optional in a function that also spells it as a string, as `hasattr` and `getattr` do.
    """
    loader: Any = module.__loader__
    for code in _with_nested(loader.get_code(module.__name__)):
        for root, *names in _chains(code):
            _look_up(vars(module).get(root), itertools.takewhile(functools.partial(_is_required, code), names))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _chains(code: CodeType) -> list[list[str]]:
    """Each global that it loads, followed by the attributes that it then takes."""
    chains: list[list[str]] = []
    is_open = False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            chains.append([])
        is_open = step.opname == "LOAD_GLOBAL" or (is_open and step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        if is_open:
            chains[-1].append(step.argval)
    return chains


def _is_required(code: CodeType, name: str) -> bool:
    return name not in code.co_consts and (torch.version.cuda is not None or not name.startswith("_cuda_"))


def _look_up(owner: Any, names: Iterator[str]) -> None:
    """Only through modules and classes: what an instance has may depend on when it is asked."""
    for name in names:
        if not (isinstance(owner, ModuleType | type) and is_pytorchs(owner)):
            return
        if hasattr(owner, "__path__") and not hasattr(owner, name):
            importlib.import_module(f"{owner.__name__}.{name}")
        owner = getattr(owner, name)


def is_pytorchs(thing: Any) -> bool:
    """One of its modules, one of its classes or a subclass, or an instance of those."""
    classes = (thing if isinstance(thing, type) else type(thing)).__mro__
    homes = [thing.__name__] if isinstance(thing, ModuleType) else [each.__module__ for each in classes]
    return any(home.partition(".")[0] == "torch" for home in homes)
