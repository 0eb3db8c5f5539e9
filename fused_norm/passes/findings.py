"""What a dry run can learn beyond the report: the kernels that a compile would build, and the page's figures."""

import contextvars
from collections.abc import Iterable
from dataclasses import dataclass, field

from fused_norm.ops.building import Kernel
from fused_norm.page.figures import Figure


@dataclass(frozen=True, eq=False)
class Findings:
    wants_figures: bool = False
    wants_kernels: bool = False
    figures: list[Figure] = field(default_factory=list)
    kernels: dict[Kernel, None] = field(default_factory=dict)  # an ordered set

    def note_kernels(self, kernels: Iterable[Kernel]) -> None:
        """In the place of building them."""
        if self.wants_kernels:
            self.kernels.update(dict.fromkeys(kernels))


wanted = contextvars.ContextVar[Findings | None]("findings", default=None)  # set only during a dry run
