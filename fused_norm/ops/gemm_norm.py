"""`fused_norm::_gemm_norm`: GEMM -> [add ->] norm. It exists only between our pass and our lowering."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.definition import define, times
from fused_norm.ops.gemm_norm_launcher import GemmNormPlan, gemm_norm_launcher
from fused_norm.ops.gemm_routes import from_numbers
from fused_norm.ops.shapes import hint, k_major, row_stride
from fused_norm.program.library import add_norm

OUTPUTS = ("y", "h", "rstd", "mean", "partials")


class GemmNormCall(NamedTuple):
    """`h = x_scale * (alpha * a @ weight + beta * bias) + residual`, and of its norm one of three things:

    - `y`;
    - with `deferred`, a `y` that lacks its factor rstd, which `_norm_gemm` makes up for;
    - with no `y_dtype`, only `rstd`.

    On a route to cuBLAS the row kernel follows it, and nothing is deferred. All outputs are matrices.
    """

    a: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    gamma: Tensor | None
    norm_bias: Tensor | None
    y_dtype: torch.dtype | None
    h_dtype: torch.dtype | None
    eps: float
    routes: Sequence[int]
    deferred: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    x_scale: float = 1.0
    weight_offset: float = 0.0
    moment_scale: float | None = None
    centered: bool = False
    eps_is_floor: bool = False
    save_rstd: bool = False
    save_mean: bool = False
    eps_factor: Tensor | None = None
    x_scale_factor: Tensor | None = None
    rounds_sum: bool = False  # after cuBLAS too

    @property
    def width(self) -> int:
        return hint(self.weight.shape[1])

    @property
    def residual_stride(self) -> Any:
        return 0 if self.residual is None else row_stride(self.residual, range(self.residual.ndim - 1))

    @property
    def h_stands_for_y(self) -> bool:
        """With no gamma to apply, the next GEMM reads h, and our GEMM leaves y unwritten."""
        return self.deferred and self.gamma is None and self.h_dtype == self.a.dtype

    @property
    def partial_counts(self) -> list[int]:
        """For each route."""
        spec = self.spec()
        return [route.config.column_tiles(spec)[0] if route.config else 0 for route in from_numbers(self.routes)]

    @property
    def reduces(self) -> bool:
        """Whether the final reduce is a kernel of its own."""
        counts = zip(from_numbers(self.routes), self.partial_counts, strict=True)
        too_many = any(route.config and count > route.config.most_partials for route, count in counts)
        return self.spec().sums_squares and (self.save_rstd or too_many)

    def output_dtypes(self) -> dict[str, torch.dtype]:
        """Those of `OUTPUTS` that there are."""
        statistics = self.save_rstd or self.reduces, self.save_mean, self.spec().sums_squares
        dtypes = self.y_dtype, self.h_dtype, *(torch.float32 if present else None for present in statistics)
        return {name: dtype for name, dtype in zip(OUTPUTS, dtypes, strict=True) if dtype is not None}

    def empty_outputs(self) -> dict[str, Tensor]:
        widths = dict(zip(OUTPUTS, (self.width, self.width, 1, 1, max(1, *self.partial_counts)), strict=True))
        return {
            name: self.a.new_empty((self.a.shape[0], widths[name]), dtype=dtype)
            for name, dtype in self.output_dtypes().items()
        }

    def spec(self) -> GemmSpec:
        is_vector = self.bias is not None and self.bias.ndim == 1
        return GemmSpec(
            self.a.dtype,
            hint(self.weight.shape[0]),
            (self.width,),
            k_major(self.weight),
            has_alpha=self.alpha != 1,
            bias=is_vector,
            addend=self.bias is not None and not is_vector,
            residual=_dtype(self.residual),
            output=self.h_dtype,
            sums_squares=self.deferred or self.y_dtype is None,
            gamma=_dtype(self.gamma) if self.deferred else None,
            stores_scaled=self.deferred and not self.h_stands_for_y,
        )

    def plan(self) -> GemmNormPlan:
        spec = self.spec()
        saves = [name for name in ("rstd", "mean") if name in self.output_dtypes()]
        norm = partial(
            add_norm,
            weight=_dtype(self.gamma),
            bias=_dtype(self.norm_bias),
            y=self.y_dtype,
            centered=self.centered,
            eps_is_floor=self.eps_is_floor,
            moment_scale=self.moment_scale,
            saves=tuple(saves),
            has_coefficients=True,
        )
        after_library = norm(spec.dtype, spec.residual, h=spec.residual and self.h_dtype, rounds_sum=self.rounds_sum)
        rows = RowSpec(self.width, after_library), RowSpec(self.width, norm(self.h_dtype or spec.dtype))
        return GemmNormPlan(spec, from_numbers(self.routes), *rows, self.reduces)


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _interpret(call: GemmNormCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    eps, x_scale = times(call.eps, call.eps_factor), times(call.x_scale, call.x_scale_factor)
    scalars = call.alpha, call.beta, eps, x_scale, call.weight_offset
    buffers = *call[:6], *map(outputs.get, OUTPUTS)
    gemm_norm_launcher(call.plan(), chip)(*buffers, call.residual_stride, *scalars, False)


gemm_norm = define("_gemm_norm", GemmNormCall, _interpret)
