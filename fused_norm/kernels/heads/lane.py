"""One lane's part in the norm and the rotation of a head: two vectors, which are partners in a half-split rotation."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from fused_norm.kernels.heads.config import RopeSpec
from fused_norm.kernels.tracing import (
    ELEMENT_TYPES,
    in_memory,
    inverse_root,
    load,
    picked,
    scalars_of,
    select,
    sum_over_lanes,
    vector_of,
    widened,
)

Halves = Sequence[cute.TensorSSA]


class HeadLane:
    """A lane past the head's end repeats the last one's loads, and must store nothing."""

    def __init__(self, spec: RopeSpec, index: Int32) -> None:
        self._spec, self.index = spec, index
        self.has_columns = index < spec.busy_lanes if spec.busy_lanes < spec.lanes else Boolean(True)
        start, half = cutlass.min(index, spec.busy_lanes - 1) * spec.vector, spec.rotation.columns // 2
        self._turns = start < half if spec.rotation.columns < spec.width else Boolean(True)
        self._table_column = select(self._turns, start, Int32(0))
        self.columns = picked(self._turns, [start, start + half], [start + half, start + spec.width // 2])

    def vectors(self, address: Int64, dtype: Any, start: Any) -> list[cute.Tensor]:
        """Of the head that begins `start` elements past `address`."""
        return [in_memory(address, ELEMENT_TYPES[dtype], start + column, self._spec.vector) for column in self.columns]

    def table(self, address: Int64, start: Int64) -> Halves:
        """Its entries for each of this lane's columns."""
        spec, rotation = self._spec, self._spec.rotation

        def entries(column: Int32, count: int = spec.vector) -> cute.TensorSSA:
            return widened(load(in_memory(address, ELEMENT_TYPES[spec.tables], start + column, count)))

        columns = self._table_column, self._table_column + rotation.columns // 2
        if not rotation.has_angle_per_pair:
            return list(map(entries, columns))
        if not rotation.interleaved:
            return [entries(columns[0])] * 2
        angles = (entries(column // 2, spec.vector // 2) for column in columns)
        return [vector_of([each[index // 2] for index in range(spec.vector)]) for each in angles]

    def normalised(self, loaded: Halves, gammas: Halves, eps: Float32) -> tuple[Halves, Float32]:
        """In fp32, with the head's rstd."""
        spec, xs = self._spec, list(map(widened, loaded))
        if not spec.normalises:
            return xs, Float32(1.0)
        squares = Float32((xs[0] * xs[0] + xs[1] * xs[1]).reduce(cute.ReductionOp.ADD, 0.0, 0))
        moment = sum_over_lanes(select(self.has_columns, squares, Float32(0.0)), spec.lanes) * (1 / spec.width)
        rstd = inverse_root(moment, eps, spec.eps_is_floor)
        return [x * rstd * gamma for x, gamma in zip(xs, gammas or [1.0, 1.0], strict=True)], rstd

    def rotated(self, halves: Halves, cos: Halves, sin: Halves) -> Halves:
        turned = [-halves[1], halves[0]]
        if self._spec.rotation.interleaved:
            pairs = (zip(each[::2], each[1::2], strict=True) for each in map(scalars_of, halves))
            turned = [vector_of([entry for a, b in each for entry in (-b, a)]) for each in pairs]
        rotated = [n * c + t * s for n, t, c, s in zip(halves, turned, cos, sin, strict=True)]
        return [vector_of(picked(self._turns, *map(scalars_of, pair))) for pair in zip(rotated, halves, strict=True)]
