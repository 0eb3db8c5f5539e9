"""y = norm(x) is stored as before; the GEMMs that read it share launches and take in their activations."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from fused_norm.kernels.gemm.config import SKINNY_ROWS
from fused_norm.ops.shapes import hint, symbols
from fused_norm.patterns.norm import Norm
from fused_norm.planning.costs import Choice, not_faster
from fused_norm.planning.projections import Projection, Readers
from fused_norm.planning.rule import Context, Rule


@dataclass(frozen=True)
class NextGemm(Rule):
    switches: ClassVar[tuple[str, ...]] = ("next_gemm",)
    has_gemm: ClassVar[bool] = True
    replaces_norm: ClassVar[bool] = False

    context: Context
    readers: Readers

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        match = cls(context, Readers.of(norm, context))
        return match if match._candidates else None

    def check(self) -> str | None:
        if reason := self.readers.check_cycle():
            return reason
        if not self.choices:
            return next(verdict for verdict in self._verdicts.values() if isinstance(verdict, str))
        return next(filter(None, (self._check_build(*pair) for pair in self.choices.items())), None)

    def rewrite(self) -> set[str]:
        for projection, choice in self.choices.items():
            projection.insert(choice.routes[0])
        return set().union(*(projection.absorbed for projection in self.choices))

    @property
    def choices(self) -> dict[Projection, Choice]:
        """For the launches that pass their guards and pay."""
        return {each: verdict for each, verdict in self._verdicts.items() if isinstance(verdict, Choice)}

    @property
    def _candidates(self) -> list[Projection]:
        return list(filter(self._may_gain, self.readers.projections))

    def _may_gain(self, projection: Projection) -> bool:
        """A plain product alone has nothing to fuse. With few rows, it loads its weights while the norm runs."""
        is_skinny = not symbols(projection.row_count) and hint(projection.row_count) <= SKINNY_ROWS[-1]
        return bool(projection.activation) or len(projection.linears) > 1 or is_skinny or self.context.batch_invariant

    @cached_property
    def _verdicts(self) -> dict[Projection, Choice | str]:
        return {each: self._judge(each) for each in self._candidates}

    def _judge(self, projection: Projection) -> Choice | str:
        if reason := projection.check(self.context):
            return reason
        choice = self.context.choose([projection.stage()], projection.row_count)
        return not_faster(projection.row_count) if self.context.traffic and choice.gain <= 0 else choice

    def _check_build(self, projection: Projection, choice: Choice) -> str | None:
        return self.context.build_problem(projection.kernels(choice.routes[0], self.context.target.chip))
