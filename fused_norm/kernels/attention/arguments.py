"""What an attention kernel is launched with, and which part of it one block takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from fused_norm.kernels.attention.config import AttentionSpec
from fused_norm.kernels.heads.positions import Positions

Heads = tuple[Int64, Int64, Int64, Int64]  # an address, then the strides of sequences, of heads and of tokens
Tokens = tuple[Int64, Int64, Int64]  # the same without heads


class AttentionArguments(NamedTuple):
    q: Heads
    new: tuple[Heads, Heads]  # each pair is the keys', then the values'
    cache: tuple[Heads, Heads]
    updated: tuple[Heads, Heads]  # the cache itself, unless it is copied
    out: Heads
    bias: Heads
    span: tuple[Int64, Int64, Int64]  # where each sequence's first position that counts lies, its end, and the stride
    positions: Positions  # their length is that of `updated`
    tables: tuple[Tokens, Tokens]  # cos and sin
    weights: tuple[Int64, Int64]  # of the queries' norm and of the keys'
    sequences: Int32
    kv_heads: Int32
    cached: Int32  # positions in `cache`
    split_bits: Int32  # the logarithm of a cluster's size
    partials: Int64  # where PARTS clusters for each head leave their results; or zero, where there is one
    is_settled: Int32  # no kernel that may still be running writes the cache, the bias or the span
    scale: Float32
    cap: Float32
    when_empty: Float32  # the result of a query that may attend to nothing
    eps: Float32
    weight_offset: Float32


class Block:
    """Takes one split of one part of one head of one sequence's cache, for one chunk of that head's queries."""

    def __init__(self, spec: AttentionSpec, args: AttentionArguments, cluster: Int32, split: Int32) -> None:
        self.spec, self.args, self.split = spec, args, split
        self.sequence, self.chunk = cluster // spec.chunks, cluster % spec.chunks
        _, self.kv_head, self.part = cute.arch.block_idx()
        self.splits = Int32(1) << args.split_bits
        self.thread, self.lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

    def head_and_token(self, query: Any) -> tuple[Int32, Int32]:
        """Of one of its queries. Those past the last are the last again."""
        spec = self.spec
        number = cutlass.min(query, spec.queries - 1)
        number = cutlass.min(self.chunk * spec.queries + number, spec.group * spec.tokens - 1)
        return self.kv_head * spec.group + number % spec.group, number // spec.group

    @property
    def is_first(self) -> Boolean:
        """Among those that share its head of the cache."""
        return self.split + self.part + self.chunk == 0

    def offset(self, tensor: Sequence[Int64], *indices: Any) -> Int64:
        """In elements, of its sequence's entry at `indices`."""
        return sum(Int64(index) * stride for index, stride in zip((self.sequence, *indices), tensor[1:], strict=True))
