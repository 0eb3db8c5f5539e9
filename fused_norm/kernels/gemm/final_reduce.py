"""rstd = rsqrt(scale * sum(partials[row]) + eps), for where no GEMM can fold it in."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import in_memory, inverse_root, store_if, vector_of

_THREADS = 128


class FinalReduce:
    def __init__(self, partials: int, eps_is_floor: bool) -> None:
        self.partials, self.eps_is_floor = partials, eps_is_floor

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 3, *[Float32(0)] * 2, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(
        self, partials: Int64, rstd: Int64, rows: Int64, scale: Float32, eps: Float32, stream: CUstream
    ) -> None:
        self.kernel(partials, rstd, rows, scale, eps).launch(
            grid=[Int32((rows - 1) // _THREADS + 1), 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def kernel(self, partials: Int64, rstd: Int64, rows: Int64, scale: Float32, eps: Float32) -> None:
        self._run(partials, rstd, rows, scale, eps)

    def _run(self, partials: Int64, rstd: Int64, rows: Int64, scale: Float32, eps: Float32) -> None:
        row = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
        first = (row < rows).to(Int64) * row * self.partials
        wait_for_previous()
        total = sum(in_memory(partials, Float32, first + index, 1)[0] for index in range(self.partials))
        let_next_start()
        result = inverse_root(total * scale, eps, self.eps_is_floor)
        store_if(row < rows, in_memory(rstd, Float32, row, 1), vector_of([result]))


FinalReduce.kernel.set_name_prefix("fused_norm_final_reduce", remove_cutlass_symbol=True, keep_mangled_name=False)
