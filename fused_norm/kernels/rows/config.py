"""What a row kernel computes (`RowSpec`) and how it is launched (`RowConfig`)."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple, Self

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.units import ACCESS_BYTES, FULL_ALIGNMENT, WARP, ceil_div, round_up
from fused_norm.program.ir import Program
from fused_norm.program.parts import resumed
from fused_norm.program.recipe import AMAX, FP8, Recipe, dtype_named

MOST_THREADS = 1024
_BLOCK_ELEMENTS = 4096  # a wider row is quicker on a cluster
WIDEST_IN_REGISTERS = 16384  # elements of a row, in one block
_FEWEST_BYTES = 4096  # with less traffic a block, the rate at which blocks start limits bandwidth
_FEWEST_NARROW_BYTES = 8192  # an H200 needs more, which costs nothing where no row waits for another warp
_FEWEST_THREADS = 128
_WIDEST_IN_A_WARP = 384
_FEWEST_LANE_BYTES = 26  # with less traffic a thread, instructions limit bandwidth
_MOST_LANE_BYTES = 48  # with more, too few lanes share a narrow row for their stores to fill a sector


class Spacing(NamedTuple):
    """What a launch gives with a store that is not dense. Its rows count over three dimensions."""

    middle: Any
    inner: Any
    outer_stride: Any
    middle_stride: Any
    inner_stride: Any

    @classmethod
    def each_of(cls, numbers: Iterable[Any], count: int) -> list["Spacing"]:
        remaining = iter(numbers)
        return [cls(*itertools.islice(remaining, len(cls._fields))) for _ in range(count)]


@dataclass(frozen=True)
class RowSpec:
    """All that is fixed when a row kernel is compiled."""

    width: int
    program: Program
    alignment: int = FULL_ALIGNMENT  # elements; divides the width, and every operand's address and strides
    only_measures: bool = False  # the first of a quantizer's two stages, which stores each row's amax and no codes
    spaced: tuple[int, ...] = ()  # the stores that are not dense, as into a part of a `cat`

    @property
    def recipe(self) -> Recipe | None:
        return self.program.recipe

    @property
    def reductions(self) -> int:
        program, recipe = self.program, self.recipe
        has_row_amax = recipe is not None and recipe.group == self.width and AMAX in recipe.leaves()
        statistics = sum(1 + program.statistic(norm).centerings for norm in program.norms)
        return statistics + (self.only_measures or has_row_amax)


def moved_item_sizes(program: Program) -> list[int]:
    """Of each operand and store that has elements of its own for every row."""
    streamed = ((number, operand) for number, operand in enumerate(program.operands) if operand.is_streamed)
    dtypes = [operand.dtype for number, operand in streamed for _ in range(program.terms(number))]
    dtypes += [store.dtype for store in program.whole_stores]
    return [dtype_named(dtype).itemsize for dtype in dtypes] or [torch.float32.itemsize]


@dataclass(frozen=True)
class RowConfig:
    vector: int  # elements an access
    threads_per_row: int  # within one block: a power of two up to a warp, or whole warps
    rows_per_block: int = 1
    cluster: int = 1  # blocks that share a row; launched as a cluster only if they reduce over it
    row_in_shared: bool = False  # the row waits for its statistics in shared memory, not in registers
    converts_e2m1: bool = False

    def to_numbers(self) -> tuple[int, ...]:
        return tuple(map(int, astuple(self)))

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Self:
        vector, threads_per_row, rows_per_block, cluster, *flags = numbers
        return cls(vector, threads_per_row, rows_per_block, cluster, *map(bool, flags))

    @property
    def threads(self) -> int:
        return self.threads_per_row * self.rows_per_block

    @property
    def partials_per_row(self) -> int:
        return max(self.threads_per_row // WARP, 1) * self.cluster

    def steps(self, width: int) -> int:
        """How many vectors of a row each thread handles."""
        return ceil_div(width, self.vector * self.threads_per_row * self.cluster)

    def shared_bytes(self, spec: RowSpec) -> int:
        rounds = spec.reductions + bool(spec.recipe)  # a first stage may take one more
        reductions = rounds * (4 * self.rows_per_block * self.partials_per_row + 8)
        row = 4 * self.threads * self.steps(spec.width) * self.vector if self.row_in_shared else 0
        return row + round_up(reductions, 1024)


def choose_config(spec: RowSpec, chip: Chip) -> RowConfig:
    """The row count plays no part, so a row's bits never depend on the batch around it."""
    item_sizes = moved_item_sizes(spec.program)
    full_vector = ACCESS_BYTES // max(item_sizes)
    vector = min(spec.alignment, full_vector)

    cluster = _blocks_per_row(spec, chip, full_vector)
    share = ceil_div(spec.width, cluster)
    if share > WIDEST_IN_REGISTERS:
        return RowConfig(vector, MOST_THREADS, cluster=cluster, row_in_shared=True, converts_e2m1=chip.converts_e2m1)

    threads = _threads_per_row(spec, share, vector, full_vector)
    fewest_bytes = _FEWEST_NARROW_BYTES if threads <= WARP and vector == full_vector else _FEWEST_BYTES
    rows = max(_FEWEST_THREADS // threads, ceil_div(fewest_bytes, share * sum(item_sizes)))
    rows = min(round_up(rows, ceil_div(WARP, threads)), MOST_THREADS // threads)
    return RowConfig(vector, threads, rows, cluster, converts_e2m1=chip.converts_e2m1)


def _threads_per_row(spec: RowSpec, share: int, vector: int, full_vector: int) -> int:
    # Little work a thread gives the lowest latency, and small blocks hide each other's reductions.
    candidates = (ceil_div(share, accesses * full_vector) for accesses in (1, 2, 4))
    threads = next((count for count in candidates if count <= 256), 512)
    if not spec.recipe:
        # A rounded sum is reduced in the order of its norm alone, so that the two give the same bits.
        resumption = resumed(spec.program)
        traffic = share * sum(moved_item_sizes(resumption.program if resumption else spec.program))
        if share <= _WIDEST_IN_A_WARP:
            lane_bytes = _MOST_LANE_BYTES if vector > 1 else _MOST_LANE_BYTES // 2
            threads = min(ceil_div(traffic, lane_bytes), share // vector, WARP)
        else:
            threads = min(threads, max(traffic // (_FEWEST_LANE_BYTES * WARP), 1) * WARP)
    return 1 << (threads - 1).bit_length() if threads < WARP else round_up(threads, WARP)


def _blocks_per_row(spec: RowSpec, chip: Chip, full_vector: int) -> int:
    if not spec.reductions and not (spec.recipe and spec.recipe.has_two_stages):
        return ceil_div(spec.width, _FEWEST_THREADS * full_vector)  # they exchange nothing, so any number will do
    cluster = 1
    while cluster < chip.max_cluster and spec.width > _BLOCK_ELEMENTS * cluster:
        cluster *= 2
    return cluster


def exceeded_limit(spec: RowSpec, chip: Chip, config: RowConfig | None = None) -> str | None:
    """Why `chip` cannot run this kernel, if it cannot."""
    config = config or choose_config(spec, chip)
    if spec.recipe and not chip.converts_fp8 and any(name in spec.recipe.to_text() for name in FP8):
        return f"its quantizer has FP8, to which {chip.name} cannot convert"
    if spec.recipe and (reason := _check_groups(spec.recipe, spec.width, config)):
        return reason
    reach = config.vector * min(config.threads_per_row, WARP) // 2
    if any(step.op == "rotate_half" and step.parameter > reach for step in spec.program.steps):
        return f"RoPE pairs columns that are more than {reach} apart, which one warp cannot exchange"
    needed = config.shared_bytes(spec)
    if needed <= chip.shared_memory:
        return None
    return (
        f"a row of {spec.width} needs {needed // 1024} KiB of shared memory in each of {config.cluster} blocks, "
        f"and {chip.name} has {chip.shared_memory // 1024} KiB"
    )


def _check_groups(recipe: Recipe, width: int, config: RowConfig) -> str | None:
    """A group within a row belongs to a power of two of one warp's lanes, and a thread stores whole bytes."""
    most_lanes = min(config.threads_per_row, WARP)
    sizes = [config.vector << level for level in range(most_lanes.bit_length())]
    if recipe.group not in (width, *sizes):
        return (
            f"its quantizer has groups of {recipe.group}, and at this alignment the kernel takes whole rows "
            f"or a power of two from {sizes[0]} to {sizes[-1]}"
        )
    if config.vector * recipe.encoding.bits < 8:
        return "its input is not aligned to pairs, which share a byte of codes"
    return None
