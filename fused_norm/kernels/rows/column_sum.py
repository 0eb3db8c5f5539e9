"""Adds up the workers' fp32 shares of a backward's totals, in a fixed order."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, select, store_if, sum_over_lanes, vector_of
from fused_norm.kernels.units import WARP, ceil_div

_COLUMNS = 16  # of a block; the rest of its threads divide the workers among them
_SLICES = WARP


class ColumnSum:
    def __init__(self, width: int, dtypes: tuple[torch.dtype, ...], most_workers: int) -> None:
        self.width, self.dtypes, self.most_workers = width, dtypes, most_workers

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * (1 + len(self.dtypes)), Int32(0), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        """The partials, an output for each dtype, the number of workers, and the stream."""
        self.kernel(arguments[0], arguments[1:-2], arguments[-2]).launch(
            grid=[ceil_div(self.width, _COLUMNS), 1, 1],
            block=[_COLUMNS * _SLICES, 1, 1],
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, partials: Int64, outputs: tuple[Int64, ...], workers: Int32) -> None:
        self._run(partials, outputs, workers)

    def _run(self, partials: Int64, outputs: tuple[Int64, ...], workers: Int32) -> None:
        thread, start = cute.arch.thread_idx()[0], cute.arch.block_idx()[0] * _COLUMNS
        layout = cute.make_layout(
            (_COLUMNS, _SLICES, len(self.dtypes)), stride=(_SLICES + 1, 1, _COLUMNS * (_SLICES + 1))
        )
        totals = SmemAllocator().allocate_tensor(Float32, layout, 16)
        column, own_slice = cutlass.min(start + thread % _COLUMNS, self.width - 1), thread // _COLUMNS

        def share(index: int, worker: Int32) -> Float32:
            row = Int64(index * workers + cutlass.min(worker, workers - 1))
            return select(worker < workers, in_memory(partials, Float32, row * self.width + column, 1)[0], Float32(0.0))

        wait_for_previous()
        for index in range(len(self.dtypes)):
            shares = [share(index, first + own_slice) for first in range(0, self.most_workers, _SLICES)]
            totals[thread % _COLUMNS, own_slice, index] = sum(shares[1:], shares[0])
        let_next_start()
        cute.arch.sync_threads()

        warp, lane = thread // WARP, thread % WARP
        for index, (address, dtype) in enumerate(zip(outputs, self.dtypes, strict=True)):
            total = sum_over_lanes(totals[warp, lane, index], WARP)
            destination = in_memory(address, ELEMENT_TYPES[dtype], start + warp, 1)
            store_if((lane == 0) & (start + warp < self.width), destination, vector_of([total]))


ColumnSum.kernel.set_name_prefix("fused_norm_column_sum", remove_cutlass_symbol=True, keep_mangled_name=False)
