"""The row kernel: runs a program with each row held by the threads of a warp, a block or a cluster.

It makes one pass over a row for each norm, and a last one. A value is stored in the first pass that can compute it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.pointwise_math import apply_pointwise, spread
from fused_norm.kernels.rows.config import RowConfig, RowSpec, Spacing
from fused_norm.kernels.rows.operands import RowOperands
from fused_norm.kernels.rows.quantize import QuantizerArguments, RowQuantizer, store_row_amax
from fused_norm.kernels.rows.reduce import RowReducer
from fused_norm.kernels.rows.scale_terms import rounded_vector
from fused_norm.kernels.rows.tile import Divisor, HeldRow, RowTile
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, inverse_root, select, vector_of
from fused_norm.program.recipe import dtype_named

_MOST_EARLY_BYTES = 192  # of a thread's registers, for loads that only a later pass needs


class RowArguments(NamedTuple):
    """The launch has them flat, in this order."""

    rows: Int64
    period: Int64
    operands: Sequence[Sequence[Int64]]  # for each, its address and its strides
    outputs: Sequence[Int64]
    scalars: Sequence[Float32]
    spacings: Sequence[Spacing]
    quantizer: QuantizerArguments | None


class RowKernel:
    def __init__(self, spec: RowSpec, config: RowConfig) -> None:
        self.spec = spec
        self.config = config

    def example_arguments(self) -> tuple[Any, ...]:
        program = self.spec.program
        words = 2 + sum(1 + operand.stride_count for operand in program.operands) + len(program.stores)
        quantizer = [Int64(0)] * len(QuantizerArguments._fields) if program.quantize else []
        scalars = [Float32(0)] * program.scalar_count
        spacings = [Int64(0)] * len(Spacing._fields) * len(self.spec.spaced)
        return *[Int64(0)] * words, *scalars, *spacings, *quantizer, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        config = self.config
        row_groups = Int32((arguments[0] + config.rows_per_block - 1) // config.rows_per_block)
        self.kernel(arguments[:-1], self._divisors(arguments)).launch(
            grid=[row_groups * config.cluster, 1, 1],
            block=[config.threads, 1, 1],
            cluster=[config.cluster, 1, 1] if config.cluster > 1 and self.spec.reductions else None,
            stream=arguments[-1],
            use_pdl=can_overlap(),
        )

    @cute.kernel
    def kernel(self, arguments: tuple[Any, ...], divisors: tuple[Divisor, ...]) -> None:
        # Undecorated, so that its loops and branches are resolved while tracing.
        _Row(self.spec, self.config, self._unpacked(arguments), divisors).run()

    def _divisors(self, arguments: tuple[Any, ...]) -> tuple[Divisor, ...]:
        """The period, and then each spacing's two sizes."""
        args = self._unpacked(arguments[:-1])
        sizes = (size for spacing in args.spacings for size in (spacing.middle, spacing.inner))
        return tuple(map(Divisor.of, (args.period, *sizes)))

    def _unpacked(self, arguments: Iterable[Any]) -> RowArguments:
        program, remaining = self.spec.program, iter(arguments)

        def take(count: int) -> list[Any]:
            return list(itertools.islice(remaining, count))

        rows, period = take(2)
        operands = [take(1 + operand.stride_count) for operand in program.operands]
        outputs, scalars = take(len(program.stores)), take(program.scalar_count)
        spacings = Spacing.each_of(remaining, len(self.spec.spaced))
        quantizer = QuantizerArguments(*remaining) if program.quantize else None
        return RowArguments(rows, period, operands, outputs, scalars, spacings, quantizer)


class _Statistics(NamedTuple):
    sums: list[Float32]  # of the row, and of what each centering leaves of it
    means: list[Float32]  # terms, to subtract one after the other
    rstd: Float32

    @property
    def mean(self) -> Float32:
        """An infinite one leaves NaN in the terms."""
        is_infinite = (self.sums[0] == math.inf) | (self.sums[0] == -math.inf)
        return select(is_infinite, self.sums[0], functools.reduce(operator.add, self.means))


class _Row:
    """Evaluates steps when a sink asks for them, for one of the thread's vectors at a time."""

    def __init__(self, spec: RowSpec, config: RowConfig, args: RowArguments, divisors: Sequence[Divisor]) -> None:
        period, *sizes = divisors
        self._spec, self._program, self._config, self._args = spec, spec.program, config, args
        shared = SmemAllocator()
        self._tile = RowTile(spec.width, config, args.rows)
        self._held = HeldRow(self._tile, shared)
        self._reducer = RowReducer(self._tile, shared, spec.reductions)
        self._operands = RowOperands(spec.program.operands, args.operands, period, self._tile)
        spaced = map(self._spaced_start, args.spacings, sizes[::2], sizes[1::2])
        self._spaced_starts = dict(zip(spec.spaced, spaced, strict=True))
        self._held_step: int | None = None
        self._statistics: dict[int, _Statistics] = {}
        self._known: dict[tuple[int, int], Any] = {}
        self._unstored = list(range(len(spec.program.stores)))

    def run(self) -> None:
        program, tile, args = self._program, self._tile, self._args
        # The kernel before this one may write any input, the weight too. Until it is done, only L2 may be warmed.
        self._operands.warm()
        wait_for_previous()

        quantizer = None
        if program.recipe and args.quantizer and not self._spec.only_measures:
            quantizer = RowQuantizer(program.recipe, args.quantizer, tile, self._config.converts_e2m1)
        self._fetch_early()
        for norm in program.norms:
            self._pass(holding=program.steps[norm].arguments[0])
            self._statistics[norm] = self._measure(norm)
        let_next_start()
        self._pass(holding=program.quantize.step if program.quantize else None)
        if quantizer:
            quantizer.store(self._held, self._reducer)
        elif program.recipe and args.quantizer:
            store_row_amax(program.recipe, args.quantizer, tile, self._held, self._reducer)

    def _fetch_early(self) -> None:
        """Where registers allow, all loads start now, in one trip to memory."""
        if self._config.row_in_shared:
            return
        program, elements = self._program, len(self._tile.steps) * self._config.vector
        first_pass = program.operands_for(program.needed_for(program.norms[:1] or range(len(program.steps))))
        later = [number for number in program.operands_for(range(len(program.steps))) if number not in first_pass]
        sizes = (
            elements * dtype_named(each.dtype).itemsize * each.has_columns
            for each in map(program.operands.__getitem__, later)
        )
        fitting = [
            number
            for number, total in zip(later, itertools.accumulate(sizes), strict=True)
            if total <= _MOST_EARLY_BYTES
        ]
        for vector, number in itertools.product(self._tile.steps, [*first_pass, *fitting]):
            for term in range(program.terms(number)):
                self._operands.fetch(number, vector, term)
        if any(program.operands[number].is_streamed for number in fitting):
            cute.arch.sync_warp()  # or, to save registers, the compiler holds a load back until the first have arrived

    def _pass(self, holding: int | None) -> None:
        """Stores what the statistics so far allow, and leaves one step's values in the held row."""
        program, vectors = self._program, self._tile.steps
        waiting = set(program.norms) - self._statistics.keys()
        due = [each for each in self._unstored if waiting.isdisjoint(program.needed_for([program.stores[each].step]))]
        self._unstored = [each for each in self._unstored if each not in due]
        # In a loop of their own, since no load is moved ahead of a store.
        from_held = [each for each in due if program.stores[each].step == holding]
        for vector in vectors:
            self._store([each for each in due if each not in from_held], vector)
            if holding is not None:
                self._held[vector] = spread(self._value(holding, vector), self._config.vector)
        self._held_step = holding
        if self._config.row_in_shared:
            self._known.clear()  # or they would wait in registers
            cute.arch.sync_warp()  # and so they would, if the compiler could skip the trip through shared memory
        for vector in vectors:
            self._store(from_held, vector)

    def _store(self, numbers: Iterable[int], vector: int) -> None:
        for number in numbers:
            step, dtype = self._program.stores[number]
            output = in_memory(self._args.outputs[number], ELEMENT_TYPES[dtype_named(dtype)], 0, 1).iterator
            if not self._program.is_statistic(step):
                values = spread(self._value(step, vector), self._config.vector)
                start = self._spaced_starts.get(number, self._tile.row * self._spec.width)
                self._tile.store(output + start, vector, values)
            elif vector == 0:
                self._tile.store_per_row(output, self._value(step, vector))

    def _spaced_start(self, spacing: Spacing, middle_size: Divisor, inner_size: Divisor) -> Int64:
        group, inner = inner_size.split(self._tile.row)
        outer, middle = middle_size.split(group)
        return outer * spacing.outer_stride + middle * spacing.middle_stride + inner * spacing.inner_stride

    def _measure(self, norm: int) -> _Statistics:
        tile, width, statistic = self._tile, self._spec.width, self._program.statistic(norm)

        def total(vectors: Iterable[cute.TensorSSA]) -> Float32:
            return self._reducer.sum(sum(tile.sum(values, vector) for vector, values in enumerate(vectors)))

        sums: list[Float32] = []
        means: list[Float32] = []
        for _ in range(statistic.centerings):
            sums.append(total(_centered(self._held[vector], means) for vector in tile.steps))
            means.append(_mean(sums[-1], width))
        deviations = (_centered(self._held[vector], means) for vector in tile.steps)
        moment = total(values * values for values in deviations) * (statistic.scale or 1 / width)
        eps = self._value(self._program.steps[norm].arguments[1], 0)
        return _Statistics(sums, means, inverse_root(moment, eps, statistic.eps_is_floor))

    def _value(self, step: int, vector: int) -> Any:
        if step == self._held_step and (step, vector) not in self._known:
            return self._held[vector]
        key = step, vector * self._program.has_columns(step)
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key]

    def _compute(self, step: int, vector: int) -> Any:
        op, arguments, parameter = self._program.steps[step]
        if op == "load":
            return self._operands.load(parameter, vector)
        if op == "term":
            return self._operands.load(self._program.steps[arguments[0]].parameter, vector, parameter)
        if op == "scalar":
            return self._args.scalars[parameter]
        if op == "column":
            first = Float32(self._tile.vector_index(vector) * self._config.vector)
            return vector_of([first + float(each) for each in range(self._config.vector)])
        if op in ("rstd", "mean"):
            return getattr(self._statistics[arguments[0]], op)
        if op not in ("norm", "round", "rotate_half"):
            return apply_pointwise(op, *(self._value(each, vector) for each in arguments))
        x = spread(self._value(arguments[0], vector), self._config.vector)
        if op == "round":
            return rounded_vector(x, parameter)
        if op == "rotate_half":
            return self._tile.rotate_half(x, parameter)
        return _centered(x, self._statistics[step].means) * self._statistics[step].rstd


def _mean(total: Float32, count: int) -> Float32:
    """Exact for a row of equal values, without the call that a division makes for subnormals, and its stack."""
    estimate = total * (1 / count)
    if count.bit_count() == 1:
        return estimate
    return cute.math.fma(cute.math.fma(estimate, Float32(-count), total), Float32(1 / count), estimate)


def _centered(values: cute.TensorSSA, means: list[Float32]) -> cute.TensorSSA:
    return functools.reduce(operator.sub, means, values)


RowKernel.kernel.set_name_prefix("fused_norm_row", remove_cutlass_symbol=True, keep_mangled_name=False)
