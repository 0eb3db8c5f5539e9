"""Writes a quantized weight out in 16 bits, for a GEMM with many rows."""

from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.gemm.accumulators import QUAD, load_scale
from fused_norm.kernels.gemm.codes import decoded_int4, decoded_pair, scale_and_zero
from fused_norm.kernels.gemm.quantization import PACKED_COLUMNS, Quantization
from fused_norm.kernels.gemm.spec import QUANTIZED_TILE_K, VECTOR
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, load, scalars_of, store_if, vector_of, widened
from fused_norm.kernels.units import WARP, ceil_div

_THREADS = PACKED_COLUMNS * WARP
_STEPS = 4  # vectors that a thread stores


class Dequantize:
    """A block takes 8 columns, and a warp 1024 along K in one of them. It is launched as a program's kernel is, with
    the weight and its scales as inputs, and N for the rows."""

    def __init__(self, quantization: Quantization, k: int, dtype: torch.dtype) -> None:
        self.quantization, self.k, self.dtype = quantization, k, dtype

    def example_arguments(self) -> tuple[Any, ...]:
        words = sum(1 + each.stride_count for each in self.quantization.weight_operands()) + 1
        return *[Int32(0)] * 2, *[Int64(0)] * words, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.kernel(arguments[2:-1]).launch(
            grid=[arguments[0] // PACKED_COLUMNS * self._parts, 1, 1],
            block=[_THREADS, 1, 1],
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...]) -> None:
        self._run(arguments[:2], arguments[2:-1], arguments[-1])

    @property
    def _parts(self) -> int:
        return ceil_div(self.k, _STEPS * WARP * VECTOR)

    def _run(self, weight: tuple[Int64, ...], scales: tuple[Int64, ...], out: Int64) -> None:
        block, lane = cute.arch.block_idx()[0], cute.arch.lane_idx()
        column = Int64(block // self._parts * PACKED_COLUMNS + cute.arch.warp_idx())
        starts = [((block % self._parts * _STEPS + step) * WARP + lane) * VECTOR for step in range(_STEPS)]
        decode = self._from_int4 if self.quantization.is_int4 else self._from_bytes
        wait_for_previous()
        vectors = [decode(weight, scales, column, cutlass.min(k, self.k - VECTOR)) for k in starts]
        let_next_start()
        for k, vector in zip(starts, vectors, strict=True):
            store_if(k < self.k, in_memory(out, ELEMENT_TYPES[self.dtype], column * self.k + k, VECTOR), vector)

    def _from_bytes(self, weight: tuple[Int64, ...], scales: tuple[Int64, ...], column: Int64, k: Int32) -> Any:
        quantization, (address, stride) = self.quantization, weight
        words = scalars_of(load(in_memory(address + column * stride + k, Int32, 0, 2)))
        pairs = [decoded_pair(word, half, quantization.weights, torch.float16) for word in words for half in range(2)]
        values = vector_of(pairs).bitcast(ELEMENT_TYPES[torch.float16]).to(Float32)
        return values * load_scale(scales, quantization.scale_dtype, 0, column)

    def _from_int4(self, weight: tuple[Int64, ...], scales: tuple[Int64, ...], column: Int64, k: Int32) -> Any:
        """Four lanes' words each hold a pair of this vector."""
        (address, stride), (scales_address, scales_stride) = weight, scales
        within = k % QUANTIZED_TILE_K
        first = column // PACKED_COLUMNS * stride + (k - within + within // 32) + column % PACKED_COLUMNS * 4 * QUAD
        group = scales_address + 2 * (k // self.quantization.group) * scales_stride
        scale = scale_and_zero(in_memory(group, Int32, column, 1)[0])
        words = (in_memory(address, Int32, first + 4 * lane, 1)[0] >> (within % 32 // 2) for lane in range(QUAD))
        return widened(vector_of([decoded_int4(word, *scale)[0] for word in words]).bitcast(ELEMENT_TYPES[self.dtype]))


Dequantize.kernel.set_name_prefix("fused_norm_dequantize", remove_cutlass_symbol=True, keep_mangled_name=False)
