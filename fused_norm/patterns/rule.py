"""What a rule is, and what it may ask."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

from fused_norm.ops.building import Kernel, first_build_problem
from fused_norm.ops.target import Target
from fused_norm.patterns.costs import Costs
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.traffic import Traffic

DYNAMIC_WIDTH = "a kernel has one width, and this one is marked dynamic or Dynamo is close to its recompile_limit"


@dataclass(frozen=True)
class Context:
    target: Target
    traffic: Traffic | None  # `None` skips the profitability check
    costs: Costs
    dynamic_symbols: frozenset[str]  # sizes that must not be specialised
    switches_off: frozenset[str]
    cuda_graphs: bool
    builds_kernels: bool

    def check(self, match: "Rule") -> str | None:
        off = [switch for switch in match.switches if switch in self.switches_off]
        return f"fused_norm.config.{off[0]} is off" if off else match.check()

    def build_problem(self, kernels: Iterable[Kernel]) -> str | None:
        return first_build_problem(kernels) if self.builds_kernels and not self.target.emulated else None


class Rule(Protocol):
    replaces_norm: ClassVar[bool]  # if not, later rules still get their turn
    remark: ClassVar[str | None]  # why no more was absorbed, when no earlier rule matched

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        """Looks at the shape of the graph."""

    @property
    def switches(self) -> tuple[str, ...]:
        """In `fused_norm.config`. The rewrite needs all of them on."""

    def check(self) -> str | None:
        """The reason not to rewrite, worded for the user."""

    def rewrite(self) -> set[str]:
        """Cannot fail, and returns what it absorbed. May leave the graph out of topological order."""
