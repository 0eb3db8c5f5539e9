"""Attention kernels that between them use every option, and operands for any of them."""

import math

import torch
from helpers import rand

from fused_norm.kernels.attention.config import AttentionSpec
from fused_norm.kernels.heads.config import RopeSpec, Rotation
from fused_norm.ops.attention_launcher import Operands, Scalars

BF16, HALF, FP32 = torch.bfloat16, torch.float16, torch.float32


def heads(width, rotation=None, dtype=BF16, tables=None, weight=None, normalises=False):
    return RopeSpec(width, rotation or Rotation(width), dtype, dtype, tables or dtype, weight, normalises=normalises)


IN_PLACE = {"writes": True, "positions": "int64"}
ATTENTION_SPECS = {
    "llama": AttentionSpec(heads(64), 4, 1, **IN_PLACE, bias=BF16),
    "qwen3": AttentionSpec(heads(128, weight=BF16, normalises=True), 2, 1, **IN_PLACE, bias=BF16),
    "gemma2, 8 tokens": AttentionSpec(heads(256), 2, 8, **IN_PLACE, bias=FP32, caps=True),
    "three chunks": AttentionSpec(heads(128, dtype=HALF), 13, 5, writes=True, positions="int32", bias=HALF),
    "gpt-fast": AttentionSpec(heads(128, Rotation(128, True, True), tables=FP32), 4, 8, **IN_PLACE, bias=BF16),
    "appends": AttentionSpec(heads(96, Rotation(24), normalises=True), 3, 3, writes=True, copies=True),
    "appends under a mask": AttentionSpec(heads(64), 8, 5, writes=True, copies=True, bias=BF16),
    "copies": AttentionSpec(heads(32, Rotation(0)), 1, 2, **IN_PLACE, copies=True, bias=BF16),
    "only reads": AttentionSpec(heads(80, Rotation(0), HALF), 1, 1),
}
SCALARS = Scalars(0.11, 3.0, False, 0.3, 1.0, 0, False)


def operands_for(spec, sequences, cached, kv_heads=2, device="cuda", offset=0):
    """The new heads are slices of one projection. Each sequence has its own padding and window, with holes in it."""
    rope, width, tokens = spec.heads, spec.width, spec.tokens
    length = cached + tokens * (spec.writes and not spec.positions)

    def shifted(*shape, dtype=spec.dtype):
        return rand(*shape[:-1], offset + shape[-1], dtype=dtype, device=device)[..., offset:]

    counts = [kv_heads * spec.group, kv_heads, kv_heads]
    q, *new = (
        shifted(sequences, tokens, sum(counts) * width).unflatten(-1, (-1, width)).transpose(1, 2).split(counts, 1)
    )
    cache = [shifted(sequences, kv_heads, cached, width) for _ in range(2)]
    entries = rope.rotation.columns // (1 + rope.rotation.has_angle_per_pair)
    tables = [shifted(count, tokens, entries, dtype=rope.tables) for count in (1, sequences) if entries]
    weights = [shifted(width, dtype=rope.weight) for _ in range(2) if rope.weight]
    positions = spec.positions and torch.randperm(cached, device=device)[:tokens].to(getattr(torch, spec.positions))
    mask = []
    if spec.bias:
        first, end = torch.randint(length, (2, sequences), dtype=torch.int32, device=device).sort(0).values
        places = torch.arange(length, device=device)
        bias = rand(sequences, counts[0] if spec.caps else 1, tokens, length, dtype=spec.bias, device=device)
        is_out = (places < first.view(-1, 1, 1, 1)) | (places > end.view(-1, 1, 1, 1)) | (bias < -1)
        mask = [bias.masked_fill(is_out, -math.inf), first, end + 1]
    out = torch.full((sequences, tokens, counts[0], width), math.nan, dtype=spec.dtype, device=device).transpose(1, 2)
    copies = [out.new_full((sequences, kv_heads, length, width), math.nan) for _ in cache]
    updated = copies if spec.copies else cache * spec.writes
    return Operands(q, cache, new * spec.writes, mask, tables, weights, positions, out, updated)
