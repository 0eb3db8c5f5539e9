"""GEMM -> [add ->] RMSNorm -> GEMMs: the norm has no kernel of its own.

rstd is one number a row, so it commutes with the second product:

    (h * rstd * gamma) @ weight = rstd * ((h * gamma) @ weight)
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch

from fused_norm.ops.gemm_norm import GemmNormCall
from fused_norm.ops.gemm_routes import Routes, only
from fused_norm.patterns.nodes import value
from fused_norm.patterns.norm import Norm
from fused_norm.planning.costs import Choice, Stage, not_faster, tiled_for
from fused_norm.planning.gemm_norm import GemmNorm
from fused_norm.planning.next_gemm import NextGemm
from fused_norm.planning.projections import Readers
from fused_norm.planning.rule import Context, Rule


@dataclass(frozen=True)
class GemmChain(Rule):
    has_gemm: ClassVar[bool] = True

    producer: GemmNorm
    readers: Readers

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        if norm.centered or not (producer := GemmNorm.match(norm, context)):
            return None
        readers = Readers.of(norm, context)
        return (
            cls(replace(producer, deferred=True, next_paddings=readers.paddings), readers)
            if readers.projections
            else None
        )

    @property
    def switches(self) -> tuple[str, ...]:
        return *self.producer.switches, *NextGemm.switches

    def check(self) -> str | None:
        reasons = (projection.check(self.producer.context) for projection in self.readers.projections)
        return (
            self.producer.check_site()
            or next(filter(None, reasons), None)
            or self._check_deferral()
            or self.readers.check_cycle()
            or self._check_profit()
            or self._check_build()
        )

    def rewrite(self) -> set[str]:
        call, norm = self.first_call, self.producer.norm
        outputs = self.producer.insert(self._choice.routes[0])
        deferred: dict[str, Any] = {"h": outputs["h"] if call.h_stands_for_y else None}
        if call.reduces:
            deferred |= {"rstd": outputs["rstd"]}
        else:
            deferred |= {"partials": outputs["partials"], "eps_is_floor": norm.eps_is_floor}
            deferred |= {"eps": norm.eps.number, "eps_factor": norm.eps.factor}
        for projection, routes in zip(self.readers.projections, self._next_routes, strict=True):
            projection.insert(routes, **deferred)
        return self.producer.absorbed.union(*(projection.absorbed for projection in self.readers.projections))

    @cached_property
    def first_call(self) -> GemmNormCall:
        return self.producer.call(self._choice.routes[0])

    @cached_property
    def _stages(self) -> list[Stage]:
        producer = self.producer
        call = producer.call(only(producer.context.costs.fastest(producer.stage.spec, tiled_for(producer.row_count))))
        return [projection.stage(**_row_scale(call)) for projection in self.readers.projections]

    @cached_property
    def _next_routes(self) -> list[Routes]:
        call = self.first_call
        counts = [0 if call.reduces else count for count in call.partial_counts]
        return [
            tuple(replace(route, partials=count) for route, count in zip(routes, counts, strict=True))
            for routes in self._choice.routes[1:]
        ]

    @cached_property
    def _choice(self) -> Choice:
        return self.producer.context.choose([self.producer.stage, *self._stages], self.producer.row_count)

    def _check_deferral(self) -> str | None:
        norm, call = self.producer.norm, self.producer.call()
        if not self.readers.are_all:
            return "its output has to be stored, since more than GEMMs read it"
        if self.producer.context.may_be_recomputed:
            return "its output has to be stored, so that a backward recomputes the same bits"
        if norm.bias:
            return "its bias does not commute with the next GEMM"
        if call.y_dtype != call.a.dtype:
            return "the GEMMs before and after it have different dtypes"
        if call.y_dtype == torch.float16 and (norm.weight or value(norm.input).dtype != torch.float16):
            return "in float16, a value that is not yet divided by the norm could overflow"
        return None

    def _check_profit(self) -> str | None:
        producer = self.producer
        if producer.context.traffic is None:
            return None
        if self._choice.gain <= 0:
            return not_faster(producer.row_count)
        first_side = replace(producer, deferred=False)
        apart = sum(choice.gain for choice in NextGemm(producer.context, self.readers).choices.values())
        apart += max(first_side.choice.gain, 0) if first_side.can_read_back else 0
        return "not faster: one of the GEMMs around it is better left to cuBLAS" if apart > self._choice.gain else None

    def _check_build(self) -> str | None:
        context = self.producer.context
        plans = [
            replace(projection.call(routes).plan(), gemm=projection.stage(**_row_scale(self.first_call)).spec)
            for projection, routes in zip(self.readers.projections, self._next_routes, strict=True)
        ]
        kernels = (kernel for plan in plans for kernel in plan.kernels(context.target.chip))
        return self.producer.check_build(self._choice.routes[0]) or context.build_problem(kernels)


def _row_scale(call: GemmNormCall) -> dict[str, Any]:
    """As fields of the next GEMM's spec."""
    if call.reduces:
        return {"reads_rstd": True}
    return {"partials": max(call.partial_counts), "eps_is_floor": call.eps_is_floor}
