"""The backward kernel of RMSNorm and LayerNorm. In fp32, rounding only what it stores:

n       = (x - mean) * rstd, with no mean for RMSNorm
g       = dy * (weight + weight_offset), where dy may come in several summands
dx      = rstd * (g - n * mean(g * n) - mean(g)) + dresidual, with no mean(g) for RMSNorm
dweight = the sum over rows of dy * n
dbias   = the sum over rows of dy

Each worker, a block or a cluster, takes every `workers`-th group of rows and keeps its own share of the last two in
registers. `column_sum.py` adds those shares up, so the order of every sum is fixed.
"""

import operator
from functools import partial, reduce
from typing import Any, NamedTuple

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.rows.backward_config import BackwardConfig, BackwardSpec
from fused_norm.kernels.rows.reduce import RowReducer
from fused_norm.kernels.rows.stages import RowRequests, Staged
from fused_norm.kernels.rows.tile import HeldRow, RowTile
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, repeat, store_if, vector_of, when, widened


class BackwardArguments(NamedTuple):
    """Addresses of dense rows, or zero for what is absent."""

    x: Int64
    rstd: Int64
    mean: Int64
    weight: Int64
    dresidual: Int64
    dys: tuple[Int64, ...]
    dxs: tuple[Int64, ...]
    partials: Int64  # fp32 (column sums, workers, width)
    rows: Int64
    workers: Int32
    weight_offset: Float32


class NormBackward:
    def __init__(self, spec: BackwardSpec, config: BackwardConfig) -> None:
        self.spec = spec
        self.config = config

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 12, Int32(0), Float32(0), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(
        self,
        x: Int64,
        rstd: Int64,
        mean: Int64,
        weight: Int64,
        dresidual: Int64,
        first_dy: Int64,
        second_dy: Int64,
        third_dy: Int64,
        first_dx: Int64,
        second_dx: Int64,
        partials: Int64,
        rows: Int64,
        workers: Int32,
        weight_offset: Float32,
        stream: CUstream,
    ) -> None:
        row, dys, dxs = self.config.row, (first_dy, second_dy, third_dy), (first_dx, second_dx)
        args = BackwardArguments(x, rstd, mean, weight, dresidual, dys, dxs, partials, rows, workers, weight_offset)
        self.kernel(args).launch(
            grid=[workers * row.cluster, 1, 1],
            block=[row.threads, 1, 1],
            cluster=[row.cluster, 1, 1] if row.cluster > 1 else None,
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, args: BackwardArguments) -> None:
        _run(self.spec, self.config, args)  # undecorated, so that its loops and branches are resolved while tracing


def _run(spec: BackwardSpec, config: BackwardConfig, args: BackwardArguments) -> None:
    worker = _Worker(spec, config, args)
    for ahead in range(config.stages - 1):
        worker.request(Int32(ahead))
    worker.reducer.wait_for_peers()
    repeat(Int32(0), worker.iterations, Int32(1), worker.iterate)
    let_next_start()
    worker.store_column_sums()


def _pointer(address: Int64, dtype: torch.dtype) -> cute.Pointer:
    return in_memory(address, ELEMENT_TYPES[dtype], 0, 1).iterator


class _Worker:
    def __init__(self, spec: BackwardSpec, config: BackwardConfig, args: BackwardArguments) -> None:
        self._spec, self._config, self._args, self._shared = spec, config, args, SmemAllocator()
        self._tile = tile = RowTile(spec.width, config.row, args.rows)
        self._index = cute.arch.block_idx()[0] // config.row.cluster
        groups = Int32((args.rows - 1) // config.row.rows_per_block + 1)
        self.iterations = (groups - 1 - self._index) // args.workers + 1
        self.reducer = RowReducer(tile, self._shared, 1 + spec.centered, repeats=True)

        def staged(address: Int64, dtype: torch.dtype, per_row: bool = False) -> Staged:
            return Staged(_pointer(address, dtype), tile, self._shared, config.stages, per_row)

        self._x, self._dys = staged(args.x, spec.x), list(map(staged, args.dys, spec.dys))
        self._dresidual = staged(args.dresidual, spec.dresidual) if spec.dresidual else None
        self._rstd = staged(args.rstd, torch.float32, per_row=True)
        self._mean = staged(args.mean, torch.float32, per_row=True) if spec.centered else None
        rows = list(filter(None, (self._x, *self._dys, self._dresidual)))
        self._by_tma = RowRequests(rows, tile, self._shared, config.stages) if config.uses_tma else None
        self._by_thread = [*([] if self._by_tma else rows), *filter(None, (self._rstd, self._mean))]
        self._sums = {name: HeldRow(tile, self._shared) for name in ("dweight", "dbias") if getattr(spec, name)}
        for sums in self._sums.values():
            for step in tile.steps:
                sums[step] = vector_of([Float32(0.0)] * config.row.vector)

        wait_for_previous()
        self._weight = spec.weight and [tile.load(_pointer(args.weight, spec.weight), step) for step in tile.steps]

    def request(self, iteration: Int32) -> None:
        def copy() -> None:
            tile = self._tile_of(iteration)
            if self._by_tma:
                self._by_tma.request(tile, iteration)
            for operand in self._by_thread:
                operand.request(tile, iteration % self._config.stages)

        when(iteration < self.iterations, copy)
        cute.arch.cp_async_commit_group()  # even an empty one, which keeps the count that `iterate` waits for

    def iterate(self, iteration: Int32) -> None:
        spec, stages = self._spec, self._config.stages
        self.request(iteration + (stages - 1))
        cute.arch.cp_async_wait_group(stages - 1)
        if self._by_tma:
            self._by_tma.wait(iteration)
        tile, stage = self._tile_of(iteration), iteration % stages
        rstd = self._rstd.read(stage)[0]

        normalised, scaled = [], []
        for step in tile.steps:
            x = widened(self._x.read(stage, step))
            n = (x - self._mean.read(stage)[0] if self._mean else x) * rstd
            dy = reduce(operator.add, (widened(each.read(stage, step)) for each in self._dys))
            when(Boolean(tile.has_row), partial(self._add_to_sums, step, {"dweight": dy * n, "dbias": dy}))
            normalised.append(n)
            scaled.append(dy * (widened(self._weight[step]) + self._args.weight_offset) if self._weight else dy)

        def row_mean(steps: Any) -> Float32:
            return self.reducer.sum(sum(map(tile.sum, steps, tile.steps))) * (1 / spec.width)

        self.reducer.begin(iteration)
        projection = row_mean(map(operator.mul, scaled, normalised))
        offset = row_mean(scaled) if spec.centered else 0.0
        for step, (g, n) in enumerate(zip(scaled, normalised, strict=True)):
            dx = (g - n * projection - offset) * rstd
            if self._dresidual:
                dx += widened(self._dresidual.read(stage, step))
            for address, dtype in zip(self._args.dxs, spec.dxs, strict=False):
                tile.store(_pointer(address, dtype) + tile.row * spec.width, step, dx)

    def store_column_sums(self) -> None:
        args, tile = self._args, self._tile_of(Int32(0))
        shares_columns = bool(self._sums) and tile.config.rows_per_block > 1
        exchange = HeldRow(tile, self._shared, in_shared=True) if shares_columns else None
        for index, sums in enumerate(self._sums.values()):
            row_start = _pointer(args.partials, torch.float32) + Int64(index * args.workers + self._index) * tile.width
            if exchange:
                _add_up_the_blocks_rows(tile, sums, exchange)
            for step in tile.steps:
                is_stored = Boolean(tile.row_in_block == 0) & Boolean(tile.has_column(step))
                store_if(is_stored, tile.vector_at(row_start, step, tile.config.vector), sums[step])

    def _tile_of(self, iteration: Int32) -> RowTile:
        return self._tile.at(self._index + iteration * self._args.workers)

    def _add_to_sums(self, step: int, terms: dict[str, cute.TensorSSA]) -> None:
        for name, sums in self._sums.items():
            sums[step] += terms[name]


def _add_up_the_blocks_rows(tile: RowTile, sums: HeldRow, exchange: HeldRow) -> None:
    """Leaves the totals with the threads of the block's first row."""

    def add(row_in_block: Int32) -> None:
        other = exchange.of_thread(row_in_block * tile.config.threads_per_row + tile.thread_in_row)
        for step in tile.steps:
            sums[step] += other[step]

    cute.arch.sync_threads()  # the last sum's readers are done
    for step in tile.steps:
        exchange[step] = sums[step]
    cute.arch.sync_threads()
    when(tile.row_in_block == 0, lambda: repeat(Int32(1), Int32(tile.config.rows_per_block), Int32(1), add))


NormBackward.kernel.set_name_prefix("fused_norm_backward", remove_cutlass_symbol=True, keep_mangled_name=False)
