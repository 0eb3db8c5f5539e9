"""`fused_norm::_norm_backward`: a norm's gradients. It exists only between our pass and our lowering."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import CHIPS, Chip
from fused_norm.kernels.rows.backward_config import BackwardConfig, BackwardSpec, choose_backward_config
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define
from fused_norm.ops.shapes import Size, hint

DXS = "dx", "second_dx"
COLUMN_SUMS = "dweight", "dbias"


class NormBackwardCall(NamedTuple):
    """The op's arguments, in the order of its schema. `kernels/rows/backward.py` has the algebra."""

    x: Tensor
    rstd: Tensor
    mean: Tensor | None
    weight: Tensor | None
    dresidual: Tensor | None
    dys: Sequence[Tensor]
    chip: str
    multiprocessors: int
    dx_dtype: torch.dtype | None
    second_dx_dtype: torch.dtype | None = None
    dweight_dtype: torch.dtype | None = None
    dbias_dtype: torch.dtype | None = None
    dims: int = 1
    weight_offset: float = 0.0
    config: Sequence[int] = ()  # the autotuner's `BackwardConfig`

    @property
    def rows(self) -> Size:
        return math.prod(self.x.shape[: -self.dims])

    def output_dtypes(self) -> dict[str, torch.dtype]:
        dtypes = {name: dtype for name in (*DXS, *COLUMN_SUMS) if (dtype := getattr(self, f"{name}_dtype"))}
        return dtypes | ({"partials": torch.float32} if dtypes.keys() & COLUMN_SUMS else {})

    def empty_outputs(self) -> dict[str, Tensor]:
        x, plan = self.x, self.plan()
        shapes: dict[str, Any] = dict.fromkeys(DXS, x.shape) | dict.fromkeys(COLUMN_SUMS, x.shape[-self.dims :])
        shapes["partials"] = len(plan.spec.column_sums), plan.most_workers, plan.spec.width
        return {name: x.new_empty(shapes[name], dtype=dtype) for name, dtype in self.output_dtypes().items()}

    def plan(self) -> BackwardPlan:
        spec = BackwardSpec(
            math.prod(map(hint, self.x.shape[-self.dims :])),
            self.x.dtype,
            tuple(dy.dtype for dy in self.dys),
            tuple(dtype for dtype in (self.dx_dtype, self.second_dx_dtype) if dtype),
            None if self.dresidual is None else self.dresidual.dtype,
            None if self.weight is None else self.weight.dtype,
            self.dweight_dtype,
            self.dbias_dtype,
            centered=self.mean is not None,
        )
        config = choose_backward_config(spec, CHIPS[self.chip])
        if self.config:
            config = BackwardConfig.from_numbers(self.config)
        return BackwardPlan(spec, config, config.workers(self.multiprocessors))

    def kernels(self, chip: Chip) -> list[Kernel]:
        return self.plan().kernels(chip)

    def launch_arguments(self, inputs: "NormBackwardCall", outputs: dict[str, Any], rows: Any) -> list[Any]:
        """With whatever stands for the tensors in `inputs` and `outputs`."""
        groups = ([outputs[name] for name in names if name in outputs] for names in (DXS, COLUMN_SUMS))
        return [*inputs[:5], list(inputs.dys), *groups, outputs.get("partials"), rows, self.weight_offset]


def _interpret(call: NormBackwardCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    dense = NormBackwardCall(*compat.tree_map_only(Tensor, Tensor.contiguous, tuple(call)))
    backward_launcher(call.plan(), chip)(*call.launch_arguments(dense, outputs, call.rows))


norm_backward = define("_norm_backward", NormBackwardCall, _interpret)
