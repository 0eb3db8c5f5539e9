"""The row kernel's ops, which exist only between our pass and our lowering.

`fused_norm::_row_norm` is RMSNorm or LayerNorm, with an add or a gate before or after it.
`fused_norm::_row_quant` quantizes that, or an activation.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.recipe import Recipe, dtype_named, swizzled_shape
from fused_norm.kernels.row_config import BranchSpec, RowConfig, RowSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define, times
from fused_norm.ops.quant_launcher import quant_launcher, row_kernels
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.ops.shapes import Size, alignment, hint, row_order, row_stride

OUTPUTS = ("y", "h", "rstd", "mean")
ROW_OUTPUTS = (*OUTPUTS, "branch_rstd")
SCALES = ("scales", "second_scales")
QUANT_OUTPUTS = ("codes", *SCALES, "maxima")
# The options that concern only how h comes about.
BEFORE_THE_NORM = frozenset(
    {"h_dtype", "rounds_sum", "x_scale", "x_scale_factor"}
    | {"branch_eps", "branch_eps_factor", "branch_weight", "branch_weight_offset", "save_branch_rstd"}
)


class RowNormCall(NamedTuple):
    """The op's arguments, in the order of its schema. `kernels/row_norm.py` has the algebra."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    y_dtype: torch.dtype | None
    eps: float
    h_dtype: torch.dtype | None = None
    dims: int = 1
    centered: bool = False
    eps_is_floor: bool = False
    x_scale: float = 1.0
    weight_offset: float = 0.0
    save_rstd: bool = False
    save_mean: bool = False
    moment_scale: float | None = None
    # Python floats that Dynamo left dynamic, as 0-d CPU tensors. Each multiplies its namesake.
    eps_factor: Tensor | None = None
    x_scale_factor: Tensor | None = None
    activation: str | None = None
    recipe: str | None = None  # a `Recipe` as text
    rounds_sum: bool = False
    first_input: Tensor | None = None  # of the recipe
    second_input: Tensor | None = None
    gate: str | None = None
    residual_is_late: bool = False
    weight_is_early: bool = False
    groups: int = 1  # of the last dimension, each of which is normalised by itself
    branch_eps: float | None = None  # of an RMSNorm that x goes through first
    branch_weight: Tensor | None = None
    branch_weight_offset: float = 0.0
    branch_eps_factor: Tensor | None = None
    save_branch_rstd: bool = False
    realigns: bool = False  # copies what is less aligned than its width, instead of taking narrower accesses
    config: Sequence[int] = ()  # the autotuner's, in place of the heuristic's
    fingerprint: str | None = None  # of this package, for Inductor's cache key where no pass of ours is in it

    @property
    def inputs(self) -> list[Tensor]:
        return [each for each in (self.first_input, self.second_input) if each is not None]

    @property
    def width(self) -> int:
        return math.prod(map(hint, self.x.shape[-self.dims :])) // self.groups

    @property
    def rows(self) -> Size:
        return math.prod(self.x.shape[: -self.dims]) * self.groups

    @property
    def tuned(self) -> RowConfig | None:
        return RowConfig.from_numbers(self.config) if self.config else None

    def kernels(self, chip: Chip) -> list[Kernel]:
        return row_kernels(self.spec(), chip, self.tuned)

    def row_strides(self) -> tuple[Any, Any]:
        """Of x and the residual, each `None` if the kernel cannot address it."""
        order = row_order(self.x, self.dims)
        return row_stride(self.x, order), 0 if self.residual is None else row_stride(self.residual, order)

    def output_dtypes(self) -> dict[str, torch.dtype]:
        """Those of `ROW_OUTPUTS` and `QUANT_OUTPUTS` that are asked for."""
        saves = self.save_rstd, self.save_mean, self.save_branch_rstd
        statistics = [torch.float32 if saved else None for saved in saves]
        dtypes = zip(ROW_OUTPUTS, (self.y_dtype, self.h_dtype, *statistics), strict=True)
        quantized = {name: dtype for name, (dtype, _) in self._quant_outputs().items()}
        return {name: dtype for name, dtype in dtypes if dtype is not None} | quantized

    def empty_outputs(self) -> dict[str, Tensor]:
        """They are dense, with their rows in the order of x's. The quantizer's are matrices, or flat."""
        x = self.x
        layout = [*row_order(x, self.dims), *range(x.ndim - self.dims, x.ndim)]
        per_row = (*x.shape[: -self.dims], *[1] * (self.dims - 1), self.groups)
        return {
            name: torch.empty_permuted(x.shape if name in ("y", "h") else per_row, layout, dtype=dtype, device=x.device)
            for name, dtype in self.output_dtypes().items()
            if name in ROW_OUTPUTS
        } | {name: x.new_empty(size, dtype=dtype) for name, (dtype, size) in self._quant_outputs().items()}

    def _quant_outputs(self) -> dict[str, tuple[torch.dtype, tuple[Size, ...]]]:
        if self.recipe is None:
            return {}
        recipe, rows = Recipe.from_text(self.recipe), self.rows
        groups, encoding = self.width // recipe.group, recipe.encoding
        shapes = {"rows": (rows, groups), "columns": (groups, rows), "scalar": (1,)}
        outputs: dict[str, Any] = {"codes": (dtype_named(encoding.dtype), (rows, self.width * encoding.bits // 8))}
        for name, (term, layout) in zip(SCALES, recipe.scales, strict=False):
            outputs[name] = dtype_named(term[1]), shapes.get(layout) or swizzled_shape(rows, groups)
        return outputs | ({"maxima": (torch.float32, (rows + 1,))} if recipe.has_two_stages else {})

    def spec(self) -> RowSpec:
        width = self.width
        inputs = {"x": self.x, "residual": self.residual, "weight": self.weight, "bias": self.bias}
        offsets = [tensor.storage_offset() for tensor in (*inputs.values(), self.branch_weight) if tensor is not None]
        branch_weight = None if self.branch_weight is None else self.branch_weight.dtype
        dtypes: dict[str, Any] = {name: tensor.dtype for name, tensor in inputs.items() if tensor is not None}
        return RowSpec(
            width,
            **dtypes,
            y=self.y_dtype,
            h=self.h_dtype,
            centered=self.centered,
            eps_is_floor=self.eps_is_floor,
            save_rstd=self.save_rstd,
            save_mean=self.save_mean,
            moment_scale=self.moment_scale,
            alignment=alignment([width] if self.realigns else [width, *offsets, *self.row_strides()]),
            activation=self.activation,
            rounds_sum=self.rounds_sum,
            recipe=Recipe.from_text(self.recipe) if self.recipe else None,
            gate=self.gate,
            residual_is_late=self.residual_is_late,
            weight_is_early=self.weight_is_early,
            groups=self.groups,
            branch=None if self.branch_eps is None else BranchSpec(branch_weight, self.save_branch_rstd),
        )


def _interpret(call: RowNormCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    scalars = times(call.eps, call.eps_factor), times(call.x_scale, call.x_scale_factor), call.weight_offset
    row: Any = *call[:4], *map(outputs.get, OUTPUTS), call.rows, *call.row_strides(), *scalars
    if call.branch_eps is not None:
        eps = times(call.branch_eps, call.branch_eps_factor)
        row = *row, (call.branch_weight, outputs.get("branch_rstd"), eps, call.branch_weight_offset)
    if call.recipe:
        quant_launcher(call.spec(), chip, call.tuned)(call.inputs, *map(outputs.get, QUANT_OUTPUTS), *row)
    else:
        row_launcher(call.spec(), chip, call.tuned)(*row)


row_norm = define("_row_norm", RowNormCall, _interpret)
row_quant = define("_row_quant", RowNormCall, _interpret)
