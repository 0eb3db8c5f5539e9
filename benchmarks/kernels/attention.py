"""Our launch for one token's RoPE, cache write and attention, beside PyTorch's attention alone."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import card
from fused_norm.cli.timing import Contenders, microseconds
from fused_norm.kernels.attention.config import AttentionSpec
from fused_norm.kernels.heads.config import RopeSpec, Rotation
from fused_norm.ops.attention_launcher import Operands, Scalars, attention_launcher

BF16 = torch.bfloat16
_MORE_THAN_L2 = 2**28  # bytes
_PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def spec_for(heads: int, kv_heads: int, width: int) -> AttentionSpec:
    rope = RopeSpec(width, Rotation(width), BF16, BF16, BF16, normalises=False)
    return AttentionSpec(rope, heads // kv_heads, 1, writes=True, positions="int64", bias=BF16)


def layers(spec: AttentionSpec, kv_heads: int, batch: int, filled: int, length: int) -> list[tuple[Operands]]:
    """Enough caches that none stays in L2."""
    random = partial(torch.randn, device="cuda", dtype=BF16)
    bias = torch.zeros(1, 1, 1, length, device="cuda", dtype=BF16)
    bias[..., filled:] = -math.inf
    mask = [bias, *torch.tensor([[0], [filled]], device="cuda", dtype=torch.int32)]
    tables, position = [random(1, 1, spec.width) for _ in range(2)], torch.tensor([filled - 1], device="cuda")

    def layer() -> tuple[Operands]:
        q, *new = (random(batch, count, 1, spec.width) for count in (kv_heads * spec.group, kv_heads, kv_heads))
        cache = [random(batch, kv_heads, length, spec.width) for _ in range(2)]
        return (Operands(q, cache, new, mask, tables, [], position, torch.empty_like(q), cache),)

    return [layer() for _ in range(min(256, 2 + _MORE_THAN_L2 // (4 * batch * kv_heads * filled * spec.width)))]


def ours(spec: AttentionSpec) -> Contenders:
    """`ours` overlaps its loads with the launch before it, as in a model."""
    launch = attention_launcher(spec, "sm_90")

    def run(is_settled: bool, operands: Operands) -> None:
        launch(*operands, *Scalars(spec.width**-0.5, 0.0, False, 0.0, 0.0, 0, is_settled))

    return {"ours": partial(run, True), "ours, no overlap": partial(run, False)}


def peers(filled: int) -> Contenders:
    """They get only the filled positions, with no mask and no copies of heads."""

    def run(backend: SDPBackend, operands: Operands) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                operands.q, *(each[:, :, :filled] for each in operands.cache), enable_gqa=True
            )

    return {name: partial(run, backend) for name, backend in _PEERS.items()}


def beside_peers(heads: int, kv_heads: int, width: int, batch: int, filled: int, length: int) -> dict:
    spec = spec_for(heads, kv_heads, width)
    contenders = ours(spec) | peers(filled)
    with card.exclusive():
        sets = layers(spec, kv_heads, batch, filled, length)
        times = microseconds(contenders, sets, calls=max(len(sets), 8))
    return times | {"floor": round(4 * batch * kv_heads * filled * width / 3e6, 1)}
