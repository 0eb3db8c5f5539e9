"""How the kernel for a backward program is launched."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.rows.config import RowConfig, RowSpec, moved_item_sizes
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div, round_up
from fused_norm.program.ir import Operand, Program
from fused_norm.program.recipe import dtype_named

_THREADS = 512  # one such block on each SM beats several smaller ones
_BLOCK_ELEMENTS = 8192
_MOST_ELEMENTS = 32  # of a row that a thread holds; each takes four or five registers
_MOST_STAGES = 6
_MOST_HELD = 96  # of the 128 registers of a thread, for what it keeps across a reduction


def is_staged(operand: Operand) -> bool:
    """It changes from row to row, and comes in pieces that `cp.async` can move."""
    return operand.rows not in ("none", "grouped") and (operand.has_columns or operand.dtype == "float32")


@dataclass(frozen=True)
class BackwardConfig:
    row: RowConfig
    stages: int  # rows of each thread that are in shared memory or on their way
    uses_tma: bool = False  # one thread asks for a whole row, in place of each thread for its own vectors

    def to_numbers(self) -> tuple[int, ...]:
        return self.stages, *self.row.to_numbers(), *[1] * self.uses_tma

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Self:
        end = 1 + len(fields(RowConfig))
        return cls(RowConfig.from_numbers(numbers[1:end]), numbers[0], any(numbers[end:]))

    def shared_bytes(self, spec: RowSpec) -> int:
        row = self.row
        held = row.threads * row.steps(spec.width) * row.vector
        program = spec.program
        stage = _stage_bytes(spec, row) + row.threads * 4 * sum(
            is_staged(each) > each.has_columns for each in program.operands
        )
        column_sums = 4 * held if program.totals and row.rows_per_block > 1 else 0
        reductions = 2 * len(program.row_means) * (4 * row.rows_per_block * row.partials_per_row + 8)
        barriers = 8 * self.stages * self.uses_tma
        return self.stages * stage + column_sums + round_up(reductions + barriers, 256)

    def workers(self, multiprocessors: int) -> int:
        """The clusters, or blocks, that run at once. Large clusters leave a few SMs of each GPC unused."""
        usable = multiprocessors if self.row.cluster <= 2 else multiprocessors * 7 // 8
        return max(usable // self.row.cluster, 1)


def choose_backward_config(spec: RowSpec, chip: Chip) -> BackwardConfig:
    """The smallest cluster that holds the row."""
    vector = min(spec.alignment, ACCESS_BYTES // max(moved_item_sizes(spec.program)))
    for cluster in (1 << level for level in range(chip.max_cluster.bit_length())):
        share = ceil_div(spec.width, cluster)
        threads = min(ceil_div(share, 8 if share <= 8 * _THREADS else 16), _THREADS)
        threads = 1 << (threads - 1).bit_length() if threads < WARP else round_up(threads, WARP)
        row = RowConfig(vector, threads, _THREADS // threads, cluster)
        config = BackwardConfig(row, min(1 + ceil_div(chip.bytes_in_flight, _stage_bytes(spec, row)), _MOST_STAGES))
        while config.stages > 2 and config.shared_bytes(spec) > chip.shared_memory:
            config = replace(config, stages=config.stages - 1)
        if row.rows_per_block > 1 and config.shared_bytes(spec) > chip.shared_memory:
            config = replace(config, row=replace(row, rows_per_block=row.rows_per_block // 2))
        if (
            share <= _BLOCK_ELEMENTS
            and _held(spec, row) <= _MOST_HELD
            and config.shared_bytes(spec) <= chip.shared_memory
        ):
            break
    return config


def _stage_bytes(spec: RowSpec, row: RowConfig) -> int:
    return row.threads * row.steps(spec.width) * row.vector * sum(_staged_sizes(spec.program))


def _staged_sizes(program: Program) -> list[int]:
    return [dtype_named(each.dtype).itemsize for each in program.operands if is_staged(each) and each.has_columns] or [
        4
    ]


def _held(spec: RowSpec, row: RowConfig) -> int:
    """Two values of a row, each total, and each vector that all rows share, which the compiler widens."""
    vectors = sum(each.has_columns and not is_staged(each) for each in spec.program.operands)
    return row.steps(spec.width) * row.vector * (2 + len(spec.program.totals) + vectors)


def exceeded_backward_limit(spec: RowSpec, chip: Chip, config: BackwardConfig | None = None) -> str | None:
    """Why `chip` cannot run this kernel, if it cannot."""
    config = config or choose_backward_config(spec, chip)
    if config.row.vector * min(_staged_sizes(spec.program)) < 4:
        return f"its rows of {spec.width} are not aligned to the four bytes that are staged at a time"
    if config.uses_tma and not (chip.has_tma and _is_in_whole_segments(spec, config.row)):
        return f"{chip.name} cannot stage rows of {spec.width} by TMA"
    if (needed := config.shared_bytes(spec)) > chip.shared_memory:
        return (
            f"two rows of {spec.width} need {needed // 1024} KiB of shared memory in each of {config.row.cluster} "
            f"blocks, and {chip.name} has {chip.shared_memory // 1024} KiB"
        )
    if config.row.steps(spec.width) * config.row.vector > _MOST_ELEMENTS or _held(spec, config.row) > 2 * _MOST_HELD:
        return f"a row of {spec.width} does not fit the registers of {config.row.cluster} blocks"
    return None


def _is_in_whole_segments(spec: RowSpec, row: RowConfig) -> bool:
    """A segment is what a row's threads in one block take at one step."""
    segment = row.vector * row.threads_per_row
    is_aligned = all(segment * size % ACCESS_BYTES == 0 for size in _staged_sizes(spec.program))
    return is_aligned and spec.width % (segment * row.cluster) == 0
