"""Variables whose owner cannot be copied: a module, a class, or an object that is one of a kind."""

from collections.abc import Callable, Mapping
from typing import Any

Owner = dict[str, Any] | type
_ABSENT = object()


class Bindings:
    """Points variables at stand-ins for a while."""

    def __init__(self, stand_in_for: Callable[[Any], Any]) -> None:
        self._stand_in_for = stand_in_for
        self._owners: dict[int, Owner] = {}
        self._stand_ins: dict[int, dict[str, Any]] = {}
        self._originals: dict[int, dict[str, Any]] = {}
        self._whole: set[int] = set()

    def add(self, owner: Owner, name: str) -> None:
        """`name` may be one that the code has yet to assign."""
        self._owners[id(owner)] = owner
        stand_ins = self._stand_ins.setdefault(id(owner), {})
        if name not in stand_ins:
            stand_ins[name] = value = _variables(owner).get(name, _ABSENT)
            if not _is_special(name) or callable(value):
                stand_ins[name] = self._stand_in_for(value)

    def add_all(self, owner: Owner) -> None:
        """With the variables that it gains later."""
        if id(owner) not in self._whole:
            self._whole.add(id(owner))
            self._owners[id(owner)] = owner
            for name in list(_variables(owner)):
                self.add(owner, name)

    def apply(self) -> None:
        for key, owner in self._owners.items():
            variables, stand_ins = _variables(owner), self._stand_ins.setdefault(key, {})
            self._originals[key] = {name: variables.get(name, _ABSENT) for name in stand_ins}
            _assign(owner, stand_ins)

    def undo(self) -> None:
        """Keeps what the variables hold now, for the next `apply`."""
        while self._originals:
            key, originals = self._originals.popitem()
            variables = _variables(owner := self._owners[key])
            if key in self._whole:
                # Dynamo removes its own globals, whose names start with two underscores.
                gained = (name for name in variables if isinstance(owner, type) or not name.startswith("__"))
                originals = dict.fromkeys(gained, _ABSENT) | originals
            self._stand_ins[key] = {name: variables.get(name, _ABSENT) for name in originals}
            _assign(owner, originals)


def _variables(owner: Owner) -> Mapping[str, Any]:
    return vars(owner) if isinstance(owner, type) else owner


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _assign(owner: Owner, values: dict[str, Any]) -> None:
    variables = _variables(owner)
    for name, value in values.items():
        if variables.get(name, _ABSENT) is value:
            continue
        if isinstance(owner, type):  # past any metaclass
            type.__delattr__(owner, name) if value is _ABSENT else type.__setattr__(owner, name, value)
        elif value is _ABSENT:
            del owner[name]
        else:
            owner[name] = value
