"""From each row's partials to its statistics, for where no GEMM can do that on its way."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import in_memory, inverse_root, select, store_if, vector_of

_THREADS = 128


class FinalReduce:
    def __init__(self, partials: int, eps_is_floor: bool, tile_widths: tuple[int, ...]) -> None:
        self.partials, self.eps_is_floor, self.tile_widths = partials, eps_is_floor, tile_widths

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 3, *[Float32(0)] * 2, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(
        self, partials: Int64, statistics: Int64, rows: Int64, scale: Float32, eps: Float32, stream: CUstream
    ) -> None:
        self.kernel(partials, statistics, rows, scale, eps).launch(
            grid=[Int32((rows - 1) // _THREADS + 1), 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def kernel(self, partials: Int64, statistics: Int64, rows: Int64, scale: Float32, eps: Float32) -> None:
        self._run(partials, statistics, rows, scale, eps)

    def _run(self, partials: Int64, statistics: Int64, rows: Int64, scale: Float32, eps: Float32) -> None:
        row = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
        first = (row < rows).to(Int64) * row * self.partials
        wait_for_previous()
        loaded = [in_memory(partials, Float32, first + index, 1)[0] for index in range(self.partials)]
        total, *mean = self._merged(loaded) if self.tile_widths else [sum(loaded)]
        let_next_start()
        factor = inverse_root(total * scale, eps, self.eps_is_floor)
        # A constant row is all zeros once centred, but the next product's rounding errors are not.
        results = [select(total == 0, factor * 0.0, factor), *mean] if mean else [factor]
        store_if(row < rows, in_memory(statistics, Float32, row * len(results), len(results)), vector_of(results))

    def _merged(self, partials: list[Float32]) -> list[Float32]:
        """The row's sum of squared deviations and its mean, by Chan's rule."""
        tiles, first = list(zip(self.tile_widths, partials[::2], partials[1::2], strict=True)), partials[0]
        mean = first + sum((own - first) * (width / sum(self.tile_widths)) for width, own, _ in tiles)
        return [sum(squares + (own - mean) * (own - mean) * width for width, own, squares in tiles), mean]


FinalReduce.kernel.set_name_prefix("fused_norm_final_reduce", remove_cutlass_symbol=True, keep_mangled_name=False)
