"""What a dry run can learn beyond the report: the kernels that a compile would build, and the page's figures."""

import contextvars
from collections.abc import Iterable
from dataclasses import dataclass, field

from fused_norm.ops.building import Kernel
from fused_norm.page.figures import Figure
from fused_norm.patterns.rule import Context


@dataclass(frozen=True, eq=False)
class Findings:
    wants_figures: bool = False
    wants_kernels: bool = False
    figures: list[Figure] = field(default_factory=list)
    kernels: dict[Kernel, None] = field(default_factory=dict)  # an ordered set

    def listening_to(self, context: Context) -> Context:
        return _NotingKernels(**vars(context), noted=self.kernels) if self.wants_kernels else context


wanted = contextvars.ContextVar[Findings | None]("findings", default=None)


@dataclass(frozen=True, kw_only=True)
class _NotingKernels(Context):
    noted: dict[Kernel, None] = field(compare=False)

    def build_problem(self, kernels: Iterable[Kernel]) -> None:
        self.noted.update(dict.fromkeys(kernels))
