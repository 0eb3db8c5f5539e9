"""y = norm(x): the row kernel with nothing absorbed."""

from dataclasses import dataclass
from typing import ClassVar, Self

from fused_norm.patterns.norm import Norm
from fused_norm.patterns.row_fusion import RowFusion


@dataclass(frozen=True)
class PlainNorm(RowFusion):
    name: ClassVar[str] = "plain_norm"
    absorbed: ClassVar[frozenset[str]] = frozenset()
    remark: ClassVar[str | None] = "no residual add feeds it"

    @classmethod
    def match(cls, norm: Norm) -> Self:
        return cls(norm, norm.input)
