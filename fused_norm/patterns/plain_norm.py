"""y = norm(x): the row kernel with nothing absorbed."""

from dataclasses import dataclass
from typing import ClassVar, Self

from fused_norm.patterns.norm import Norm
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context


@dataclass(frozen=True)
class PlainNorm(RowFusion):
    switches: ClassVar[tuple[str, ...]] = ("plain_norm",)
    remark: ClassVar[str | None] = "no residual add feeds it"

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self:
        return cls(context, norm, norm.input)
