"""Finds a thread's share of each operand of a program, and loads it."""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int64, Uint64

from fused_norm.kernels.rows.tile import Divisor, RowTile
from fused_norm.kernels.tracing import in_memory, operand_type, select, stop, when, widened
from fused_norm.program.ir import Operand


class RowOperands:
    def __init__(self, operands: Sequence[Operand], places: Sequence[Any], period: Divisor, tile: RowTile) -> None:
        """A place is an address and its strides."""
        self._operands, self._places, self._period, self._tile = operands, places, period, tile
        self._start = functools.cache(self._find_start)
        self._fetched: dict[tuple[int, int, int], Any] = {}

    def warm(self) -> None:
        """Brings what all rows share into L2, which is safe while the kernel before this one still runs."""
        for number, operand in enumerate(self._operands):
            if operand.rows == "none" and operand.has_columns and not operand.column_period:
                self._tile.prefetch_once(self._start(number, 0))

    def fetch(self, number: int, step: int, term: int = 0) -> Any:
        """Starts a load whose result then waits in registers, as narrow as it is stored."""
        key = number, step * self._operands[number].has_columns, term
        if key not in self._fetched:
            self._fetched[key] = self._read(*key)
        return self._fetched[key]

    def load(self, number: int, step: int, term: int = 0) -> Any:
        key = number, step, term
        if not self._operands[number].has_columns:
            return Float32(self.fetch(*key))
        return widened(self._fetched[key] if key in self._fetched else self._read(*key))

    def _read(self, number: int, step: int, term: int) -> Any:
        operand, start = self._operands[number], self._start(number, term)
        if operand.column_period:
            return self._tile.load_repeated(start, step, operand.column_period)
        return self._tile.load(start, step) if operand.has_columns else cute.make_tensor(start, 1)[0]

    def _find_start(self, number: int, term: int) -> cute.Pointer:
        operand, (address, *strides) = self._operands[number], self._places[number]
        dtype = operand_type(operand.dtype)
        if operand.indexed_by is not None:
            return in_memory(address, dtype, self._index(operand, strides[1], term) * strides[0], 1).iterator
        offset = term * strides.pop() if operand.terms else 0
        offset += sum(place * stride for place, stride in zip(self._coordinates(operand), strides, strict=False))
        return in_memory(address, dtype, offset, 1).iterator

    def _index(self, operand: Operand, rows: Int64, term: int) -> Int64:
        assert operand.indexed_by is not None
        index = Int64(self.fetch(operand.indexed_by, 0, term))
        if operand.wraps:
            index = select(index < 0, index + rows, index)
        when(Uint64(index) >= Uint64(rows), lambda: stop("fused-norm: an index is out of bounds"))
        return index

    def _coordinates(self, operand: Operand) -> list[Int64]:
        if operand.rows in ("none", "each"):
            return [self._tile.row]
        group, within = self._period.split(self._tile.row)
        return [within] if operand.rows == "periodic" else [group, within]
