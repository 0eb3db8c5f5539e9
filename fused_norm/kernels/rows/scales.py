"""Stores a quantizer's scales in the layouts that GEMMs read."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32, Uint64

from fused_norm.kernels.rows import scale_terms
from fused_norm.kernels.rows.tile import RowTile
from fused_norm.kernels.tracing import in_memory, repeat, store_if, vector_of, when
from fused_norm.program.recipe import SWIZZLE_COLUMNS, Recipe, Term, swizzled_offset, swizzled_shape


class ScaleWriter:
    def __init__(self, recipe: Recipe, addresses: Sequence[Int64], tile: RowTile) -> None:
        self._outputs = list(zip(recipe.scales, addresses, strict=False))
        self._tile, self._groups = tile, tile.width // recipe.group

    def store(self, known: dict[Term, Any], group: Int32 | int, is_owner: Boolean) -> None:
        tile = self._tile
        for (term, layout), address in self._outputs:
            is_written = is_owner & Boolean(tile.has_row)
            if layout == "scalar":
                offset, is_written = 0, is_written & (tile.row == 0) & Boolean(group == 0)
            elif layout == "swizzled":
                offset = swizzled_offset(Uint64(tile.row), Uint32(group), self._groups)
            else:
                offset = tile.row * self._groups + group if layout == "rows" else tile.rows * group + tile.row
            scale = scale_terms.as_stored(scale_terms.evaluate(term, known), term[1])
            store_if(is_written, in_memory(address, scale.dtype, offset, 1), scale)

    def zero_padding(self) -> None:
        for (term, layout), address in self._outputs:
            if layout == "swizzled":
                self._zero_padding(address, scale_terms.stored_type(term[1]))

    def _zero_padding(self, address: Int64, dtype: Any) -> None:
        tile, groups = self._tile, self._groups
        padded_rows, padded_groups = swizzled_shape(Uint64(tile.rows), groups)

        def zero(condition: Boolean, row: Any, group: Any, count: int) -> None:
            destination = in_memory(address, dtype, swizzled_offset(Uint64(row), Uint32(group), groups), count)
            store_if(condition, destination, vector_of([dtype(0)] * count))

        for group in range(groups, padded_groups):
            zero(Boolean(tile.has_row) & (tile.vector_index(0) == 0), tile.row, group, 1)

        # The rows past the last are shared among the whole grid, a tile's width at a time.
        tiles = padded_groups // SWIZZLE_COLUMNS
        pieces = Int32(padded_rows - Uint64(tile.rows)) * tiles
        threads, block, blocks = tile.config.threads, cute.arch.block_idx()[0], cute.arch.grid_dim()[0]

        def zero_piece(piece: Int32) -> None:
            zero(Boolean(True), tile.rows + piece // tiles, piece % tiles * SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)

        stride = Int32(cute.math.min(Int64(blocks) * threads, Int64(pieces)))
        when(Int64(block) * threads < pieces, lambda: repeat(block * threads + tile.thread, pieces, stride, zero_piece))
