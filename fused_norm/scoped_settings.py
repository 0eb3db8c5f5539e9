"""Makes a module's annotated globals settings: an assignment holds in every thread, a patch only in its own.

PyTorch's config modules keep an assignment to the thread that made it, which a server's workers would never see.
"""

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

_scopes = ContextVar[tuple[dict[str, Any], ...]]("fused_norm.config", default=())  # the innermost first


class SettingsModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name == "__dict__" and _scopes.get():  # where `mock.patch.object` reads the value that it will restore
            return dict(ChainMap(*_scopes.get(), super().__getattribute__(name)))
        for scope in _scopes.get():
            if name in scope:
                return scope[name]
        return super().__getattribute__(name)

    def __setattr__(self, name: str, setting: Any) -> None:
        if not name.startswith("__"):
            _check_name(self, name)
        process_wide = super().__getattribute__("__dict__")
        next((scope for scope in _scopes.get() if name in scope), process_wide)[name] = setting


class Patch(contextlib.ContextDecorator):
    """Keeps no state of its own, so it may be entered again, within itself, or by several threads."""

    def __init__(self, module: ModuleType, changes: Mapping[str, Any]) -> None:
        self._module = module
        self._changes = changes

    def __enter__(self) -> None:
        for name in self._changes:
            _check_name(self._module, name)
        _scopes.set((dict(self._changes), *_scopes.get()))

    def __exit__(self, *error: object) -> None:
        _scopes.set(_scopes.get()[1:])


def _check_name(module: ModuleType, name: str) -> None:
    if name not in module.__annotations__:
        raise AttributeError(f"{module.__name__}.{name} does not exist")
