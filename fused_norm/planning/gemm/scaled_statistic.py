"""GEMM -> [add ->] (h * gamma, rstd): a chain's first stage that the model spells out itself, as `gemm_rms` does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch.fx import Node

from fused_norm.ops.shapes import same_shape, symbols
from fused_norm.patterns.moment import Moment
from fused_norm.patterns.nodes import MUL, is_cast, is_op, readers, sole_reader, value
from fused_norm.patterns.norm import Norm, match_weight
from fused_norm.planning.gemm.before_norm import GemmNorm
from fused_norm.planning.rule import Context
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class _Halves(Norm):
    """Its output lacks the factor rstd."""

    @property
    def results(self) -> tuple[Node, ...]:
        return *self.outputs, *self.rstds


@dataclass(frozen=True)
class ScaledStatistic(GemmNorm):
    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        if halves := next(_with_scaled_input(norm, norm.input), None):
            dtype = value(halves.outputs[0]).dtype
            yield from (plan for plan in super().plans(halves, context) if plan.linear.dtype == dtype)

    def check(self) -> str | None:
        if symbols(value(self.linear.a).shape[0]):
            return Cause.DYNAMIC_SIZE(
                "its row count is dynamic, and only our GEMM stores the weighted sum without rstd"
            )
        return super().check()


def _with_scaled_input(statistic: Norm, h: Node) -> Iterator[_Halves]:
    rows = Moment(h, (value(h).ndim - 1,), 1.0)
    for reader in readers(h):
        if is_cast(reader):
            yield from _with_scaled_input(statistic, reader)
        elif is_op(reader, *MUL) and same_shape(value(reader).shape, value(h).shape):
            factor = next((arg for arg in reader.args if arg is not h), None)
            if weight := match_weight(factor, rows):
                output = cast if (cast := sole_reader(reader)) and is_cast(cast) else reader
                yield replace(_Halves(**vars(statistic)), outputs=(output,), weight=weight[0], weight_offset=weight[1])
