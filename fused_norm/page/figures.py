"""What the page draws. Nothing here refers to a graph."""

from dataclasses import dataclass
from typing import Literal

from fused_norm.report import Site


@dataclass(frozen=True)
class Buffer:
    """A tensor in memory, as one launch reads or writes it."""

    name: str
    dtype: str
    shape: tuple[str, ...]
    moved: int  # bytes
    is_weight: bool = False


@dataclass(frozen=True)
class Launch:
    author: Literal["library", "inductor", "ours"]
    title: str
    detail: str
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    nodes: frozenset[str]

    @property
    def moved(self) -> int:
        return sum(buffer.moved for buffer in (*self.reads, *self.writes))


@dataclass(frozen=True)
class Figure:
    """Sites that share a launch, with the launches that their rewrites touched, in the order in which they run."""

    sites: tuple[Site, ...]
    before: tuple[Launch, ...]
    after: tuple[Launch, ...]

    @property
    def launches_saved(self) -> int:
        return len(self.before) - len(self.after)

    @property
    def bytes_saved(self) -> int:
        return sum(launch.moved for launch in self.before) - sum(launch.moved for launch in self.after)


def in_units(count: int) -> str:
    """Bytes to three digits."""
    size = float(count)
    for unit in "B", "kB", "MB", "GB":
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"
