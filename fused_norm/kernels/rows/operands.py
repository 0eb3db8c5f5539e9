"""Finds a thread's share of each operand of a program, and loads it."""

import functools
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64, Uint64

from fused_norm.kernels.rows.tile import RowTile
from fused_norm.kernels.tracing import ELEMENT_TYPES, in_memory, stop, when, widened
from fused_norm.program.ir import Operand
from fused_norm.program.recipe import dtype_named

_INDEX_TYPES = {"int64": Int64, "int32": cutlass.Int32}


class RowOperands:
    def __init__(self, operands: Sequence[Operand], places: Sequence[Any], period: Int64, tile: RowTile) -> None:
        """A place is an address and its strides."""
        self._operands, self._places, self._period, self._tile = operands, places, period, tile
        self._start = functools.cache(self._find_start)
        self._fetched: dict[tuple[int, int], Any] = {}

    def warm(self) -> None:
        """Brings what all rows share into L2, which is safe while the kernel before this one still runs."""
        for number, operand in enumerate(self._operands):
            if operand.rows == "none" and operand.has_columns:
                self._tile.prefetch_once(self._start(number))

    def fetch(self, number: int, step: int) -> Any:
        """Starts a load whose result then waits in registers, as narrow as it is stored."""
        key = number, step * self._operands[number].has_columns
        if key not in self._fetched:
            self._fetched[key] = self._read(*key)
        return self._fetched[key]

    def load(self, number: int, step: int) -> Any:
        if not self._operands[number].has_columns:
            return Float32(self.fetch(number, step))
        return widened(self._fetched[number, step] if (number, step) in self._fetched else self._read(number, step))

    def _read(self, number: int, step: int) -> Any:
        start = self._start(number)
        return self._tile.load(start, step) if self._operands[number].has_columns else cute.make_tensor(start, 1)[0]

    def _find_start(self, number: int) -> cute.Pointer:
        operand, (address, *strides) = self._operands[number], self._places[number]
        dtype = _INDEX_TYPES.get(operand.dtype) or ELEMENT_TYPES[dtype_named(operand.dtype)]
        offset = sum(
            place * stride for place, stride in zip(self._coordinates(operand, strides), strides, strict=False)
        )
        return in_memory(address, dtype, offset, 1).iterator

    def _coordinates(self, operand: Operand, strides: Sequence[Int64]) -> list[Int64]:
        row = self._tile.row
        if operand.indexed_by is not None:
            index = Int64(self.fetch(operand.indexed_by, 0))
            when(Uint64(index) >= Uint64(strides[1]), lambda: stop("fused-norm: an embedding's index is out of bounds"))
            return [index]
        if operand.rows in ("none", "each"):
            return [row]
        group = Int64(Uint64(row) // Uint64(self._period))
        within = row - group * self._period
        return [within] if operand.rows == "periodic" else [group, within]
