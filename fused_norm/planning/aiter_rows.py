"""The only plan on ROCm: a region that is one of AITER's two calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.aiter_launcher import exceeded_aiter_limit, roles_in
from fused_norm.ops.rows import rows
from fused_norm.ops.shapes import equal, is_row_major
from fused_norm.patterns.norm import Norm
from fused_norm.planning.joins import Join
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.row_plans import regions_up_to
from fused_norm.planning.rule import Context
from fused_norm.reasons import Cause, code_in


@dataclass(frozen=True)
class AiterRows(RowFusion):
    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        return (cls(context, region) for region in regions_up_to(norm, context))

    def check(self) -> str | None:
        if self.context.is_for_cpp:
            return Cause.SETTING("AITER is called from Python, which cpp_wrapper and AOTInductor leave out")
        if self.context.may_be_recomputed:
            return Cause.DEVICE("on ROCm a norm goes to AITER only in inference")
        if self.context.batch_invariant:
            return Cause.BATCH_INVARIANT("whether AITER is used depends on the row count")
        return super().check()

    def build(self) -> str | None:
        """`force` keeps what is slower, but not what is wrong."""
        reason = self.context.costs.refute(rows, self.call, self.region.site)
        return None if code_in(reason) == Cause.NOT_FASTER.value and not self.context.checks_profit else reason

    @cached_property
    def joins(self) -> dict[int, Join]:
        return {}

    @cached_property
    def _config(self) -> tuple[int, ...]:
        return ()

    def _check_limits(self) -> str | None:
        call, spec = self.call, self.spec
        if (roles := roles_in(spec.program)) is None:
            return Cause.DEVICE(
                "on ROCm, AITER takes only an RMSNorm with a weight, alone or after an add that is kept"
            )
        dtypes = {*(each.dtype for each in call.inputs), *call.output_dtypes().values()}
        if limit := exceeded_aiter_limit(spec.width, dtypes, adds=len(roles.terms) == 2):
            return limit
        are_whole = all(equal(call.inputs[number].numel(), call.rows * spec.width) for number in roles.terms)
        if call.order or not (are_whole and all(map(is_row_major, call.inputs))) or spec.alignment < FULL_ALIGNMENT:
            return Cause.LAYOUT("AITER is given only contiguous, aligned rows that are not broadcast")
        return None
