"""One warp's attention over its tiles, with a running maximum.

Both products are transposed, so that the few queries are the tensor cores' narrow side. Of each 16 x 8 result, a lane
holds rows `lane // 4` and eight further, for queries `2 * (lane % 4)` and the next.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from fused_norm.kernels.attention.arguments import Block
from fused_norm.kernels.attention.config import MMA_N, REPLACES_SCORE, TILE
from fused_norm.kernels.attention.merge import Partials, shift_for
from fused_norm.kernels.attention.staged_tokens import StagedTokens
from fused_norm.kernels.attention.tiles import Tiles
from fused_norm.kernels.instructions import exp, larger, load_matrices, multiply_add, transposed
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, scalars_of, select, vector_of, when, widened
from fused_norm.kernels.units import ACCESS_BYTES

_ENTRIES = list(itertools.product((0, 8), (0, 1)))  # a lane's four of a result: how many rows and queries further
_STEP_BYTES = 2 * ACCESS_BYTES  # of a head, that one product takes


class RunningSoftmax:
    def __init__(self, block: Block, tiles: Tiles, new: StagedTokens) -> None:
        spec = block.spec
        self._block, self._spec, self._tiles, self._new = block, spec, tiles, new
        self._row, self._query = block.lane // 4, block.lane % 4 * 2
        self._query_tiles, self._steps = range(spec.query_tiles), range(spec.width // TILE)
        self._maxima, self._sums = (cute.make_rmem_tensor((2, spec.query_tiles), Float32) for _ in range(2))
        self._outputs = cute.make_rmem_tensor((4, len(self._steps), spec.query_tiles), Float32)
        self._biases = cute.make_rmem_tensor((4, spec.query_tiles), ELEMENT_TYPES[spec.bias or spec.dtype])
        self._maxima.fill(-math.inf)
        self._sums.fill(0.0)
        self._outputs.fill(0.0)

    def fetch_biases(self, number: Int32 | int) -> None:
        """A tile ahead of their use."""
        block, bias = self._block, self._block.args.bias
        for tile, (entry, (row, query)) in itertools.product(self._query_tiles, enumerate(_ENTRIES)):
            if self._spec.bias:
                start = block.offset(bias, *block.head_and_token(tile * MMA_N + self._query + query))
                position = cutlass.min(self._tiles.start(number) + self._row + row, block.args.positions.length - 1)
                self._biases[entry, tile] = in_memory(bias[0], self._biases.element_type, start + position, 1)[0]

    def take(self, number: Int32) -> None:
        keys, values = self._tiles.keys_and_values(number)
        scores = [self._scores(number, tile, products) for tile, products in enumerate(self._products(keys))]
        self.fetch_biases(number + 1)
        weights = [self._in_two_terms(self._weights(tile, each)) for tile, each in enumerate(scores)]
        lane = self._block.lane
        row = values + (lane % 8 + lane // 16 * 8) * self._spec.pitch + lane // 8 % 2 * ACCESS_BYTES
        for step in self._steps:
            columns = load_matrices(row + step * _STEP_BYTES, 4, transposed=True)
            for tile, terms in enumerate(weights):
                outputs = self._outputs[None, step, tile]
                for term in terms:
                    outputs.store(
                        vector_of(multiply_add([self._spec.dtype] * 2, columns, term, scalars_of(outputs.load())))
                    )

    def leave(self, partials: Partials) -> None:
        for tile in self._query_tiles:
            first = tile * MMA_N + self._query
            for step, (entry, (row, query)) in itertools.product(self._steps, enumerate(_ENTRIES)):
                partials.set_output(first + query, step * TILE + self._row + row, self._outputs[entry, step, tile])
            for query in range(2):
                statistics = self._maxima[query, tile], _over_rows(operator.add, self._sums[query, tile])
                when(self._row == 0, partial(partials.set_statistics, first + query, *statistics))

    def _products(self, keys: Int32) -> list[list[Float32]]:
        lane, spec = self._block.lane, self._spec
        row = keys + lane % TILE * spec.pitch + lane // TILE * ACCESS_BYTES
        queries = [
            self._new.query(tile * MMA_N + lane % 8) + lane // 8 % 2 * ACCESS_BYTES for tile in self._query_tiles
        ]
        products = [[Float32(0.0)] * 4 for _ in queries]
        for at in (step * _STEP_BYTES for step in self._steps):
            columns = load_matrices(row + at, 4)
            pairs = zip(queries, products, strict=True)
            products = [
                multiply_add([spec.dtype] * 2, columns, load_matrices(query + at, 2), sums) for query, sums in pairs
            ]
        return products

    def _scores(self, number: Int32, tile: int, products: Sequence[Float32]) -> list[Float32]:
        spec, args, scores = self._spec, self._block.args, []
        for entry, (row, _) in enumerate(_ENTRIES):
            score = products[entry] * args.scale
            score = cute.math.tanh(score) * args.cap if spec.caps else score
            if spec.bias:
                bias = Float32(self._biases[entry, tile])
                score = select(bias < REPLACES_SCORE, bias, score + bias)
            is_inside = self._tiles.start(number) + self._row + row < self._tiles.end
            scores.append(select(is_inside, score, Float32(-math.inf)))
        return scores

    def _weights(self, tile: int, scores: Sequence[Float32]) -> list[Float32]:
        """Against the new maximum, to which it also brings the sums so far."""
        weights = list(scores)
        for query in range(2):
            entries, earlier = (query, query + 2), self._maxima[query, tile]
            self._maxima[query, tile] = larger(earlier, _over_rows(larger, larger(*(scores[each] for each in entries))))
            shift = shift_for(self._maxima[query, tile])
            decay = exp(earlier - shift)
            for entry in entries:
                weights[entry] = exp(scores[entry] - shift)
                for step in self._steps:
                    self._outputs[entry, step, tile] *= decay
            self._sums[query, tile] = self._sums[query, tile] * decay + (weights[query] + weights[query + 2])
        return weights

    def _in_two_terms(self, weights: Sequence[Float32]) -> list[list[Int32]]:
        """As second operands. One 16-bit term would be less accurate than PyTorch's attention is in fp32."""
        dtype, exact = ELEMENT_TYPES[self._spec.dtype], vector_of(weights)
        leading = exact.to(dtype)
        terms = leading, (exact - widened(leading)).to(dtype)
        return [list(map(transposed, scalars_of(term.bitcast(Int32)))) for term in terms]


def _over_rows(combine: Callable[[Float32, Float32], Float32], value: Float32) -> Float32:
    for distance in (4, 8, 16):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value
