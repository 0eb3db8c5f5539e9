"""Variables whose owner cannot be copied: a module, a class, or an object that is one of a kind."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import ModuleType, WrapperDescriptorType
from typing import Any

Owner = MutableMapping[str, Any] | type
_ABSENT = object()


class Bindings:
    """Points variables at stand-ins for a while."""

    def __init__(self, stand_in_for: Callable[[Any], Any]) -> None:
        self._stand_in_for = stand_in_for
        self._namespaces: dict[int, _Namespace] = {}

    def add(self, owner: Owner, names: Iterable[str] | None = None) -> None:
        """Those of `names` that `owner` has, by default all, and whatever variables it gains."""
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = _Namespace(owner)
        namespace = self._namespaces[id(owner)]
        variables = namespace.variables
        for name in list(variables) if names is None else variables.keys() & names:
            value = variables[name]
            if namespace.outside.get(name, _ABSENT) is not value:
                namespace.outside[name] = value
                namespace.inside[name] = value if _is_pythons_own(owner, name, value) else self._stand_in_for(value)

    def follow_assignments(self) -> None:
        """Those that were made since `undo`."""
        for namespace in list(self._namespaces.values()):
            self.add(namespace.owner, list(namespace.inside))

    def apply(self) -> None:
        for namespace in self._namespaces.values():
            namespace.enter()

    def undo(self) -> None:
        for namespace in self._namespaces.values():
            namespace.leave()


def is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def is_method(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _is_pythons_own(owner: Owner, name: str, value: Any) -> bool:
    """Such as `__builtins__`, or a property `__name__`, which an assignment to the class would not replace."""
    if isinstance(owner, type) and any(inspect.isdatadescriptor(vars(it).get(name)) for it in type(owner).__mro__):
        return True
    return is_special(name) and not is_method(value)


class _Namespace:
    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self.variables: Mapping[str, Any] = vars(owner) if isinstance(owner, type) else owner
        self.inside: dict[str, Any] = {}
        self.outside: dict[str, Any] = {}
        self._names_on_entry: set[str] | None = None

    def enter(self) -> None:
        self.outside = self._values_of(self.inside)
        self._names_on_entry = set(self.variables)
        self._assign(self.inside)

    def leave(self) -> None:
        if self._names_on_entry is not None:
            for name in self.variables.keys() - self._names_on_entry:
                if not self._is_submodule(name):
                    self.outside[name] = _ABSENT
            self.inside = self._values_of(self.outside)
            self._assign(self.outside)
            self._names_on_entry = None

    def _is_submodule(self, name: str) -> bool:
        """Another thread may have imported it, and would not do so twice."""
        return "__path__" in self.variables and issubclass(type(self.variables[name]), ModuleType)

    def _values_of(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.variables.get(name, _ABSENT) for name in names}

    def _assign(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self.variables.get(name, _ABSENT) is value:
                continue
            if isinstance(self.owner, type):
                _assign_in_class(self.owner, name, value)
            elif value is _ABSENT:
                del self.owner[name]
            else:
                self.owner[name] = value


def _assign_in_class(kind: type, name: str, value: Any) -> None:
    """Past any metaclass's Python code. What its C code refuses, no code of the user's could assign either."""
    method, values = ("__delattr__", []) if value is _ABSENT else ("__setattr__", [value])
    methods = (vars(metaclass).get(method) for metaclass in type(kind).__mro__)
    assign = next(each for each in methods if isinstance(each, WrapperDescriptorType))
    with contextlib.suppress(AttributeError, TypeError):
        assign(kind, name, *values)
