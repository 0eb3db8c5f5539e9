"""Attention of a few new tokens over a cache, with their norms, their RoPE and their write to the cache.

A cluster takes one head of one sequence's cache, for all the query heads that share it. Its warps stream their own
tiles without waiting for one another, and start on that while the GEMM before them still runs.
"""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32
from cutlass.memory import SmemAllocator

from fused_norm.kernels.attention.arguments import AttentionArguments, Block
from fused_norm.kernels.attention.config import PARTS, STAGES, THREADS, WARPS, AttentionSpec
from fused_norm.kernels.attention.merge import Merge, Partials, merge_parts
from fused_norm.kernels.attention.softmax import RunningSoftmax
from fused_norm.kernels.attention.staged_tokens import StagedTokens
from fused_norm.kernels.attention.tiles import Tiles
from fused_norm.kernels.chips import being_built_for
from fused_norm.kernels.overlap import can_overlap, let_next_start, wait_for_previous
from fused_norm.kernels.tracing import repeat, select, when, zeros_of
from fused_norm.kernels.units import ACCESS_BYTES, ceil_div

_PIECES_AT_ONCE = THREADS // PARTS  # in a block of the second launch


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    def example_arguments(self) -> tuple[Any, ...]:
        return zeros_of(AttentionArguments), cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, args: AttentionArguments, stream: CUstream) -> None:
        clusters, parts = args.sequences * self.spec.chunks, select(args.partials == 0, Int32(1), Int32(PARTS))
        self.kernel(args).launch(
            grid=[clusters << args.split_bits, args.kv_heads, parts],
            block=[THREADS, 1, 1],
            cluster=[Int32(1) << args.split_bits, 1, 1] if being_built_for.get().has_clusters else None,
            min_blocks_per_mp=self.spec.blocks_per_multiprocessor,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=can_overlap(),
        )
        if parts > 1:
            self.merge(args).launch(
                grid=[clusters, args.kv_heads, ceil_div(self.spec.pieces, _PIECES_AT_ONCE)],
                block=[THREADS, 1, 1],
                stream=stream,
                use_pdl=can_overlap(),
            )

    @cute.kernel
    def kernel(self, args: AttentionArguments) -> None:
        _attend(Block(self.spec, args, *_cluster_and_split()))

    @cute.kernel
    def merge(self, args: AttentionArguments) -> None:
        cluster, _, pieces = cute.arch.block_idx()
        wait_for_previous()
        let_next_start()
        merge_parts(Block(self.spec, args, cluster, Int32(0)), pieces * _PIECES_AT_ONCE)


def _cluster_and_split() -> tuple[Int32, Int32]:
    if being_built_for.get().has_clusters:
        return cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
    return cute.arch.block_idx()[0], Int32(0)


def _attend(block: Block) -> None:
    spec, shared = block.spec, SmemAllocator()
    ring_bytes = STAGES * spec.stage_bytes
    rings = Int32(shared.allocate(WARPS * ring_bytes, 8 * ACCESS_BYTES).toint())
    own_ring = rings + block.warp * ring_bytes
    new, merge = StagedTokens(block, shared), Merge(block, shared)

    new.warm()
    when(block.args.is_settled == 0, wait_for_previous)
    tiles = Tiles(block, own_ring)
    softmax = RunningSoftmax(block, tiles, new)
    softmax.fetch_biases(0)
    repeat(0, STAGES, 1, tiles.request)
    wait_for_previous()
    let_next_start()
    new.prepare()

    def take(number: Int32) -> None:
        tiles.complete(number, new)
        softmax.take(number)
        cute.arch.sync_warp()
        tiles.request(number + STAGES)

    repeat(0, tiles.count, 1, take)
    softmax.leave(Partials(spec, own_ring))
    merge.run([Partials(spec, rings + warp * ring_bytes) for warp in range(WARPS)])


Attention.kernel.set_name_prefix("fused_norm_attention", remove_cutlass_symbol=True, keep_mangled_name=False)
Attention.merge.set_name_prefix("fused_norm_attention_merge", remove_cutlass_symbol=True, keep_mangled_name=False)
