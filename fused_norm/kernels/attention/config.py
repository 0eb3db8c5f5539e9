"""What an attention kernel computes (`AttentionSpec`), and how its work is divided."""

from dataclasses import dataclass

import torch

from fused_norm.kernels.heads.config import RopeSpec
from fused_norm.kernels.units import ACCESS_BYTES, WARP, ceil_div

ATTENTION_DTYPES = (torch.float16, torch.bfloat16)
MOST_TOKENS = 8
MOST_HEADS = 65535  # the grid's second dimension
MOST_POSITIONS = 2**30
MOST_SPLITS = 16  # blocks of a cluster
WARPS = 4
THREADS = WARPS * WARP
TILE = 16  # positions that a warp takes at a time: M of the first product, and K of the second
MMA_N = 8  # queries
_MOST_ACCUMULATORS = 128  # of a thread
_RING_BYTES = 72 * 1024  # of a block. Three then fit on an SM, or one beside the GEMM before it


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
    def pitch(self) -> int:
        """Bytes from one head to the next in shared memory. The padding spreads eight of them over all banks."""
        return self.width * self.dtype.itemsize + ACCESS_BYTES

    @property
    def stage_bytes(self) -> int:
        """A tile of keys, then one of values."""
        return 2 * TILE * self.pitch

    @property
    def blocks_per_multiprocessor(self) -> int:
        """That registers must leave room for."""
        return 3 if self.width * self.query_tiles <= 128 else 1

    @property
    def stages(self) -> int:
        """Of each warp's ring."""
        return max(2, min(3, _RING_BYTES // (WARPS * self.stage_bytes)))


def exceeded_attention_limit(spec: AttentionSpec) -> str | None:
    if spec.width % TILE or not 32 <= spec.width <= 256:
        return f"its heads are {spec.width} wide, and the attention kernel takes multiples of {TILE} from 32 to 256"
    return None


def choose_splits(blocks: int, length: int, multiprocessors: int) -> int:
    """How many blocks, a power of two, share the `length` positions that each of `blocks` would otherwise take."""
    splits = 1
    while splits < MOST_SPLITS and blocks * splits < multiprocessors and splits * WARPS * TILE < length:
        splits *= 2
    return splits
