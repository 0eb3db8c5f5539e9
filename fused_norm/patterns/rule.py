"""What a rule is, and what it may ask."""

from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from fused_norm.ops.target import Target
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.traffic import Traffic


@dataclass(frozen=True)
class Context:
    target: Target
    traffic: Traffic | None  # `None` skips the profitability check
    dynamic_symbols: frozenset[str]  # sizes that must not be specialised
    cuda_graphs: bool
    builds_kernels: bool


class Rule(Protocol):
    name: ClassVar[str]  # of its switch in `fused_norm.config`
    absorbed: ClassVar[frozenset[str]]
    remark: ClassVar[str | None]  # why no more was absorbed, when no earlier rule matched

    @classmethod
    def match(cls, norm: Norm) -> Self | None:
        """Looks only at the shape of the graph."""

    def check(self, context: Context) -> str | None:
        """The reason not to rewrite, worded for the user."""

    def rewrite(self) -> None:
        """Cannot fail. May leave the graph out of topological order."""
