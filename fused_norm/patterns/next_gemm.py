"""y = norm(x) is stored as before; the GEMMs that read it share launches and take in their activations."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from fused_norm.patterns.costs import Choice, choose, not_faster
from fused_norm.patterns.nodes import value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.projections import Projection, Readers
from fused_norm.patterns.rule import Context


@dataclass(frozen=True)
class NextGemm:
    switches: ClassVar[tuple[str, ...]] = ("next_gemm",)
    has_gemm: ClassVar[bool] = True
    replaces_norm: ClassVar[bool] = False
    remark: ClassVar[str | None] = None

    context: Context
    readers: Readers

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        match = cls(context, Readers.of(norm, context))
        return match if match._candidates else None

    def check(self) -> str | None:
        if reason := self.readers.check_cycle():
            return reason
        reasons = [self._check_build(*pair) for pair in self.choices.items()]
        return next(filter(None, reasons), None) if reasons else self._check(self._candidates[0])

    def rewrite(self) -> set[str]:
        for projection, choice in self.choices.items():
            projection.insert(choice.configs[0], choice.kernel_rows)
        return set().union(*(projection.absorbed for projection in self.choices))

    @cached_property
    def choices(self) -> dict[Projection, Choice]:
        """For the launches that pass their guards and pay."""
        return {each: self._choose(each) for each in self._candidates if self._check(each) is None}

    @property
    def _candidates(self) -> list[Projection]:
        """A plain product alone has nothing to fuse."""
        return [each for each in self.readers.projections if each.activation or len(each.linears) > 1]

    def _choose(self, projection: Projection) -> Choice:
        rows = value(projection.linears[0].a).shape[0]
        return choose([projection.stage()], rows, self.context.costs, forced=self.context.traffic is None)

    def _check(self, projection: Projection) -> str | None:
        if reason := projection.check(self.context):
            return reason
        if self.context.traffic and self._choose(projection).gain <= 0:
            return not_faster(value(projection.linears[0].a).shape[0])
        return None

    def _check_build(self, projection: Projection, choice: Choice) -> str | None:
        plan = projection.call(choice.configs[0], choice.kernel_rows).plan()
        return self.context.build_problem(plan.kernels(self.context.target.chip))
