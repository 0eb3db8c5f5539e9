"""The groups of families, each a module of this package."""

import importlib
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol, cast

from torch import nn

GROUP_NAMES = "text", "vision", "audio", "diffusion"
ROWS = 8192  # as in a prefill


class Group(Protocol):
    FAMILIES: Collection[str]
    WARM_UP: str  # a quick family that imports what most of the others need
    ROWS_ON_ZEROS: int

    def build(self, family: str) -> nn.Module:
        """On the meta device, with few layers."""

    def inputs(self, model: Any, rows: int, device: str) -> dict[str, Any]:
        """The arguments of a forward in which a norm sees about that many rows."""


class Family(NamedTuple):
    """A name can be in several groups: Whisper's decoder is text, and its encoder is audio."""

    group: str
    name: str


def load(group: str) -> Group:
    """On demand, since only one group needs diffusers."""
    return cast(Group, importlib.import_module(f"{__package__}.{group}"))


def families_of(group: str) -> list[Family]:
    return [Family(group, name) for name in load(group).FAMILIES]


def family_called(name: str) -> Family:
    """`group/family`, or a bare name, which stands for the family in the first group that has it."""
    wanted_group, _, name_in_group = name.rpartition("/")
    for group in GROUP_NAMES:
        if wanted_group in ("", group) and name_in_group in load(group).FAMILIES:
            return Family(group, name_in_group)
    raise LookupError(f"there is no group or family called {name}")
