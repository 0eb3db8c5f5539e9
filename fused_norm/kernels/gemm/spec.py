"""What a GEMM kernel computes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from fused_norm.kernels.gemm.quantization import Quantization, scale_operand
from fused_norm.kernels.units import ACCESS_BYTES, FULL_ALIGNMENT, ceil_div, round_up
from fused_norm.program.ir import PARTIALS, Operand, Program
from fused_norm.program.recipe import dtype_named, name_of

GEMM_DTYPES = (torch.float16, torch.bfloat16)
MOST_WEIGHTS = 3
MOST_ROWS = 2**30  # tile coordinates are 32-bit
VECTOR = FULL_ALIGNMENT  # divides every width, address and row stride

TILE_K = 64
QUANTIZED_TILE_K = 128
CHUNK = 64  # columns that the epilogue transposes at a time

_FEW_INSTRUCTIONS = 8  # for an element


class Inputs(NamedTuple):
    """Of a launch, in this order."""

    a: Any
    weights: Sequence[Any]
    scales: Sequence[Any]  # of quantized weights
    a_scales: Any  # of its codes
    adapters: Sequence[Any]  # for each weight, the two factors of its adapter
    biases: Sequence[Any]  # or the addend. Where it centers, the weights' sums follow
    statistics: Any  # rstd, or partial sums of squares
    loaded: Sequence[Any]  # by the epilogue


@dataclass(frozen=True)
class GemmSpec:
    """All that is fixed when a GEMM kernel is compiled. For each output, `epilogue` runs on its rounded `products`:

        round(alpha * rstd * (a @ weight) + beta * bias)

    rstd is given, or is rsqrt(moment_scale * sum(partials[row]) + eps) from an earlier GEMM's partials. One that
    `centers` is given each row's rstd and mean, and in fp32 each weight's bias and the sums of its columns:

        round(rstd * (a @ weight - mean * sums) + bias)

    With a `rank`, each a @ weight has a product of that depth added to it, as by LoRA.

    Quantized operands stand for their values. A recipe is applied to round(rstd * a).
    """

    dtype: torch.dtype
    k: int
    ns: tuple[int, ...]  # of each output. With several, the epilogue has no other operand, and one store
    epilogue: Program  # pointwise
    products: int = 1  # the epilogue's first operands, each from a weight of its own
    k_major: bool = True  # the weights, as in `nn.Linear`
    partials: int = 0  # sums of squares a row, from which the rows' scale is computed
    reads_rstd: bool = False  # the rows' scale is given instead
    eps_is_floor: bool = False
    has_alpha: bool = False
    bias: bool = False
    addend: bool = False  # a matrix in the place of the bias
    centers: bool = False  # with none of the other options above
    output_stride: int = 0  # of the rows of its stores, where those lie in a `cat`
    quantization: Quantization | None = None  # with weights that are K-major, and no alpha, addend or centering
    rank: int = 0  # for large tiles, with no quantization, alpha or scale of the rows

    @property
    def scales_rows(self) -> bool:
        return bool(self.partials or self.reads_rstd or self.centers)

    @property
    def defers_mean(self) -> bool:
        return any(step.op == "moments" for step in self.epilogue.steps)

    @property
    def tile_k(self) -> int:
        return QUANTIZED_TILE_K if self.quantization else TILE_K

    @property
    def k_tiles(self) -> int:
        """A tile's products share their rows, so each one's adapter takes k-tiles of its own, after the weights'."""
        return ceil_div(self.k, self.tile_k) + self.products * self.adapter_k_tiles

    @property
    def adapter_k_tiles(self) -> int:
        return ceil_div(self.rank, self.tile_k)

    @property
    def decodes(self) -> bool:
        """Only its weights are quantized, so they are multiplied in 16 bits."""
        return bool(self.quantization and not self.quantization.a)

    @property
    def quantizes_rows(self) -> bool:
        return bool(self.quantization and self.quantization.recipe)

    @property
    def promotes(self) -> bool:
        return bool(self.quantization and self.quantization.promotes)

    @property
    def scales_sums(self) -> bool:
        """Its quantization's scales are the same all along K."""
        return bool(self.quantization and not self.quantization.group)

    @property
    def groups_per_tile(self) -> int:
        """Whose scales lie in the ring."""
        return ceil_div(self.tile_k, self.quantization.group) if self.quantization and self.quantization.is_int4 else 0

    @property
    def packed_chunk_bytes(self) -> int:
        """Of one k-tile of 64 columns, with their scales."""
        bits = self.quantization.bits if self.quantization else 16
        return CHUNK * (self.tile_k * bits // 8 + 4 * self.groups_per_tile)

    def dequantized(self) -> Self:
        return replace(self, quantization=None)

    @property
    def weight_ns(self) -> list[int]:
        return [n for n in self.ns for _ in range(self.products)]

    @property
    def loaded(self) -> tuple[Operand, ...]:
        """The epilogue's operands that lie in memory."""
        return self.epilogue.operands[self.products :]

    @property
    def inputs(self) -> list[Operand]:
        """In the order of `Inputs`."""
        matrix, count, quantization = Operand(name_of(self.dtype)), len(self.weight_ns), self.quantization
        factors = [matrix] * (1 + count)
        if quantization:
            factors[1:] = [each for each in quantization.weight_operands() for _ in range(count)]
        if quantization and quantization.a and quantization.takes_codes:
            factors = [Operand(quantization.a), *factors[1:], scale_operand(quantization.a_scale_dtype)]
        biases = [matrix] if self.addend else [matrix._replace(rows="none")] * count * self.bias
        biases += [Operand("float32", "none")] * 2 * count * self.centers
        statistics = [Operand("float32", "none", has_columns=False)] * self.scales_rows
        return [*factors, *[matrix] * 2 * count * bool(self.rank), *biases, *statistics, *self.loaded]

    def input_sizes(self, m: int) -> list[tuple[int, int]]:
        """For each of `inputs`, how many rows it stands for, and how many columns."""
        weights = [(n, self.k) if self.k_major else (self.k, n) for n in self.weight_ns]
        if quantization := self.quantization:
            stored, scales = zip(*(packed_sizes(quantization, self.k, n) for n in self.weight_ns), strict=True)
            weights = [*stored, *scales, *[(m, scales[0][0])] * quantization.takes_codes]
        for n in self.weight_ns if self.rank else ():
            weights += (m, self.rank), (n, self.rank) if self.k_major else (self.rank, n)
        biases = [(m, n) for n in self.weight_ns if self.bias or self.addend or self.centers] * (1 + self.centers)
        return [(m, self.k), *weights, *biases, *[(m, 1)] * self.scales_rows, *[(m, self.ns[0])] * len(self.loaded)]

    def sorted_inputs(self, inputs: Sequence[Any]) -> Inputs:
        """From one thing for each of `inputs`."""
        rest, count, quantization = list(inputs), len(self.weight_ns), self.quantization
        a, weights = rest.pop(0), [rest.pop(0) for _ in range(count)]
        scales = [rest.pop(0) for _ in range(count) if quantization]
        a_scales = rest.pop(0) if quantization and quantization.takes_codes else None
        adapters = [(rest.pop(0), rest.pop(0)) for _ in range(count) if self.rank]
        loaded = [rest.pop() for _ in self.loaded][::-1]
        statistics = rest.pop() if self.scales_rows else None
        return Inputs(a, weights, scales, a_scales, adapters, rest, statistics, loaded)

    @property
    def statistics_per_row(self) -> int:
        return 2 if self.centers else self.partials or 1

    @property
    def partials_per_tile(self) -> int:
        """That its epilogue stores."""
        return sum(PARTIALS.get(step.op, 0) for step in self.epilogue.steps)

    @property
    def output_count(self) -> int:
        return len(self.ns) * len(self.epilogue.stores)

    @property
    def registers_per_step(self) -> int:
        """That the epilogue's loads for one vector of a row take while they are on their way."""
        sizes = (dtype_named(each.dtype).itemsize * VECTOR // 4 if each.has_columns else 1 for each in self.loaded)
        return sum(size for size, each in zip(sizes, self.loaded, strict=True) if each.rows != "none")

    @property
    def computes_on_loads(self) -> bool:
        """As an activation's backward does. Its steps then need many registers, and stall the tensor cores."""
        return self.registers_per_step > 0 and self.epilogue.instructions > _FEW_INSTRUCTIONS


def packed_sizes(quantization: Quantization, k: int, n: int) -> list[tuple[int, int]]:
    """Of what is read of a weight, and of its scales. INT4 is padded to whole k-tiles."""
    depth = round_up(k, QUANTIZED_TILE_K) if quantization.is_int4 else k
    spans = 2 * n if quantization.is_int4 else ceil_div(n, quantization.span or n)
    return [(n // quantization.columns_per_row, depth), (ceil_div(depth, quantization.group or depth), spans)]


def vector_length(dtype: torch.dtype) -> int:
    """To which a matrix of that dtype is aligned. Codes take a whole access, and a mask does not."""
    return VECTOR if dtype == torch.bool else max(VECTOR, ACCESS_BYTES // dtype.itemsize)
