"""The row kernel. In fp32, rounding only what it stores:

h    = x_scale * x + residual
mean = sum(h) / width, or 0 for RMSNorm
rstd = rsqrt(sum((h - mean)^2) / width + eps), or with eps as a floor under the root
y    = (h - mean) * rstd * (weight + weight_offset) + bias

or y = activation(x) * residual. Either may then be quantized.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.activations import activate
from fused_norm.kernels.row_config import RowConfig, RowSpec
from fused_norm.kernels.row_quantize import QuantizerArguments, RowQuantizer, store_row_amax
from fused_norm.kernels.row_reduce import RowReducer
from fused_norm.kernels.row_tile import HeldRow, RowTile
from fused_norm.kernels.scale_terms import rounded_vector
from fused_norm.kernels.tracing import ELEMENT_TYPES, inverse_root, widened


class RowArguments(NamedTuple):
    x: cute.Pointer
    residual: cute.Pointer
    weight: cute.Pointer
    bias: cute.Pointer
    y: cute.Pointer
    h: cute.Pointer
    rstd: cute.Pointer
    mean: cute.Pointer
    rows: Int64
    x_stride: Int64
    residual_stride: Int64
    eps: Float32
    x_scale: Float32
    weight_offset: Float32


class RowNorm:
    def __init__(self, spec: RowSpec, config: RowConfig) -> None:
        self.spec = spec
        self.config = config

    def example_arguments(self) -> tuple[Any, ...]:
        """Stand-ins to compile against. An absent operand keeps its place, and its pointer is never read."""
        spec = self.spec
        dtypes = spec.x, spec.residual, spec.weight, spec.bias, spec.y, spec.h, torch.float32, torch.float32
        pointers = [cute.runtime.nullptr(ELEMENT_TYPES[dtype or spec.x], cutlass.AddressSpace.gmem) for dtype in dtypes]
        return *pointers, *[Int64(0)] * 3, *[Float32(0)] * 3, *[Int64(0)] * 7, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(
        self,
        x: cute.Pointer,
        residual: cute.Pointer,
        weight: cute.Pointer,
        bias: cute.Pointer,
        y: cute.Pointer,
        h: cute.Pointer,
        rstd: cute.Pointer,
        mean: cute.Pointer,
        rows: Int64,
        x_stride: Int64,
        residual_stride: Int64,
        eps: Float32,
        x_scale: Float32,
        weight_offset: Float32,
        codes: Int64,
        scales: Int64,
        second_scales: Int64,
        maxima: Int64,
        maxima_count: Int64,
        first_input: Int64,
        second_input: Int64,
        stream: CUstream,
    ) -> None:
        config = self.config
        args = RowArguments(
            x, residual, weight, bias, y, h, rstd, mean, rows, x_stride, residual_stride, eps, x_scale, weight_offset
        )
        quantizer = QuantizerArguments(codes, scales, second_scales, maxima, maxima_count, first_input, second_input)
        row_groups = Int32((rows + config.rows_per_block - 1) // config.rows_per_block)
        self.kernel(args, quantizer).launch(
            grid=[row_groups * config.cluster, 1, 1],
            block=[config.threads, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 and self.spec.reductions else None,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, args: RowArguments, quantizer: QuantizerArguments) -> None:
        self._run(args, quantizer)  # undecorated, so that its loops and branches are resolved while tracing

    def _run(self, args: RowArguments, quantizer_args: QuantizerArguments) -> None:
        spec = self.spec
        shared = SmemAllocator()
        tile = RowTile(spec.width, self.config, args.rows)
        row = HeldRow(tile, shared)
        reducer = RowReducer(tile, shared, spec.reductions)

        # The kernel before this one may write any input, the weight too. Until it is done, only L2 may be warmed.
        for pointer, dtype in ((args.weight, spec.weight), (args.bias, spec.bias)):
            if dtype is not None:
                tile.prefetch_once(pointer)
        cute.arch.griddepcontrol_wait()

        quantizer = None
        if spec.recipe and not spec.only_measures:
            quantizer = RowQuantizer(spec.recipe, quantizer_args, tile, self.config.converts_e2m1)
        results = self._activated(args, tile, row) if spec.activation else self._normalised(args, tile, row, reducer)
        for step, values in enumerate(results):
            if spec.y is not None:
                tile.store(args.y + tile.row * spec.width, step, values)
            if spec.recipe:
                row[step] = values
        if quantizer:
            quantizer.store(row, reducer)
        elif spec.recipe:
            store_row_amax(spec.recipe, quantizer_args, tile, row, reducer)

    def _activated(self, args: RowArguments, tile: RowTile, row: HeldRow) -> Iterator[cute.TensorSSA]:
        assert self.spec.activation is not None
        for step in tile.steps:
            x, factor = self._inputs(args, tile, step)
            row[step] = activate(self.spec.activation, x) * (1.0 if factor is None else factor)
        cute.arch.griddepcontrol_launch_dependents()
        return (row[step] for step in tile.steps)

    def _normalised(
        self, args: RowArguments, tile: RowTile, row: HeldRow, reducer: RowReducer
    ) -> Iterator[cute.TensorSSA]:
        spec = self.spec
        # Where registers allow, weight and bias load beside the row, which saves a second trip to memory.
        early = None if self.config.row_in_shared else [self._affine(args, tile, step) for step in tile.steps]
        for step in tile.steps:
            x, residual = self._inputs(args, tile, step)
            row[step] = x if residual is None else x * args.x_scale + residual
            if spec.rounds_sum:
                row[step] = rounded_vector(row[step], str(spec.h).removeprefix("torch."))
        if spec.h is not None:
            for step in tile.steps:
                tile.store(args.h + tile.row * spec.width, step, row[step])
        mean, rstd = self._statistics(args, tile, row, reducer)
        cute.arch.griddepcontrol_launch_dependents()

        for step in tile.steps:
            weight, bias = early[step] if early else self._affine(args, tile, step)
            values = (row[step] - mean if spec.centered else row[step]) * rstd
            if weight is not None:
                values *= widened(weight) + args.weight_offset
            yield values if bias is None else values + widened(bias)

    def _inputs(self, args: RowArguments, tile: RowTile, step: int) -> tuple[cute.TensorSSA, cute.TensorSSA | None]:
        x = widened(tile.load(args.x + tile.row * args.x_stride, step))
        if self.spec.residual is None:
            return x, None
        return x, widened(tile.load(args.residual + tile.row * args.residual_stride, step))

    def _affine(self, args: RowArguments, tile: RowTile, step: int) -> tuple[cute.TensorSSA | None, ...]:
        operands = (args.weight, self.spec.weight), (args.bias, self.spec.bias)
        return tuple(None if dtype is None else tile.load(pointer, step) for pointer, dtype in operands)

    def _statistics(
        self, args: RowArguments, tile: RowTile, row: HeldRow, reducer: RowReducer
    ) -> tuple[Float32, Float32]:
        spec = self.spec
        mean = Float32(0.0)
        if spec.centered:
            mean = reducer.sum(sum(tile.sum(row[step], step) for step in tile.steps)) / spec.width
        deviations = (row[step] - mean if spec.centered else row[step] for step in tile.steps)
        squares = reducer.sum(sum(tile.sum(d * d, step) for step, d in enumerate(deviations)))
        rstd = inverse_root(squares * (spec.moment_scale or 1 / spec.width), args.eps, spec.eps_is_floor)
        if spec.save_rstd:
            tile.store_per_row(args.rstd, rstd)
        if spec.save_mean:
            tile.store_per_row(args.mean, mean)
        return mean, rstd


RowNorm.kernel.set_name_prefix("fused_norm_row", remove_cutlass_symbol=True, keep_mangled_name=False)
