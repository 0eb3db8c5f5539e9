"""activation(x) [* factor] and its gradients, for the row counts at which cuBLAS takes our GEMM's place."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.activations import activate, gradients
from fused_norm.kernels.gemm.config import VECTOR
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, load, store_if, when

_THREADS = 128


class Pointwise:
    def __init__(self, activation: str, gated: bool, dtype: torch.dtype, width: int) -> None:
        self.activation, self.gated, self.dtype, self.vectors = activation, gated, dtype, width // VECTOR

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 5, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, x: Int64, factor: Int64, out: Int64, rows: Int64, stride: Int64, stream: CUstream) -> None:
        blocks = Int32((rows * self.vectors - 1) // _THREADS + 1)
        self.kernel(x, factor, out, rows, stride).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def kernel(self, x: Int64, factor: Int64, out: Int64, rows: Int64, stride: Int64) -> None:
        self._run(x, factor, out, rows, stride)

    def _run(self, x: Int64, factor: Int64, out: Int64, rows: Int64, stride: Int64) -> None:
        dtype, count = ELEMENT_TYPES[self.dtype], rows * self.vectors
        own = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
        index = cutlass.Uint64(cutlass.min(own, count - 1))
        offset = Int64(index // self.vectors) * stride + Int64(index % self.vectors) * VECTOR
        wait_for_previous()
        values = activate(self.activation, load(in_memory(x, dtype, offset, VECTOR)).to(Float32))
        if self.gated:
            values *= load(in_memory(factor, dtype, offset, VECTOR)).to(Float32)
        let_next_start()
        store_if(own < count, in_memory(out, dtype, own * VECTOR, VECTOR), values)


class PointwiseGradient:
    """On dense tensors. `dx` holds the result's gradient until it is overwritten."""

    def __init__(self, activation: str, products: int, dtype: torch.dtype) -> None:
        self.activation, self.products, self.dtype = activation, products, dtype

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 5, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, x: Int64, factor: Int64, dx: Int64, dfactor: Int64, count: Int64, stream: CUstream) -> None:
        blocks = Int32((count - 1) // (VECTOR * _THREADS) + 1)
        self.kernel((x, factor), (dx, dfactor), count).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def kernel(self, inputs: tuple[Int64, Int64], outputs: tuple[Int64, Int64], count: Int64) -> None:
        self._run(inputs, outputs, count)

    def _run(self, inputs: tuple[Int64, Int64], outputs: tuple[Int64, Int64], count: Int64) -> None:
        dtype = ELEMENT_TYPES[self.dtype]
        offset = (Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]) * VECTOR

        def run() -> None:
            sources = (in_memory(address, dtype, offset, VECTOR) for address in (outputs[0], *inputs[: self.products]))
            results = gradients(self.activation, *(load(source).to(Float32) for source in sources))
            for address, result in zip(outputs, results, strict=False):
                store_if(cutlass.Boolean(True), in_memory(address, dtype, offset, VECTOR), result)

        wait_for_previous()
        when(offset < count, run)


PointwiseGradient.kernel.set_name_prefix(
    "fused_norm_activation_gradient", remove_cutlass_symbol=True, keep_mangled_name=False
)
Pointwise.kernel.set_name_prefix("fused_norm_activation", remove_cutlass_symbol=True, keep_mangled_name=False)
