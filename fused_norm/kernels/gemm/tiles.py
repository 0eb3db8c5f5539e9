"""The order in which a GEMM's persistent blocks take tiles."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from fused_norm.kernels.gemm.config import TILE_M, GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.tracing import select

_BAND = 8  # rows of tiles that are finished together, so that their part of `a` stays in L2


@dataclass(frozen=True)
class Tile:
    row: Int32  # its first
    column: Int32  # its first, within its output
    column_tile: Int32  # counted across all outputs
    first_tiles: tuple[int, ...]  # of each output

    @classmethod
    def at(cls, spec: GemmSpec, config: GemmConfig, row: Int32, column_tile: Int32) -> "Tile":
        firsts = tuple(itertools.accumulate(config.column_tiles(spec)[:-1], initial=0))
        first = cls(row, Int32(0), column_tile, firsts).pick([Int32(each) for each in firsts])
        return cls(row, (column_tile - first) * config.output_n(spec), column_tile, firsts)

    def pick(self, choices: Sequence[Any]) -> Any:
        """That of `choices` which belongs to this tile's output."""
        picked = choices[0]
        for first, choice in zip(self.first_tiles[1:], choices[1:], strict=False):
            picked = select(self.column_tile >= first, choice, picked)
        return picked


class Schedule:
    """A list of tiles, which runs down a band of rows and then across it. Each cluster starts at its own number."""

    def __init__(self, spec: GemmSpec, config: GemmConfig, rows: Int32) -> None:
        self._spec, self._config = spec, config
        self._column_tiles = sum(config.column_tiles(spec))
        self._row_tiles = (rows - 1) // (TILE_M * config.cluster) + 1
        self.length = self._row_tiles * self._column_tiles

    @property
    def block_in_cluster(self) -> Any:
        return cute.arch.block_idx()[0] % self._config.cluster if self._config.cluster > 1 else 0

    @property
    def first(self) -> Int32:
        return cute.arch.block_idx()[0] // self._config.cluster

    @property
    def clusters(self) -> Int32:
        return cute.arch.grid_dim()[0] // self._config.cluster

    def is_in_last_wave(self, index: Int32) -> cutlass.Boolean:
        return index + self.clusters >= self.length

    def tile(self, index: Int32) -> Tile:
        config = self._config
        index = cutlass.Uint32(index)
        band, within = index // (_BAND * self._column_tiles), index % (_BAND * self._column_tiles)
        height = cutlass.Uint32(cutlass.min(self._row_tiles - Int32(band) * _BAND, _BAND))
        row_tile, column_tile = Int32(band * _BAND + within % height), Int32(within // height)
        column_tile = select(band % 2 == 0, column_tile, self._column_tiles - 1 - column_tile)  # turns where L2 is warm
        row = (row_tile * config.cluster + self.block_in_cluster) * TILE_M
        return Tile.at(self._spec, config, row, column_tile)
