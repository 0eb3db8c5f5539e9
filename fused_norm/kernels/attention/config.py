"""What an attention kernel computes (`AttentionSpec`), and how its work is divided."""

import operator
from dataclasses import dataclass
from functools import reduce

import torch

from fused_norm.kernels.chips import Chip
from fused_norm.kernels.heads.config import RopeSpec
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div, round_up

ATTENTION_DTYPES = (torch.float16, torch.bfloat16)
MOST_TOKENS = 8
MOST_HEADS = 65535  # the grid's second dimension
MOST_POSITIONS = 2**30
REPLACES_SCORE = -1e30  # a lower bias would absorb any finite one
SPLIT_BITS = 4
PARTS = 2**SPLIT_BITS  # clusters that share a long cache
_FEWEST_SPLITS_TO_MERGE = 8  # in a second launch, on a chip with no clusters
WARPS = 4
THREADS = WARPS * WARP
TILE = 16  # positions that a warp takes at a time: M of the first product, and K of the second
MMA_N = 8  # queries
STAGES = 2  # of each warp's ring. More blocks on an SM are worth more than a third
PIECE = 4  # columns of a query's output that one thread merges
_LONG_CACHE = 4096  # positions
_MOST_ACCUMULATORS = 96  # of a thread; with more, the compiler spills


@dataclass(frozen=True)
class AttentionSpec:
    """softmax(cap * tanh(scale * q @ k.T) + bias) @ v, or the same without cap and tanh.

    `heads` is what is first done to each query and new key. It may turn no columns and take no norm.
    """

    heads: RopeSpec
    group: int  # query heads for each head of the cache
    tokens: int  # for each sequence
    writes: bool = False  # the new tokens' keys and values join the cache
    positions: str | None = None  # the dtype of the tensor that says where. Without one, they go to its end
    copies: bool = False  # the cache is not written in place, but copied with them
    bias: torch.dtype | None = None
    caps: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.heads.y

    @property
    def width(self) -> int:
        return self.heads.width

    @property
    def chunks(self) -> int:
        """Blocks among which the queries of one head of the cache are divided, where one block's registers run out."""
        most_tiles = min(4, _MOST_ACCUMULATORS * WARP // (self.width * MMA_N))
        return ceil_div(self.group * self.tokens, most_tiles * MMA_N)

    @property
    def queries(self) -> int:
        """Of a block."""
        return ceil_div(self.group * self.tokens, self.chunks)

    @property
    def query_tiles(self) -> int:
        return ceil_div(self.queries, MMA_N)

    @property
    def pieces(self) -> int:
        """Of a block."""
        return self.queries * self.width // PIECE

    @property
    def pitch(self) -> int:
        """Bytes from one head to the next in shared memory. The padding spreads eight of them over all banks."""
        return self.width * self.dtype.itemsize + ACCESS_BYTES

    @property
    def stage_bytes(self) -> int:
        """A tile of keys, then one of values."""
        return 2 * TILE * self.pitch

    @property
    def shared_bytes(self) -> int:
        """The rings, the new tokens, the shares that are merged, and their barrier."""
        tokens = (self.queries + 2 * self.tokens * self.writes) * self.pitch
        return WARPS * STAGES * self.stage_bytes + tokens + 4 * (PIECE + 2) * round_up(self.pieces, WARP) + 8

    @property
    def blocks_per_multiprocessor(self) -> int:
        """That shared memory has room for. Registers must leave the same."""
        return 1 if self.query_tiles > 1 or self.width > 128 else 3 if self.width > 64 else 4


def exceeded_attention_limit(spec: AttentionSpec, chip: Chip) -> str | None:
    if spec.width % TILE or not 32 <= spec.width <= 256:
        return f"its heads are {spec.width} wide, and the attention kernel takes multiples of {TILE} from 32 to 256"
    if spec.shared_bytes > chip.shared_memory:
        return f"its heads are {spec.width} wide, and their tiles do not fit the shared memory of {chip.name}"
    return None


def choose_splits(spec: AttentionSpec, heads: int, length: int, chip: Chip, multiprocessors: int) -> tuple[int, int]:
    """For `heads` caches of `length` positions: how many clusters share one, and how many blocks a cluster has.

    Clusters need a second launch to merge them. It pays for a long cache, since large clusters fill the GPU unevenly.
    """

    def is_worth_doubling(splits: int) -> bool:
        blocks, round_of_tiles = heads * spec.chunks * splits, splits * WARPS * TILE
        at_once = multiprocessors * spec.blocks_per_multiprocessor
        wanted = (multiprocessors, 1), (at_once // 2, 7), (2 * at_once, 31)
        # With no branches, of which C++ would get every combination.
        return reduce(operator.or_, ((blocks <= most) & (length > tiles * round_of_tiles) for most, tiles in wanted))

    splits = 1
    while splits < PARTS * chip.max_cluster and is_worth_doubling(splits):
        splits *= 2
    if not chip.has_clusters:
        return PARTS if splits >= _FEWEST_SPLITS_TO_MERGE else 1, 1
    return (PARTS, splits // PARTS) if splits >= PARTS and length >= _LONG_CACHE else (1, min(splits, chip.max_cluster))
