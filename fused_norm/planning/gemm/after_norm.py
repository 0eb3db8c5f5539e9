"""y = norm(x) is stored as before; the GEMMs that read it share launches and take in what follows them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from torch.fx import Node

from fused_norm.kernels.gemm.candidates import SKINNY_ROWS
from fused_norm.ops.shapes import hint, symbols
from fused_norm.patterns.nodes import readers
from fused_norm.patterns.norm import Norm
from fused_norm.planning.costs import Choice
from fused_norm.planning.gemm.fused import FusedGemm
from fused_norm.planning.gemm.readers import Readers, absorbed_by, check_launch
from fused_norm.planning.region import Region
from fused_norm.planning.row_plans import rows_with_followers
from fused_norm.planning.rule import Context, Rule, note_offered


@dataclass(frozen=True)
class NextGemm(Rule):
    switches: ClassVar[tuple[str, ...]] = ("next_gemm",)
    has_gemm: ClassVar[bool] = True
    replaces_norm: ClassVar[bool] = False
    takes_readers: ClassVar[bool] = True
    called: ClassVar[str] = "the next GEMM"

    context: Context
    readers: Readers

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        """For its own output, and for each result of the steps after it."""
        if norm.dims != 1:
            return
        yield from cls._reading(norm.outputs, context)
        if widest := next(rows_with_followers(norm.still_read(), context, is_quick=True), None):
            for result in [node for node in widest.region.following_results if node not in norm.outputs]:
                yield from cls._reading([result], context)

    @classmethod
    def plans_for_codes(cls, norm: Norm, context: Context) -> Iterator[Self]:
        """For what a quantizer makes of its output."""
        if norm.dims == 1 and context.traffic.has_quantized_products:
            region = Region(norm, context.traffic, [norm.input])
            if region.grow_forward(to_quantizer=True) and region.quantizer:
                yield from cls._reading(region.quantizer.replaced["codes"], context)

    @classmethod
    def _reading(cls, forms: Sequence[Node], context: Context) -> Iterator[Self]:
        plan = cls(context, Readers.of([node for node in forms if readers(node)], context))
        note_offered(linear.steps[0] for linear in plan.readers.linears)
        return iter([plan] if plan._candidates else [])

    def check(self) -> str | None:
        if reason := self.readers.check_cycle():
            return reason
        if not self.choices:
            return next(verdict for _, verdict in self._verdicts if isinstance(verdict, str))
        return None

    def gain(self) -> float:
        return sum(choice.gain for _, choice in self.choices)

    def build(self) -> str | None:
        if problem := next(filter(None, (each.build(choice.tilings[0]) for each, choice in self.choices)), None):
            return problem
        for number, (launch, verdict) in enumerate(self._verdicts):
            if isinstance(verdict, Choice) and (reason := verdict.refute()):
                self._verdicts[number] = launch, reason
        return self.check()

    def rewrite(self) -> set[str]:
        absorbed = set[str]().union(*(absorbed_by(launch) for launch, _ in self.choices))
        for launch, choice in self.choices:
            launch.take_over(launch.add_op(choice.tilings[0]))
        return absorbed

    @property
    def choices(self) -> list[tuple[FusedGemm, Choice]]:
        """For the launches that pass their guards and pay."""
        return [(each, verdict) for each, verdict in self._verdicts if isinstance(verdict, Choice)]

    @property
    def _candidates(self) -> list[FusedGemm]:
        return list(filter(self._may_gain, self.readers.launches))

    def _may_gain(self, launch: FusedGemm) -> bool:
        """A plain product alone has nothing to fuse. With few rows, it loads its weights while the norm runs."""
        is_skinny = not symbols(launch.m) and hint(launch.m) <= SKINNY_ROWS[-1]
        is_alone = len(launch.linears) == 1 and not (launch.rows or launch.linears[0].gains_alone)
        return not is_alone or is_skinny or self.context.batch_invariant

    @cached_property
    def _verdicts(self) -> list[tuple[FusedGemm, Choice | str]]:
        return [(each, self._judge(each)) for each in self._candidates]

    def _judge(self, launch: FusedGemm) -> Choice | str:
        if reason := check_launch(launch, self.called):
            return reason
        choice = self.context.choose([launch.stage()], launch.m)
        return loss if self.context.checks_profit and isinstance(loss := choice.gain_at(launch.m), str) else choice
