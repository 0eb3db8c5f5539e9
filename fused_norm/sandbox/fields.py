"""The variables of an object that has no dict for them: its slots, or a cell's contents."""

from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any


class Fields(MutableMapping[str, Any]):
    def __init__(self, owner: object, descriptors: Iterable[Any]) -> None:
        self._owner = owner
        self._descriptors = {each.__name__: each for each in descriptors}

    def __getitem__(self, name: str) -> Any:
        try:
            return self._descriptors[name].__get__(self._owner)
        except (AttributeError, ValueError):  # not yet assigned
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._descriptors[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._descriptors[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._descriptors if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
