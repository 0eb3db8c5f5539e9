"""The row kernel. In fp32, rounding only what it stores:

x    = x, or its own RMSNorm: the branch's
h    = x_scale * x + residual, or x * gate(residual)
mean = sum(h) / width, or 0 for RMSNorm
rstd = rsqrt(sum((h - mean)^2) / width + eps), or with eps as a floor under the root
y    = (h - mean) * rstd * (weight + weight_offset) + bias

A late residual joins y in that way instead, and an early weight scales h before the statistics.
Or y = activation(x) * residual. Then y may be quantized.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.activations import activate
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.recipe import name_of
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
    branch_weight: cute.Pointer
    branch_rstd: cute.Pointer
    branch_eps: Float32
    branch_weight_offset: Float32


class RowNorm:
    def __init__(self, spec: RowSpec, config: RowConfig) -> None:
        self.spec = spec
        self.config = config

    def example_arguments(self) -> tuple[Any, ...]:
        """Stand-ins to compile against. An absent operand keeps its place, and its pointer is never read."""
        spec = self.spec

        def pointers(*dtypes: torch.dtype | None) -> list[cute.Pointer]:
            return [cute.runtime.nullptr(ELEMENT_TYPES[dtype or spec.x], cutlass.AddressSpace.gmem) for dtype in dtypes]

        row = pointers(spec.x, spec.residual, spec.weight, spec.bias, spec.y, spec.h, torch.float32, torch.float32)
        branch = *pointers(spec.branch_weight, torch.float32), *[Float32(0)] * 2
        return *row, *[Int64(0)] * 3, *[Float32(0)] * 3, *branch, *[Int64(0)] * 7, cute.runtime.make_fake_stream()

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
        branch_weight: cute.Pointer,
        branch_rstd: cute.Pointer,
        branch_eps: Float32,
        branch_weight_offset: Float32,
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
        scalars = rows, x_stride, residual_stride, eps, x_scale, weight_offset
        branch = branch_weight, branch_rstd, branch_eps, branch_weight_offset
        args = RowArguments(x, residual, weight, bias, y, h, rstd, mean, *scalars, *branch)
        quantizer = QuantizerArguments(codes, scales, second_scales, maxima, maxima_count, first_input, second_input)
        row_groups = Int32((rows + config.rows_per_block - 1) // config.rows_per_block)
        self.kernel(args, quantizer).launch(
            grid=[row_groups * config.cluster, 1, 1],
            block=[config.threads, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 and self.spec.reductions else None,
            stream=stream,
            use_pdl=can_overlap(),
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
        for pointer in self._vectors(args).values():
            tile.prefetch_once(pointer)
        wait_for_previous()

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
            x, factor = self._x(args, tile, step), self._residual(args, tile, step)
            row[step] = activate(self.spec.activation, x) * (1.0 if factor is None else widened(factor))
        let_next_start()
        return (row[step] for step in tile.steps)

    def _normalised(
        self, args: RowArguments, tile: RowTile, row: HeldRow, reducer: RowReducer
    ) -> Iterator[cute.TensorSSA]:
        spec = self.spec
        vector, residual = self._loaders(args, tile)
        xs = (self._x(args, tile, step) for step in tile.steps)
        if spec.branch:
            for step, x in enumerate(xs):
                row[step] = x
            held = (row[step] for step in tile.steps)
            scale = self._rstd(tile, reducer, held, 1 / spec.width, args.branch_eps, is_floor=False)
            if spec.branch.save_rstd:
                tile.store_per_row(args.branch_rstd, scale)
            offset = args.branch_weight_offset
            xs = (_weighted(row[step] * scale, vector("branch_weight", step), offset) for step in tile.steps)
        for step, x in enumerate(xs):
            h = self._joined(args, x, residual(step)) if spec.residual and not spec.residual_is_late else x
            row[step] = rounded_vector(h, name_of(spec.h)) if spec.rounds_sum else h
        if spec.h is not None:
            for step in tile.steps:
                tile.store(args.h + tile.row * spec.width, step, row[step])
        if spec.weight_is_early:
            for step in tile.steps:
                row[step] = _weighted(row[step], vector("weight", step), args.weight_offset)
        means, rstd = self._statistics(args, tile, row, reducer)
        let_next_start()

        for step in tile.steps:
            values = _centered(row[step], means) * rstd
            values = values if spec.weight_is_early else _weighted(values, vector("weight", step), args.weight_offset)
            values = values + widened(vector("bias", step)) if spec.bias else values
            yield self._joined(args, values, residual(step)) if spec.residual_is_late else values

    def _loaders(self, args: RowArguments, tile: RowTile) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """For the vectors by name, and the residual. Where registers allow, all load now, in one trip to memory."""
        pointers, offset = self._vectors(args), self._start(tile, stride=0)

        @functools.cache
        def vector(name: str, step: int) -> cute.TensorSSA | None:
            return tile.load(pointers[name] + offset, step) if name in pointers else None

        residual = functools.cache(functools.partial(self._residual, args, tile))
        for step in () if self.config.row_in_shared else tile.steps:
            residual(step)
            for name in pointers:
                vector(name, step)
        return vector, residual

    def _vectors(self, args: RowArguments) -> dict[str, cute.Pointer]:
        spec = self.spec
        dtypes = {"weight": spec.weight, "bias": spec.bias, "branch_weight": spec.branch_weight}
        return {name: getattr(args, name) for name, dtype in dtypes.items() if dtype}

    def _x(self, args: RowArguments, tile: RowTile, step: int) -> cute.TensorSSA:
        return widened(tile.load(args.x + self._start(tile, args.x_stride), step))

    def _residual(self, args: RowArguments, tile: RowTile, step: int) -> cute.TensorSSA | None:
        return tile.load(args.residual + self._start(tile, args.residual_stride), step) if self.spec.residual else None

    def _start(self, tile: RowTile, stride: Int64 | int) -> Int64:
        groups = self.spec.groups
        if groups == 1:
            return tile.row * stride
        return Int64(Uint64(tile.row) // groups) * stride + Int64(Uint64(tile.row) % groups) * self.spec.width

    def _joined(self, args: RowArguments, values: cute.TensorSSA, residual: cute.TensorSSA) -> cute.TensorSSA:
        gate = self.spec.gate
        return values * activate(gate, widened(residual)) if gate else values * args.x_scale + widened(residual)

    def _statistics(
        self, args: RowArguments, tile: RowTile, row: HeldRow, reducer: RowReducer
    ) -> tuple[list[Float32], Float32]:
        """The mean, as terms to subtract one after the other, and rstd."""
        spec = self.spec
        means: list[Float32] = []
        for _ in range(spec.centerings):
            total = reducer.sum(sum(tile.sum(_centered(row[step], means), step) for step in tile.steps))
            means.append(total / spec.width)
        deviations = (_centered(row[step], means) for step in tile.steps)
        rstd = self._rstd(tile, reducer, deviations, spec.moment_scale or 1 / spec.width, args.eps, spec.eps_is_floor)
        if spec.save_rstd:
            tile.store_per_row(args.rstd, rstd)
        if spec.save_mean:
            tile.store_per_row(args.mean, functools.reduce(operator.add, means))
        return means, rstd

    def _rstd(
        self, tile: RowTile, reducer: RowReducer, steps: Iterator[Any], scale: float, eps: Float32, is_floor: bool
    ) -> Float32:
        squares = reducer.sum(sum(tile.sum(values * values, step) for step, values in enumerate(steps)))
        return inverse_root(squares * scale, eps, is_floor)


def _centered(values: cute.TensorSSA, means: list[Float32]) -> cute.TensorSSA:
    return functools.reduce(operator.sub, means, values)


def _weighted(values: cute.TensorSSA, weight: cute.TensorSSA | None, offset: Float32) -> cute.TensorSSA:
    return values if weight is None else values * (widened(weight) + offset)


RowNorm.kernel.set_name_prefix("fused_norm_row", remove_cutlass_symbol=True, keep_mangled_name=False)
