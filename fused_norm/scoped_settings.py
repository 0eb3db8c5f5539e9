"""Makes a module's annotated globals settings: an assignment holds in every thread, a patch only in its own.

PyTorch's config modules keep an assignment to the thread that made it, which a server's workers would never see.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

_scopes = ContextVar[tuple[dict[str, Any], ...]]("fused_norm.config", default=())  # the innermost first


class SettingsModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        for scope in _scopes.get():
            if name in scope:
                return scope[name]
        return super().__getattribute__(name)

    def __setattr__(self, name: str, setting: Any) -> None:
        if not name.startswith("__"):
            _check_name(self, name)
        next((scope for scope in _scopes.get() if name in scope), vars(self))[name] = setting


@contextlib.contextmanager
def scoped(module: ModuleType, changes: Mapping[str, Any]) -> Iterator[None]:
    for name in changes:
        _check_name(module, name)
    token = _scopes.set((dict(changes), *_scopes.get()))
    try:
        yield
    finally:
        _scopes.reset(token)


def _check_name(module: ModuleType, name: str) -> None:
    if name not in module.__annotations__:
        raise AttributeError(f"{module.__name__}.{name} does not exist")
