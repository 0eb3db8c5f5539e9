"""From the partials of a row's softmax to its maximum, the logarithm of its sum of powers, and any plain sum."""

from functools import reduce
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from fused_norm.kernels.instructions import exp, larger
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import in_memory, load, over_lanes, select, store_if, sum_over_lanes, vector_of
from fused_norm.kernels.units import WARP

LOWEST = torch.finfo(torch.float32).min
_ROWS = 4  # of a block, each with a warp


def merged_powers(maximum: Float32, total: Float32, lanes: int) -> list[Float32]:
    common = over_lanes(larger, maximum, lanes)
    return [common, sum_over_lanes(total * exp(maximum - common), lanes)]


class MergePowers:
    def __init__(self, tiles: int, has_sums: bool) -> None:
        self.tiles, self.has_sums = tiles, has_sums

    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * (4 + 2 * self.has_sums), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        """The rows, the addresses of the partials and then of the results, and the stream."""
        self.kernel(arguments[0], arguments[1:-1]).launch(
            grid=[Int32((arguments[0] - 1) // _ROWS + 1), 1, 1],
            block=[_ROWS * WARP, 1, 1],
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, rows: Int64, addresses: tuple[Int64, ...]) -> None:
        self._run(rows, addresses[: 1 + self.has_sums], addresses[1 + self.has_sums :])

    def _run(self, rows: Int64, partials: tuple[Int64, ...], outputs: tuple[Int64, ...]) -> None:
        thread = cute.arch.thread_idx()[0]
        row, lane = cutlass.min(Int64(cute.arch.block_idx()[0]) * _ROWS + thread // WARP, rows - 1), thread % WARP
        tiles = [first + lane for first in range(0, self.tiles, WARP)]
        places = [row * self.tiles + cutlass.min(tile, self.tiles - 1) for tile in tiles]

        def own_sum(terms: Any) -> Float32:
            return sum(select(tile < self.tiles, each, Float32(0.0)) for tile, each in zip(tiles, terms, strict=True))

        wait_for_previous()
        pairs = [load(in_memory(partials[0], Float32, 2 * place, 2)) for place in places]
        sums = [own_sum(in_memory(each, Float32, place, 1)[0] for place in places) for each in partials[1:]]
        let_next_start()
        maximum = reduce(larger, (Float32(pair[0]) for pair in pairs))
        maximum, total = merged_powers(maximum, own_sum(pair[1] * exp(pair[0] - maximum) for pair in pairs), WARP)
        results = maximum, Float32(cute.math.log(total)), *(sum_over_lanes(each, WARP) for each in sums)
        for address, result in zip(outputs, results, strict=True):
            store_if(lane == 0, in_memory(address, Float32, row, 1), vector_of([result]))


MergePowers.kernel.set_name_prefix("fused_norm_merge_powers", remove_cutlass_symbol=True, keep_mangled_name=False)
