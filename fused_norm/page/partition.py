"""Disjoint sets."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Member = TypeVar("Member", bound=Hashable)


class Partition(Generic[Member]):
    def __init__(self, members: Iterable[Member]) -> None:
        self._parents = {member: member for member in members}

    def join(self, a: Member, b: Member) -> None:
        self._parents[self._leader(a)] = self._leader(b)

    def parts(self) -> list[list[Member]]:
        """Parts and their members keep the order that the members came in."""
        parts: dict[Member, list[Member]] = {}
        for member in self._parents:
            parts.setdefault(self._leader(member), []).append(member)
        return list(parts.values())

    def _leader(self, member: Member) -> Member:
        parents = self._parents
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member
