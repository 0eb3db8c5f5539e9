"""`fused_norm::_rows`: runs a program over rows. It exists only between our pass and our lowering."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowConfig, RowSpec
from fused_norm.ops.addressing import Address, Level, address_of, levels_of
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import define, times
from fused_norm.ops.row_launcher import row_kernels, row_launcher
from fused_norm.ops.shapes import Size, alignment, equal, hint
from fused_norm.program.ir import Operand, Program
from fused_norm.program.recipe import dtype_named, swizzled_shape

SCALES = ("scales", "second_scales")


class RowsCall(NamedTuple):
    """The op's arguments, in the order of its schema. The inputs broadcast against each other."""

    inputs: Sequence[Tensor]  # the program's operands
    text: str  # the program
    scalars: Sequence[float]
    factors: Sequence[Tensor | None]  # of the scalars: Python floats that Dynamo left dynamic, as 0-d CPU tensors
    recipe_inputs: Sequence[Tensor]
    dims: int = 1  # that make up a row
    order: Sequence[int] = ()  # of the other dimensions in the outputs' memory, where they are permuted
    spaced: Sequence[int] = ()  # the stores that may be given their place in a `cat`
    realigns: bool = False  # copies what is less aligned than its width, instead of taking narrower accesses
    config: Sequence[int] = ()  # the autotuner's, in place of the heuristic's
    fingerprint: str | None = None  # of this package, for Inductor's cache key where no pass of ours is in it

    @property
    def program(self) -> Program:
        return Program.from_text(self.text)

    @property
    def shape(self) -> list[Size]:
        shapes = [
            tensor.shape[-1:] if index is not None else [*tensor.shape, *[1] * missing]
            for tensor, index, missing in self._roles()
        ]
        by_dim = ([shape[-dim] for shape in shapes if len(shape) >= dim] for dim in range(max(map(len, shapes)), 0, -1))
        return [next((size for size in sizes if not equal(size, 1)), 1) for sizes in by_dim]

    @property
    def width(self) -> int:
        return math.prod(map(hint, self.shape[-self.dims :]))

    @property
    def rows(self) -> Size:
        return math.prod(self.shape[: -self.dims])

    @property
    def tuned(self) -> RowConfig | None:
        return RowConfig.from_numbers(self.config) if self.config else None

    def kernels(self, chip: Chip) -> list[Kernel]:
        return row_kernels(self.spec(), chip, self.tuned)

    def addresses(self) -> list[Address]:
        """As the program's operands take them. Rows may since have turned out to be spaced more simply."""
        shape, operands = self.shape, self.program.operands
        found = [
            address_of(tensor, shape, self._row_order(shape), missing) if index is None else None
            for tensor, index, missing in self._roles()
        ]
        pairs = zip(operands, found, strict=True)
        is_one_period = any(operand.rows == "periodic" and each and each.rows == "each" for operand, each in pairs)
        periods = (each.period for each in found if each and each.period is not None)
        period = next(periods, self.rows if is_one_period else 1)

        def strides(operand: Operand, tensor: Tensor, address: Any) -> tuple[Size, ...]:
            if operand.rows in ("none", "indexed"):
                return () if operand.rows == "none" else (tensor.stride(0), tensor.shape[0])
            if address.rows == operand.rows:
                return address.strides
            (stride,) = address.strides or (0,)
            return (stride * period, stride)[-operand._replace(terms=0).stride_count :]

        def term_stride(operand: Operand, tensor: Tensor) -> tuple[Size, ...]:
            return (tensor.stride(_terms_dim(tensor)),) if operand.terms else ()

        return [
            Address(each.rows, each.has_columns, (*strides(each, tensor, address), *term_stride(each, tensor)), period)
            for each, tensor, address in zip(operands, self.inputs, found, strict=True)
        ]

    def output_dtypes(self) -> dict[str, torch.dtype]:
        stores = {f"out{number}": dtype_named(store.dtype) for number, store in enumerate(self.program.stores)}
        return stores | {name: dtype for name, (dtype, _) in self._quantizer_outputs().items()}

    def empty_outputs(self) -> dict[str, Tensor]:
        """The quantizer's are matrices, or flat."""
        program, shape, first = self.program, self.shape, self.inputs[0]
        layout = [*self._row_order(shape), *range(len(shape) - self.dims, len(shape))]
        per_row = [*shape[: -self.dims], *[1] * self.dims]
        sizes = (per_row if program.is_statistic(store.step) else shape for store in program.stores)
        return {
            name: torch.empty_permuted(size, layout, dtype=dtype, device=first.device)
            for (name, dtype), size in zip(self.output_dtypes().items(), sizes, strict=False)
        } | {name: first.new_empty(size, dtype=dtype) for name, (dtype, size) in self._quantizer_outputs().items()}

    def spec(self) -> RowSpec:
        steps: list[Size] = [self.width]
        for tensor, address in () if self.realigns else zip(self.inputs, self.addresses(), strict=True):
            if address.has_columns:
                steps += tensor.storage_offset(), *address.strides[: 1 if address.rows == "indexed" else None]
        return RowSpec(self.width, self.program, alignment(steps), spaced=tuple(self.spaced))

    def launch_arguments(self, buffers: "RowsCall", outputs: Sequence[Any], size: Any, scalar: Any) -> list[Any]:
        """For `row_launcher`. `buffers` has what stands for the tensors; `size` and `scalar` make the numbers."""
        addresses = self.addresses()
        inputs = [[buffer, *map(size, each.strides)] for buffer, each in zip(buffers.inputs, addresses, strict=True)]
        scalars = list(map(scalar, self.scalars, buffers.factors or [None] * len(self.scalars)))
        return [
            [*inputs, *([each] for each in buffers.recipe_inputs)],
            outputs,
            size(self.rows),
            size(addresses[0].period),
            scalars,
        ]

    def can_write(self, name: str, place: Tensor) -> bool:
        """Whether that output may have the layout of `place`."""
        return name in (f"out{number}" for number in self.spaced) and self.spacing(place) is not None

    def spacing(self, output: Tensor) -> tuple[Size, ...] | None:
        """The fields of a `Spacing`, if three strides find its rows."""
        levels = levels_of(output, shape := self.shape, self._row_order(shape))
        if len(levels) > 3:
            return None
        outer, middle, inner = levels + [Level(1, 0)] * (3 - len(levels))
        return middle.size, inner.size, outer.stride, middle.stride, inner.stride

    def spacings(self, outputs: dict[str, Tensor]) -> list[Size]:
        """The launch's last arguments."""
        return [size for number in self.spaced for size in self.spacing(outputs[f"out{number}"]) or ()]

    def _roles(self) -> Iterator[tuple[Tensor, int | None, int]]:
        """Each input with the number of its index, if it has one, and how many dimensions it lacks for being one.

        Its first term stands for all.
        """
        operands = self.program.operands
        indices = {operand.indexed_by for operand in operands}
        for number, (tensor, operand) in enumerate(zip(self.inputs, operands, strict=True)):
            yield first_term(tensor) if operand.terms else tensor, operand.indexed_by, int(number in indices)

    def _row_order(self, shape: Sequence[Size]) -> Sequence[int]:
        return self.order or range(len(shape) - self.dims)

    def _quantizer_outputs(self) -> dict[str, tuple[torch.dtype, tuple[Size, ...]]]:
        if (recipe := self.program.recipe) is None:
            return {}
        rows, groups, encoding = self.rows, self.width // recipe.group, recipe.encoding
        shapes = {"rows": (rows, groups), "columns": (groups, rows), "scalar": (1,)}
        outputs: dict[str, Any] = {"codes": (dtype_named(encoding.dtype), (rows, self.width * encoding.bits // 8))}
        for name, (term, layout) in zip(SCALES, recipe.scales, strict=False):
            outputs[name] = dtype_named(term[1]), shapes.get(layout) or swizzled_shape(rows, groups)
        return outputs | ({"maxima": (torch.float32, (rows + 1,))} if recipe.has_two_stages else {})


def first_term(tensor: Tensor) -> Tensor:
    return tensor.select(_terms_dim(tensor), 0)


def _terms_dim(tensor: Tensor) -> int:
    """An index has no columns after them."""
    return -1 if tensor.dtype in (torch.int32, torch.int64) else -2


def output_names(program: Program) -> tuple[str, ...]:
    recipe = program.recipe
    quantized = ("codes", *SCALES[: len(recipe.scales)], *["maxima"] * recipe.has_two_stages) if recipe else ()
    return *(f"out{number}" for number in range(len(program.stores))), *quantized


def _interpret(call: RowsCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    arguments = call.launch_arguments(call, list(outputs.values()), int, times)
    row_launcher(call.spec(), chip, call.tuned)(*arguments, *call.spacings(outputs))


rows = define("_rows", RowsCall, _interpret)
