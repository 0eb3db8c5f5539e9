"""What generated code calls for `_attention`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.attention.config import PIECE, REPLACES_SCORE, AttentionSpec, choose_splits
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.direct import Launcher
from fused_norm.ops.rope_launcher import addressed, aligned_for_writing, positions_in, reference_rope
from fused_norm.ops.target import multiprocessors


class Operands(NamedTuple):
    """Heads are (sequences, heads, tokens or positions, width). A sequence of tensors is empty where there are none."""

    q: Tensor
    cache: Sequence[Tensor]  # keys and values
    new: Sequence[Tensor]
    mask: Sequence[Tensor]  # the scores' bias, and each sequence's first position that it allows, and the end of those
    tables: Sequence[Tensor]  # cos and sin: (sequences or 1, tokens or 1, entries)
    weights: Sequence[Tensor]  # of the queries' norm and of the keys'
    positions: Tensor | None  # of the new tokens in the cache: (tokens or 1)
    out: Tensor
    updated: Sequence[Tensor]  # the cache with the new tokens: the cache itself, unless the kernel copies it


class Scalars(NamedTuple):
    scale: float
    cap: float
    empty_is_nan: bool
    eps: float
    weight_offset: float
    position_step: int
    is_settled: bool


def attention_kernel(spec: AttentionSpec, chip: Chip) -> Kernel:
    return Kernel("attention.kernel.Attention", (spec,), chip)


def attention_launcher(spec: AttentionSpec, chip_name: str | None) -> Launcher:
    """It takes the operands and then the scalars, flat."""
    chip, count = usable_chip(chip_name, lambda chip: [attention_kernel(spec, chip)]), len(Operands._fields)
    run = chip and functools.partial(_launch, attention_kernel(spec, chip).load(), chip, spec)

    def launch(*arguments: Any) -> None:
        operands, scalars = Operands(*arguments[:count]), Scalars(*arguments[count:])
        if not run:
            _run_reference(spec, operands, scalars)
        elif operands.q.shape[0] and spec.writes and not spec.copies:
            with aligned_for_writing(operands.cache) as cache:
                is_settled = scalars.is_settled and cache is operands.cache
                run(operands._replace(cache=cache), scalars._replace(is_settled=is_settled))
        elif operands.q.shape[0]:
            run(operands, scalars)

    return launch


def _launch(kernel: Any, chip: Chip, spec: AttentionSpec, operands: Operands, scalars: Scalars) -> None:
    q, cache, new, mask, tables, weights, positions, out, updated = operands
    copies: list[Tensor] = []  # of misaligned operands, alive until the launch

    def pair(tensors: Sequence[Tensor], vector: int, strides: int) -> tuple[tuple[int, ...], ...]:
        return tuple(addressed(each, vector, copies) for each in tensors) or ((0,) * (1 + strides),) * 2

    cache_places = pair(cache, FULL_ALIGNMENT, 3)
    device, vector, (sequences, kv_heads, cached, _) = q.get_device(), spec.heads.vector, cache[0].shape
    length = updated[0].shape[2] if updated else cached
    parts, splits = choose_splits(spec, sequences * kv_heads, length, chip, multiprocessors(device))
    shares = sequences * kv_heads * spec.chunks * spec.pieces * parts
    partials = q.new_empty((shares, 2 * PIECE), dtype=torch.float32) if parts > 1 else None
    tensors = (
        addressed(q, vector, copies),
        pair(new, vector, 3),
        cache_places,
        pair(updated, 1, 3) if spec.copies else cache_places,
        addressed(out, 1, copies),
        addressed(mask[0], 1, copies) if mask else (0, 0, 0, 0),
        (mask[1].data_ptr(), mask[2].data_ptr(), 1 if mask[1].shape[0] > 1 else 0) if mask else (0, 0, 0),
        positions_in(length, positions, scalars.position_step),
        pair(tables, spec.heads.table_vector, 2),
        tuple(place[0] for place in pair(weights, vector, 0)),
    )
    is_settled, when_empty = scalars.is_settled and not copies, math.nan if scalars.empty_is_nan else 0.0
    sizes = sequences, kv_heads, cached, splits.bit_length() - 1, 0 if partials is None else partials.data_ptr()
    numbers = scalars.scale, scalars.cap, when_empty, scalars.eps, scalars.weight_offset
    kernel((*tensors, *sizes, int(is_settled), *numbers), compat.raw_stream_getter()(device))


def _run_reference(spec: AttentionSpec, operands: Operands, scalars: Scalars) -> None:
    """The kernel's algebra and roundings in plain PyTorch."""
    rows = operands.q, *operands.cache, *operands.new, *operands.mask[:1], *operands.tables, *operands.weights
    assert all(each.stride(-1) == 1 or each.shape[-1] == 1 for each in rows), "the kernel takes that for granted"

    def prepared(heads: Tensor, which: int) -> Tensor:
        weight = operands.weights[which] if operands.weights else None
        tokens_first = heads.transpose(1, 2)
        y, _ = reference_rope(spec.heads, tokens_first, weight, operands.tables, scalars.eps, scalars.weight_offset)
        return y.transpose(1, 2).to(spec.dtype)

    if operands.new:
        _write(spec, operands, (prepared(operands.new[0], 1), operands.new[1]), scalars.position_step)
    keys, values = (each.float().repeat_interleave(spec.group, 1) for each in operands.updated or operands.cache)
    scores = prepared(operands.q, 0).float() @ keys.mT * scalars.scale
    scores = scores.tanh() * scalars.cap if spec.caps else scores
    if operands.mask:
        bias, first, end = (each if each.ndim > 1 else each.view(-1, 1, 1, 1) for each in operands.mask)
        places = torch.arange(keys.shape[2], device=keys.device)
        is_unread = ((places < first) | (places >= end)) & (not spec.copies)
        scores = torch.where(bias < REPLACES_SCORE, bias, scores + bias).masked_fill(is_unread, -math.inf)
        values = values.masked_fill(is_unread.mT, 0.0)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    operands.out.copy_(scores.softmax(-1).masked_fill(is_empty, math.nan if scalars.empty_is_nan else 0.0) @ values)


def _write(spec: AttentionSpec, operands: Operands, new: Sequence[Tensor], position_step: int) -> None:
    tokens, cached = torch.arange(spec.tokens, device=operands.q.device), operands.cache[0].shape[2]
    positions = cached + tokens if operands.positions is None else operands.positions + tokens * position_step
    for updated, cache, heads in zip(operands.updated, operands.cache, new, strict=True):
        if spec.copies:
            updated[:, :, :cached] = cache
        updated[:, :, positions] = heads
