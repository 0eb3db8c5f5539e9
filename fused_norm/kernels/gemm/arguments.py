"""What a GEMM kernel is launched with."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from fused_norm.kernels.gemm.spec import GemmSpec

Input = Sequence[Int64]  # its address, then its strides in elements


class GemmArguments(NamedTuple):
    """The launch has them flat, in this order. `Inputs` explains those from `a` to `loaded`."""

    rows: Int32
    period: Int32
    a: Input
    weights: Sequence[Input]
    scales: Sequence[Input]
    a_scales: Input
    adapters: Sequence[Sequence[Input]]
    biases: Sequence[Input]
    statistics: Input
    loaded: Sequence[Input]
    outputs: Sequence[Int64]
    scalars: Sequence[Float32]
    alpha: Float32
    beta: Float32
    moment_scale: Float32
    eps: Float32
    multiprocessors: Int32
    weights_are_settled: Int32  # no kernel that may still be running writes them
    counter: Int32  # from which large tiles are claimed: one that no running launch has, or else -1
    meeting: Int64  # the address of scratch memory, where blocks that split K have no cluster


def example_arguments(spec: GemmSpec) -> list[Any]:
    words = sum(1 + operand.stride_count for operand in spec.inputs) + spec.output_count
    scalars = [Float32(0)] * (spec.epilogue.scalar_count + 4)
    return [*[Int32(0)] * 2, *[Int64(0)] * words, *scalars, *[Int32(0)] * 3, Int64(0)]


def unpacked(spec: GemmSpec, arguments: Iterable[Any]) -> GemmArguments:
    remaining = iter(arguments)

    def take(count: int) -> list[Any]:
        return list(itertools.islice(remaining, count))

    rows, period = take(2)
    inputs = spec.sorted_inputs([take(1 + each.stride_count) for each in spec.inputs])
    outputs, scalars = take(spec.output_count), take(spec.epilogue.scalar_count)
    return GemmArguments(rows, period, *inputs, outputs, scalars, *remaining)
