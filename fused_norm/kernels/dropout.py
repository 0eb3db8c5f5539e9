"""Draws a dropout mask: one byte for each element, from 16 bits of Philox4x32-10. Its counter is the index over 8."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint8, Uint32, Uint64

from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import either, in_memory, select, store, store_if, vector_of
from fused_norm.kernels.units import ACCESS_BYTES
from fused_norm.program.philox import DRAWS, KEY_STEPS, MULTIPLIERS, ROUNDS

_THREADS = 256


class DropoutMask:
    def example_arguments(self) -> tuple[Any, ...]:
        return *[Int64(0)] * 3, Int32(0), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, seed: Int64, mask: Int64, count: Int64, threshold: Int32, stream: CUstream) -> None:
        blocks = Int32((count - 1) // (_THREADS * ACCESS_BYTES) + 1)
        self.kernel(seed, mask, count, threshold).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream, use_pdl=can_overlap()
        )

    @cute.kernel
    def kernel(self, seed: Int64, mask: Int64, count: Int64, threshold: Int32) -> None:
        _run(seed, mask, count, Uint32(threshold))


def _run(seed: Int64, mask: Int64, count: Int64, threshold: Uint32) -> None:
    thread = Int64(cute.arch.block_idx()[0]) * _THREADS + cute.arch.thread_idx()[0]
    first, counters = thread * ACCESS_BYTES, ACCESS_BYTES // DRAWS
    wait_for_previous()
    key = Uint64(in_memory(seed, Int64, 0, 1)[0])
    let_next_start()
    words = (word for each in range(counters) for word in _philox(key, Uint64(thread * counters + each)))
    kept = [top >= threshold << 16 for word in words for top in (word << 16, word)]

    def store_all() -> None:
        flags = [select(each, Int32(1 << 8 * (at % 4)), Int32(0)) for at, each in enumerate(kept)]
        packed = [flags[at] | flags[at + 1] | flags[at + 2] | flags[at + 3] for at in range(0, len(flags), 4)]
        store(in_memory(mask + first, Int32, 0, len(packed)), vector_of(packed))

    def store_some() -> None:
        for at, each in enumerate(kept):
            store_if(first + at < count, in_memory(mask, Uint8, first + at, 1), vector_of([Uint8(each)]))

    either(first + ACCESS_BYTES <= count, store_all, store_some)


def _philox(key: Uint64, counter: Uint64) -> list[Uint32]:
    keys, words = _halves(key), [*_halves(counter), Uint32(0), Uint32(0)]
    for _ in range(ROUNDS):
        first, second = (
            _halves(Uint64(word) * Uint64(each)) for word, each in zip(words[::2], MULTIPLIERS, strict=True)
        )
        words = [second[1] ^ words[1] ^ keys[0], second[0], first[1] ^ words[3] ^ keys[1], first[0]]
        keys = [each + Uint32(step) for each, step in zip(keys, KEY_STEPS, strict=True)]
    return words


def _halves(number: Uint64) -> list[Uint32]:
    return [Uint32(number), Uint32(number >> 32)]


DropoutMask.kernel.set_name_prefix("fused_norm_dropout_mask", remove_cutlass_symbol=True, keep_mangled_name=False)
