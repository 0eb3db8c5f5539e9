"""The op's arguments and outputs. It exists only between our pass and our lowering."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.ops.definition import define, times
from fused_norm.ops.gemm.routes import GemmProblem, Statistics
from fused_norm.ops.gemm.tilings import from_numbers
from fused_norm.ops.plan import Plan, plan_launcher
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.shapes import equal, hint, k_major, row_stride
from fused_norm.program.ir import Program
from fused_norm.program.recipe import dtype_named, name_of

# A schema has no such defaults.
NO_VALUES: dict[str, Any] = {"scalars": (), "factors": (), "recipe_inputs": (), "scales": (), "adapters": ()}


class GemmCall(NamedTuple):
    """Runs a program whose first operands are products: `alpha * a @ weight + beta * bias`.

    Where there are more weights than that, the program only stores its product, and each weight has an output.
    `GemmProblem` explains the other options.
    """

    a: Tensor  # with the program's leading dimensions
    weights: Sequence[Tensor]
    biases: Sequence[Tensor]
    inputs: Sequence[Tensor]  # the program's other operands
    text: str  # the program
    tilings: Sequence[int]
    scalars: Sequence[float]
    factors: Sequence[Tensor | None]
    recipe_inputs: Sequence[Tensor]
    scales: Sequence[Tensor]  # of each quantized weight, then of any codes in `a`
    adapters: Sequence[Tensor]  # for each weight, a thin matrix of rows and its own weight, laid out like the first
    products: int = 1
    alpha: float = 1.0
    beta: float = 1.0
    merged: Sequence[int] = ()  # for products within one weight: their width, and where each starts
    h_dtype: torch.dtype | None = None
    defers: bool = False
    output_stride: int = 0  # that its outputs' rows may be given, in a `cat`
    # From an op that deferred. On the routes to our GEMM, `rstd` or `partials` complete `a`, or `h` in its place.
    h: Tensor | None = None
    rstd: Tensor | None = None
    partials: Tensor | None = None
    eps: float = 0.0
    eps_factor: Tensor | None = None
    eps_is_floor: bool = False
    centers: bool = False  # `rstd` has each row's mean beside it, and after the biases come the weights' sums
    quantization: str | None = None
    result_dtype: torch.dtype | None = None  # where `a` is codes

    @property
    def dtype(self) -> torch.dtype:
        return self.result_dtype or self.a.dtype

    def problem(self) -> GemmProblem:
        return GemmProblem(
            self.dtype,
            hint(self.a.shape[-1]),
            self._weight_ns,
            k_major(self.weights[0]),
            Program.from_text(self.text),
            from_numbers(self.tilings),
            self.products,
            self.biases[0].ndim if self.biases else 0,
            self.alpha,
            self.beta,
            tuple(self.merged),
            len(self.recipe_inputs),
            name_of(self.h_dtype) if self.h_dtype else None,
            self.defers,
            self.h is not None,
            self._statistics,
            self.eps_is_floor,
            self.output_stride,
            self._quantization,
            hint(self.adapters[0].shape[1]) if self.adapters else 0,
        )

    @property
    def plan_inputs(self) -> list[Tensor]:
        """In the order of the plan's names."""
        given = (each for each in (self.h, self.partials if self.rstd is None else self.rstd) if each is not None)
        return [
            self.a,
            *self.weights,
            *self.scales,
            *self.adapters,
            *self.biases,
            *given,
            *self.inputs,
            *self.recipe_inputs,
        ]

    def plan(self, weights_are_settled: bool = False) -> Plan:
        return self.problem().plan(weights_are_settled)

    def rest_call(self) -> RowsCall | None:
        """The row kernel's launch after our GEMM, as an op of its own."""
        if not (rest := (problem := self.problem()).rest):
            return None
        whole = self._rows_call()
        stored = torch.empty_like(whole.inputs[0], dtype=dtype_named(rest.operands[0].dtype))
        inputs = [stored, *(whole.inputs[number] for number in problem.rest_operands)]
        return whole._replace(inputs=inputs, text=rest.to_text())

    def can_write(self, name: str, place: Tensor) -> bool:
        """Whether that output may have the layout of `place`."""
        return bool(self.output_stride) and row_stride(place, range(place.ndim - 1)) == self.output_stride

    def empty_outputs(self) -> dict[str, Tensor]:
        a, problem = self.a, self.problem()
        own = {} if len(problem.ns) > 1 else self._rows_call().empty_outputs()
        further = problem.further_outputs.items()
        return own | {name: a.new_empty((*a.shape[:-1], width), dtype=dtype) for name, (width, dtype) in further}

    def launch_arguments(self, buffers: "GemmCall", outputs: Sequence[Any], size: Any, scalar: Any) -> list[Any]:
        """As `RowsCall` makes them, in the order of the plan's names."""
        own = self._rows_call()
        stand_ins = own._replace(
            inputs=[*[None] * self.products, *buffers.inputs],  # type: ignore[list-item]
            factors=buffers.factors,
            recipe_inputs=buffers.recipe_inputs,
        )
        inputs, _, _, period, scalars = own.launch_arguments(stand_ins, (), size, scalar)
        axis = int(k_major(self.weights[0]))

        def with_stride(buffer: Any, matrix: Tensor) -> list[Any]:
            return [buffer, size(row_stride(matrix, range(matrix.ndim - 1)))]

        def with_scale_strides(buffer: Any, scales: Tensor) -> list[Any]:
            if self._quantization and self._quantization.is_int4:
                return [buffer, size(scales.shape[1])]
            return [buffer, *(size(0 if equal(scales.shape[dim], 1) else scales.stride(dim)) for dim in range(2))]

        biases = zip(buffers.biases, self.biases, strict=True)
        adapters = zip(buffers.adapters, self.adapters, strict=True)
        statistics = buffers.partials if self.rstd is None else buffers.rstd
        inputs = [
            with_stride(buffers.a, self.a),
            *([buffer, size(each.stride(axis))] for buffer, each in zip(buffers.weights, self.weights, strict=True)),
            *map(with_scale_strides, buffers.scales, self.scales),
            *([buffer, size(each.stride(at % 2 * axis))] for at, (buffer, each) in enumerate(adapters)),
            *([buffer] if bias.ndim == 1 else with_stride(buffer, bias) for buffer, bias in biases),
            *([] if self.h is None else [with_stride(buffers.h, self.h)]),
            *([] if statistics is None else [[statistics]]),
            *inputs[self.products :],
        ]
        rows = size(math.prod(self.a.shape[:-1]))
        return [inputs, outputs, rows, period, [*scalars, scalar(self.eps, buffers.eps_factor)]]

    @property
    def _quantization(self) -> Quantization | None:
        return Quantization.from_text(self.quantization) if self.quantization else None

    @property
    def _weight_ns(self) -> tuple[int, ...]:
        columns = self._quantization.columns_per_row if self._quantization else 1
        return tuple(hint(weight.shape[1]) * columns for weight in self.weights)

    @property
    def _statistics(self) -> Statistics | None:
        if self.rstd is not None:
            return "centering" if self.centers else "rstd"
        return None if self.partials is None else "partials"

    def _rows_call(self) -> RowsCall:
        """The program alone. Only the shape of its products counts."""
        product = self.a.new_empty((*self.a.shape[:-1], (self.merged or self._weight_ns)[0]), dtype=self.dtype)
        inputs = [*[product] * self.products, *self.inputs]
        return RowsCall(inputs, self.text, self.scalars, self.factors, self.recipe_inputs)


def _interpret(call: GemmCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    plan_launcher(call._replace(output_stride=0).plan(), chip)(
        *call.launch_arguments(call, list(outputs.values()), int, times)
    )


gemm = define("_gemm", GemmCall, _interpret)
