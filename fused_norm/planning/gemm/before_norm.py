"""A GEMM takes the steps that lead from it to a norm into its epilogue. The row kernel does the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch

from fused_norm.ops.shapes import equal
from fused_norm.patterns.nodes import ADD, is_op, keeps_rows, readers_through_views, strip, value
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing
from fused_norm.planning.costs import Choice
from fused_norm.planning.gemm.fused import FusedGemm
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.row_plans import rows_up_to
from fused_norm.planning.rule import Context, Plans, Rule
from fused_norm.program import parts
from fused_norm.program.ir import Store
from fused_norm.program.recipe import dtype_named, name_of
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class GemmNorm(Rule):
    has_gemm: ClassVar[bool] = True

    linear: Linear
    rows: RowFusion  # whose one product is the linear's result
    defers: bool = False  # only gathers partials, and leaves the statistics to whatever follows

    @classmethod
    def before(cls, rows: RowFusion, defers: bool = False) -> Iterator[Self]:
        """For each GEMM that leads to the region's anchor. The last to run comes first: nothing has to wait for it."""
        region, linears = rows.region, set()
        for node in region.leading_operands if region.dims == 1 else ():
            linear = Linear.ending_at(strip(node, keeps_rows)) if region.is_whole(node) else None
            if linear and equal(value(linear.result).shape[-1], region.shape[-1]):
                longer = Linear.starting_at(linear.steps[0])
                linears.add(longer if longer and longer.result in region.leading else linear)
        for linear in sorted(linears, key=lambda each: each.result, reverse=True):
            yield cls(linear, replace(rows, products=(linear.result,)), defers)

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        """For a statistic alone."""
        return (plan for rows in rows_up_to(norm, context) for plan in cls.before(rows, defers=True))

    @property
    def switches(self) -> tuple[str, ...]:
        return "gemm_norm", *self.rows.switches

    @property
    def absorbed(self) -> set[str]:
        return {"gemm", *self.rows.absorbed}

    def check(self) -> str | None:
        bare = FusedGemm(self.rows.context, (self.linear,), self.rows, (("defers", self.defers),))
        return bare.check_linears("its GEMM") or bare.check_region() or self._check_cut()

    def gain(self) -> float | str:
        return self.gemm.check_neighbours() or self.choice.gain_at(self.gemm.m)

    def build(self) -> str | None:
        return self.gemm.build(self.choice.tilings[0]) or self.choice.refute()

    def rewrite(self) -> set[str]:
        absorbed = self.absorbed
        self.rows.credit_other_norms(absorbed)
        self.gemm.take_over(self.gemm.add_op(self.choice.tilings[0]))
        return absorbed

    @cached_property
    def gemm(self) -> FusedGemm:
        option = ("defers", True) if self.defers else ("h_dtype", self._h_dtype)
        return FusedGemm(self.rows.context, (self.linear,), self.rows, (option,))

    @cached_property
    def choice(self) -> Choice:
        return self.rows.context.choose([self.gemm.stage()], self.gemm.m)

    def _check_cut(self) -> str | None:
        context, program = self.rows.context, self.rows.source.program
        if self.defers:
            if context.batch_invariant:
                return Cause.BATCH_INVARIANT(
                    "under batch_invariant, its squares are not summed in a GEMM, whose tiles depend on the row count"
                )
            if parts.deferred(program):
                return None
            if self.rows.region.anchor.centered:
                return Cause.DEPENDENCY("its statistics, or a step after it, are needed beside its output")
            return Cause.NUMERICS("its bias, or a step after it, does not commute with the next GEMM")
        if parts.first_norm(program) is None or not parts.around_first_reduction(program, name_of(self._h_dtype)):
            return Cause.DEPENDENCY("its GEMM's output is needed after the norm too")
        if context.may_be_recomputed and program.steps[self._h_step].op not in ("load", "round"):
            return Cause.RECOMPUTATION(
                "its input would be rounded after our GEMM, but not where a backward computes it again"
            )
        return None

    @property
    def _h_step(self) -> int:
        program = self.rows.source.program
        return program.steps[parts.first_norm(program) or 0].arguments[0]

    @cached_property
    def _h_dtype(self) -> torch.dtype:
        """In which the first norm's input passes from the GEMM to the row kernel."""
        program, region = self.rows.source.program, self.rows.region
        op, _, parameter = program.steps[self._h_step]
        if op in ("load", "round"):
            return dtype_named(parameter) if op == "round" else value(self.linear.result).dtype
        norms = (norm for norm in region.distinct_norms if editing.depends_on([norm.input], [self.linear.result]))
        own = value(strip(min(norms, key=lambda norm: norm.root).input, keeps_rows)).dtype
        if Store(self._h_step, name_of(own)) in program.stores:
            return own
        # A stream is at its largest where it ends. Inductor never rounds that sum, and the error would go straight out.
        following = (reader for y in region.results for reader in readers_through_views(y))
        goes_on = any(is_op(reader, *ADD) and reader not in region.site for reader in following)
        return own if goes_on and Store(self._h_step, "float32") not in program.stores else torch.float32


def with_gemms(plans: Plans) -> Plans:
    """Each plan for the row kernel, and before it those that take in a GEMM too."""

    def listed(norm: Norm, context: Context) -> Iterator[Rule]:
        for plan in plans(norm, context):
            if isinstance(plan, RowFusion):
                yield from GemmNorm.before(plan)
            yield plan

    return listed
