"""One warp's tiles of the cache, which it brings into a ring of stages in shared memory. No other warp reads them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from fused_norm.kernels.attention.arguments import Block
from fused_norm.kernels.attention.config import SPLIT_BITS, STAGES, TILE, WARPS
from fused_norm.kernels.attention.staged_tokens import StagedTokens
from fused_norm.kernels.instructions import copy_or_clear
from fused_norm.kernels.tracing import in_memory, in_shared, load, select, store, store_if, when
from fused_norm.kernels.units import ACCESS_BYTES, WARP

_WORDS = ACCESS_BYTES // 4


class Tiles:
    """The span of positions that the mask allows is cut into tiles, which all the warps for that head take in turn."""

    def __init__(self, block: Block, ring: Int32) -> None:
        spec, args = block.spec, block.args
        self._block, self._spec, self._args, self._ring = block, spec, args, ring
        first, self.end = Int32(0), args.positions.length
        if spec.bias and not spec.copies:
            *addresses, stride = args.span
            first, self.end = (in_memory(address, Int32, block.sequence * stride, 1)[0] for address in addresses)
        block_bits = args.split_bits + select(args.partials == 0, Int32(0), Int32(SPLIT_BITS))
        turn = (block.warp << block_bits) + block.part * block.splits + block.split
        self._first, self._step = first + turn * TILE, Int32(WARPS * TILE) << block_bits
        self.count = (cutlass.max(self.end - self._first, 0) + self._step - 1) // (WARPS * TILE) >> block_bits

        accesses = spec.width * spec.dtype.itemsize // ACCESS_BYTES
        self._lanes = 1 << (accesses - 1).bit_length()  # for each row
        self._row, self._column = block.lane // self._lanes, block.lane % self._lanes * ACCESS_BYTES
        self._has_column = block.lane % self._lanes < accesses if accesses < self._lanes else Boolean(True)

    def start(self, number: Any) -> Int32:
        """The first position of that tile."""
        return self._first + number * self._step

    def keys_and_values(self, number: Any) -> tuple[Int32, Int32]:
        """Their addresses in the ring."""
        keys = self._ring + number % STAGES * self._spec.stage_bytes
        return keys, keys + TILE * self._spec.pitch

    def request(self, number: Any) -> None:
        """Positions past the end become zeros."""

        def copy() -> None:
            rows = cutlass.min(self.end, self._args.cached) - self.start(number) - self._row
            for row, staged, stored in self._accesses(number, self._args.cache):
                copy_or_clear(staged, stored, row < rows)

        when((number < self.count) & self._has_column, copy)
        cute.arch.cp_async_commit_group()

    def complete(self, number: Int32, new: StagedTokens) -> None:
        """Waits for the tile, and puts in the new tokens, which the cache may not hold yet."""
        cute.arch.cp_async_wait_group(STAGES - 1)
        cute.arch.sync_warp()
        for token, position in enumerate(new.positions):
            row = position - self.start(number)
            is_here = (row >= 0) & (row < TILE) & (self._row == 0) & self._has_column
            when(is_here, partial(self._patch, number, row, new.key_and_value(token)))
        if new.positions:
            cute.arch.sync_warp()
        if self._spec.copies:
            when((self._block.chunk == 0) & self._has_column, partial(self._copy_out, number))

    def _patch(self, number: Int32, row: Int32, sources: tuple[Int32, Int32]) -> None:
        for source, tile in zip(sources, self.keys_and_values(number), strict=True):
            words = load(in_shared(source + self._column, Int32, _WORDS))
            store(in_shared(tile + row * self._spec.pitch + self._column, Int32, _WORDS), words)

    def _copy_out(self, number: Int32) -> None:
        rows = self.end - self.start(number) - self._row
        for row, staged, stored in self._accesses(number, self._args.updated):
            store_if(row < rows, in_memory(stored, Int32, 0, _WORDS), load(in_shared(staged, Int32, _WORDS)))

    def _accesses(self, number: Any, cache: Any) -> Iterator[tuple[int, Int32, Int64]]:
        """This lane's: how many rows past its first, the address in the ring, and the address in the cache."""
        block, spec, rows = self._block, self._spec, WARP // self._lanes
        for tensor, tile in zip(cache, self.keys_and_values(number), strict=True):
            start = block.offset(tensor, block.kv_head, self.start(number) + self._row)
            stored = tensor[0] + start * spec.dtype.itemsize + Int64(self._column)
            for row in range(0, TILE, rows):
                yield row, tile + (self._row + row) * spec.pitch + self._column, stored
                stored += tensor[-1] * (rows * spec.dtype.itemsize)
