"""`fused_norm::_head`: logits and their softmax's statistics. It exists only between our pass and our lowering."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.definition import define
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.head_launcher import STATISTICS, HeadPlan, head_launcher
from fused_norm.ops.row_launcher import RowPass
from fused_norm.ops.shapes import hint, k_major
from fused_norm.program.ir import Program
from fused_norm.program.recipe import dtype_named


class HeadCall(NamedTuple):
    """With `labels` it returns the product that each picks in place of all. It can then return gradients too."""

    a: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor | None  # (rows, 1)
    inputs: Sequence[Tensor]  # of `gradient`: fp32 (rows, 1)
    text: str  # the epilogue
    scalars: Sequence[float]
    gradient_scalars: Sequence[float]
    config: Sequence[int]
    gradient: str | None = None  # a program, from the product to its gradient
    has_da: bool = False
    dweight_dtype: torch.dtype | None = None
    has_dbias: bool = False

    @property
    def spec(self) -> GemmSpec:
        (k, n), options = map(hint, self.weight.shape), {"k_major": k_major(self.weight), "bias": self.bias is not None}
        return GemmSpec(self.a.dtype, k, (n,), Program.from_text(self.text), **options)  # type: ignore[arg-type]

    def plan(self, outputs: Sequence[str] = ()) -> HeadPlan:
        spec = self.spec
        gradient = RowPass(RowSpec(spec.ns[0], Program.from_text(self.gradient))) if self.gradient else None
        return HeadPlan(OurGemm(spec, GemmConfig(*self.config)), gradient, tuple(outputs))  # type: ignore[arg-type]

    def empty_outputs(self) -> dict[str, Tensor]:
        a, spec = self.a, self.spec
        (rows, _), (n,), program = a.shape, spec.ns, spec.epilogue
        outputs = {"picked": a.new_empty((rows, 1))}
        if self.labels is None:
            stores = enumerate(program.whole_stores)
            outputs = {f"out{at}": a.new_empty((rows, n), dtype=dtype_named(each.dtype)) for at, each in stores}
        statistics = STATISTICS[: 1 + len(program.stores) - len(program.whole_stores)]
        outputs |= {name: a.new_empty((rows, 1), dtype=torch.float32) for name in statistics}
        if self.has_da:
            outputs["da"] = a.new_empty((rows, spec.k))
        if self.dweight_dtype:
            order = (1, 0) if spec.k_major else (0, 1)
            outputs["dweight"] = torch.empty_permuted((spec.k, n), order, dtype=self.dweight_dtype, device=a.device)
        return outputs | ({"dbias": a.new_empty((n,), dtype=torch.float32)} if self.has_dbias else {})

    def launch_arguments(self, buffers: "HeadCall", outputs: Sequence[Any]) -> list[Any]:
        return [*buffers[:4], list(buffers.inputs), list(outputs), list(self.scalars), list(self.gradient_scalars)]


def _interpret(call: HeadCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    head_launcher(call.plan(list(outputs)), chip)(*call.launch_arguments(call, list(outputs.values())))


head = define("_head", HeadCall, _interpret)
