"""Runs a backward program: steps over rows, with means of each row and totals of each column.

Each worker, a block or a cluster, takes every `workers`-th set of rows and keeps its own share of the totals in
registers. A later launch adds those shares up, so the order of every sum is fixed. Where the program has periods, each
period of rows has workers of its own.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.pointwise_math import apply_pointwise, spread
from fused_norm.kernels.rows.backward_config import BackwardConfig, is_staged
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.kernels.rows.reduce import RowReducer
from fused_norm.kernels.rows.stages import RowRequests, Staged
from fused_norm.kernels.rows.tile import HeldRow, RowTile
from fused_norm.kernels.tracing import in_memory, operand_type, repeat, store_if, vector_of, when, widened
from fused_norm.program.ir import Store


class BackwardArguments(NamedTuple):
    """The launch has them flat, in this order."""

    rows: Int64
    period: Int64  # all the rows, where the program has no periods
    operands: Sequence[Sequence[Int64]]  # for each, its address and its strides
    outputs: Sequence[Int64]  # of the whole stores
    partials: Int64  # fp32 (totals, periods, workers, width)
    scalars: Sequence[Float32]
    periods: Int32
    workers: Int32  # for each period


class NormBackward:
    def __init__(self, spec: RowSpec, config: BackwardConfig) -> None:
        self.spec = spec
        self.config = config

    def example_arguments(self) -> tuple[Any, ...]:
        program = self.spec.program
        words = 3 + sum(1 + operand.stride_count for operand in program.operands) + len(program.whole_stores)
        return (
            *[Int64(0)] * words,
            *[Float32(0)] * program.scalar_count,
            *[Int32(0)] * 2,
            cute.runtime.make_fake_stream(),
        )

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        row, args = self.config.row, self._unpacked(arguments[:-1])
        self.kernel(arguments[:-1]).launch(
            grid=[args.periods * args.workers * row.cluster, 1, 1],
            block=[row.threads, 1, 1],
            cluster=[row.cluster, 1, 1] if row.cluster > 1 else None,
            min_blocks_per_mp=1,
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...]) -> None:
        # Undecorated, so that its loops and branches are resolved while tracing.
        _Worker(self.spec, self.config, self._unpacked(arguments)).run()

    def _unpacked(self, arguments: Iterable[Any]) -> BackwardArguments:
        program, remaining = self.spec.program, iter(arguments)

        def take(count: int) -> list[Any]:
            return list(itertools.islice(remaining, count))

        rows, period = take(2)
        operands = [take(1 + operand.stride_count) for operand in program.operands]
        *outputs, partials = take(len(program.whole_stores) + 1)
        return BackwardArguments(rows, period, operands, outputs, partials, take(program.scalar_count), *remaining)


class _Worker:
    def __init__(self, spec: RowSpec, config: BackwardConfig, args: BackwardArguments) -> None:
        self._program, self._config, self._args, self._shared = spec.program, config, args, SmemAllocator()
        self._tile = tile = RowTile(spec.width, config.row, args.period)
        self._number = number = cute.arch.block_idx()[0] // config.row.cluster
        self._group: Any = number // args.workers if spec.program.has_periods else 0
        self._index = number - self._group * args.workers
        sets = Int32((args.period - 1) // config.row.rows_per_block + 1)
        self._iterations = (sets - 1 - self._index) // args.workers + 1
        self._reducer = RowReducer(tile, self._shared, len(spec.program.row_means), repeats=True)

        operands = dict(enumerate(spec.program.operands))
        self._staged = {
            number: Staged(*self._place(number), tile, self._shared, config.stages, not operand.has_columns)
            for number, operand in operands.items()
            if is_staged(operand)
        }
        rows = [each for number, each in self._staged.items() if operands[number].has_columns and config.uses_tma]
        self._by_tma = RowRequests(rows, tile, self._shared, config.stages) if rows else None
        self._by_thread = [each for each in self._staged.values() if each not in rows]
        self._totals = {store: HeldRow(tile, self._shared) for store in spec.program.totals}
        for total, step in itertools.product(self._totals.values(), tile.steps):
            total[step] = vector_of([Float32(0.0)] * config.row.vector)

        wait_for_previous()
        self._shared_by_rows = {
            (number, step): self._read(number, tile, step)
            for number, operand in operands.items()
            for step in (tile.steps if operand.has_columns else [0])
            if operand.rows in ("none", "grouped")
        }

    def run(self) -> None:
        for ahead in range(self._config.stages - 1):
            self._request(Int32(ahead))
        self._reducer.wait_for_peers()
        repeat(Int32(0), self._iterations, Int32(1), self._iterate)
        let_next_start()
        self._store_totals()

    def _place(self, number: int) -> tuple[cute.Pointer, Any]:
        """Where an operand starts for this worker's period, and the stride of its rows."""
        operand, (address, *strides) = self._program.operands[number], self._args.operands[number]
        inner = 0 if operand.rows in ("none", "grouped") else strides[-1]
        outer = (
            inner * self._args.period
            if operand.rows == "each"
            else 0
            if operand.rows in ("none", "periodic")
            else strides[0]
        )
        return in_memory(address, operand_type(operand.dtype), outer * self._group, 1).iterator, inner

    def _read(self, number: int, tile: RowTile, step: int) -> cute.TensorSSA:
        """Without staging."""
        start, stride = self._place(number)
        if self._program.operands[number].has_columns:
            return tile.load(start, step)
        return cute.make_tensor(start + tile.row * stride, 1).load()

    def _request(self, iteration: Int32) -> None:
        def copy() -> None:
            tile = self._tile_of(iteration)
            if self._by_tma:
                self._by_tma.request(tile, iteration)
            for operand in self._by_thread:
                operand.request(tile, iteration % self._config.stages)

        when(iteration < self._iterations, copy)
        cute.arch.cp_async_commit_group()  # even an empty one, which keeps the count that `_iterate` waits for

    def _iterate(self, iteration: Int32) -> None:
        """Each pass takes the means, and makes the stores, that the means so far allow."""
        program, stages = self._program, self._config.stages
        self._request(iteration + (stages - 1))
        cute.arch.cp_async_wait_group(stages - 1)
        if self._by_tma:
            self._by_tma.wait(iteration)
        tile, known = self._tile_of(iteration), dict[tuple[int, int], Any]()

        def value(step: int, vector: int) -> Any:
            op, arguments, parameter = program.steps[step]
            if (key := (step, vector * program.has_columns(step))) not in known:
                if op == "load":
                    known[key] = self._load(parameter, tile, iteration % stages, key[1])
                elif op == "scalar":
                    known[key] = self._args.scalars[parameter]
                else:
                    known[key] = apply_pointwise(op, *(value(each, vector) for each in arguments))
            return known[key]

        def whole(step: int, vector: int) -> cute.TensorSSA:
            return spread(value(step, vector), self._config.row.vector)

        self._reducer.begin(iteration)
        waiting, unstored = program.row_means, list(program.stores)
        while waiting or unstored:
            means = [each for each in waiting if not program.follows(program.steps[each].arguments[0], waiting)]
            due = [each for each in unstored if not program.follows(each.step, waiting)]
            shares: dict[int, Any] = dict.fromkeys(means, 0.0)
            for vector in tile.steps:
                for mean in means:
                    shares[mean] += tile.sum(whole(program.steps[mean].arguments[0], vector), vector)
                for store in due:
                    source = program.steps[store.step].arguments[0] if store in self._totals else store.step
                    self._store(store, tile, vector, whole(source, vector))
            for mean in means:
                known[mean, 0] = self._reducer.sum(shares[mean]) * (1 / tile.width)
            waiting, unstored = (
                [each for each in waiting if each not in means],
                [each for each in unstored if each not in due],
            )

    def _load(self, number: int, tile: RowTile, stage: Int32, vector: int) -> Any:
        if number in self._staged:
            values = self._staged[number].read(stage, vector)
        elif (number, vector) in self._shared_by_rows:
            values = self._shared_by_rows[number, vector]
        else:
            values = self._read(number, tile, vector)
        return widened(values) if self._program.operands[number].has_columns else Float32(values[0])

    def _store(self, store: Store, tile: RowTile, vector: int, values: cute.TensorSSA) -> None:
        def add(total: HeldRow) -> None:
            total[vector] += values

        if store in self._totals:
            return when(Boolean(tile.has_row), partial(add, self._totals[store]))
        address, row = (
            self._args.outputs[self._program.whole_stores.index(store)],
            self._args.period * self._group + tile.row,
        )
        tile.store(in_memory(address, operand_type(store.dtype), row * tile.width, 1).iterator, vector, values)

    def _store_totals(self) -> None:
        args, tile = self._args, self._tile_of(Int32(0))
        shares_columns = bool(self._totals) and tile.config.rows_per_block > 1
        exchange = HeldRow(tile, self._shared, in_shared=True) if shares_columns else None
        for index, sums in enumerate(self._totals.values()):
            row = Int64(index * args.periods * args.workers + self._number)
            row_start = in_memory(args.partials, Float32, row * tile.width, 1).iterator
            if exchange:
                _add_up_the_blocks_rows(tile, sums, exchange)
            for step in tile.steps:
                is_stored = Boolean(tile.row_in_block == 0) & Boolean(tile.has_column(step))
                store_if(is_stored, tile.vector_at(row_start, step, tile.config.vector), sums[step])

    def _tile_of(self, iteration: Int32) -> RowTile:
        return self._tile.at(self._index + iteration * self._args.workers)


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
