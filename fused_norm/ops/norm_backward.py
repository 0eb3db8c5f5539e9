"""`fused_norm::_norm_backward`: runs a backward program. It exists only between our pass and our lowering."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.chips import CHIPS, Chip
from fused_norm.kernels.rows.backward_config import BackwardConfig, choose_backward_config
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define, times
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.shapes import Size


class NormBackwardCall(NamedTuple):
    """The op's arguments, in the order of its schema. `RowsCall` explains those that it has too."""

    inputs: Sequence[Tensor]
    text: str
    scalars: Sequence[float]
    factors: Sequence[Tensor | None]
    chip: str
    multiprocessors: int
    dims: int = 1
    order: Sequence[int] = ()
    config: Sequence[int] = ()  # the autotuner's `BackwardConfig`

    @property
    def rows(self) -> Size:
        return self.over_rows.rows

    @property
    def periods(self) -> Size:
        period: Any = self.over_rows.addresses()[0].period
        return self.rows // period if self.over_rows.program.has_periods else 1

    @property
    def over_rows(self) -> RowsCall:
        return RowsCall(self.inputs, self.text, self.scalars, self.factors, (), self.dims, self.order)

    def empty_outputs(self) -> dict[str, Tensor]:
        call, plan = self.over_rows, self.plan()
        outputs, program, width = call.empty_outputs(), plan.spec.program, plan.spec.width
        for name, store in zip(list(outputs), program.stores, strict=True):
            if shape := {"column_sum": (width,), "group_sum": (self.periods, width)}.get(program.steps[store.step].op):
                outputs[name] = outputs[name].new_empty(shape)
        workers = plan.most_workers + (self.periods if program.has_periods else 0)
        partials = self.inputs[0].new_empty((len(program.totals), workers, width), dtype=torch.float32)
        return outputs | ({"partials": partials} if program.totals else {})

    def plan(self) -> BackwardPlan:
        spec = self.over_rows.spec()
        config = (
            BackwardConfig.from_numbers(self.config) if self.config else choose_backward_config(spec, CHIPS[self.chip])
        )
        return BackwardPlan(spec, config, config.workers(self.multiprocessors))

    def kernels(self, chip: Chip) -> list[Kernel]:
        return self.plan().kernels(chip)

    def launch_arguments(
        self, buffers: "NormBackwardCall", outputs: Sequence[Any], size: Any, scalar: Any
    ) -> list[Any]:
        return self.over_rows.launch_arguments(buffers.over_rows, outputs, size, scalar)


def _interpret(call: NormBackwardCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    backward_launcher(call.plan(), chip)(*call.launch_arguments(call, list(outputs.values()), int, times))


norm_backward = define("_norm_backward", NormBackwardCall, _interpret)
