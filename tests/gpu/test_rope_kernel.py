"""The RoPE kernel against its reference. `make sanitize` runs this file too."""

import pytest
import torch
from helpers import rand
from kernel_cases import ROPE_INTO_A_CACHE, ROPE_SPECS

from fused_norm.ops.rope_launcher import rope_launcher

HEADS, COPIES, MARGIN = (5, 2), (1, 3), 64


def inputs(spec, outer, inner, offset=0):
    """The heads are slices of one projection. cos serves every sequence, and sin has rows of its own."""
    rotation, width = spec.rotation, spec.width
    merged = rand(outer, inner, offset + (sum(HEADS) + 1) * width, dtype=spec.x, device="cuda")[..., offset:]
    xs = merged.unflatten(-1, (-1, width)).split([*HEADS, 1], 2)[: spec.count]
    weights = [rand(offset + width, dtype=spec.weight, device="cuda")[offset:] for _ in xs if spec.weight]
    entries = rotation.columns // 2 if rotation.has_angle_per_pair else rotation.columns
    cos, sin = (rand(count, inner, offset + entries, dtype=spec.tables, device="cuda") for count in (1, outer))
    return xs, weights, cos[..., offset:], sin[..., offset:]


def run(spec, chip, xs, *others):
    """Each output has its heads outermost, and lies between margins that must stay untouched."""
    buffers = []

    def fenced(x, dtype, *last):
        shape = torch.Size((x.shape[0], x.shape[2], *last[:-1], x.shape[1], last[-1]))
        buffers.append(x.new_full((shape.numel() + 2 * MARGIN,), torch.nan, dtype=dtype))
        return buffers[-1][MARGIN:-MARGIN].view(shape).movedim(-2, 1)

    ys = [fenced(x, spec.y, copies, spec.width) for x, copies in zip(xs, COPIES, strict=False)]
    rstds = [fenced(x, torch.float32, 1) for x in xs if spec.save_rstd]
    rope_launcher(spec, chip)(xs, *others, ys, rstds, 0.9, 1.0)
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return [*ys, *rstds]


@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (2, 77)], ids=str)
@pytest.mark.parametrize("name", ROPE_SPECS)
def test_against_the_reference(name, tokens):
    spec = ROPE_SPECS[name]
    operands = inputs(spec, *tokens)
    for ours, theirs in zip(run(spec, "sm_90", *operands), run(spec, None, *operands), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=torch.finfo(ours.dtype).eps + 1e-6, atol=1e-5)


@pytest.mark.parametrize("name", ["queries and keys", "partial pairs"])
def test_misalignment_changes_no_bit(name):
    spec = ROPE_SPECS[name]
    xs, weights, *tables = misaligned = inputs(spec, 2, 9, offset=1)
    copied = [each.clone() for each in xs], [each.clone() for each in weights], *(each.clone() for each in tables)
    assert all(map(torch.equal, run(spec, "sm_90", *misaligned), run(spec, "sm_90", *copied)))


def test_special_values_stay_in_their_heads():
    spec = ROPE_SPECS["partial"]
    operands = inputs(spec, 2, 3)
    operands[0][0][1, 1, 2, 100], operands[2][0, 2, 5] = torch.nan, torch.inf
    torch.testing.assert_close(run(spec, "sm_90", *operands), run(spec, None, *operands), equal_nan=True)


def test_more_than_two_billion_elements():
    spec = ROPE_SPECS["partial"]
    (x,), weights, cos, sin = inputs(spec, 1, 1000)
    whole = x.repeat(1700, 1, 1, 1)
    assert torch.equal(
        run(spec, "sm_90", [whole], weights, cos, sin)[0][-1:], *run(spec, "sm_90", [x], weights, cos, sin)
    )


def test_no_tokens_launch_nothing():
    spec = ROPE_SPECS["partial"]
    assert run(spec, "sm_90", *inputs(spec, 0, 4))[0].numel() == 0
    torch.cuda.synchronize()


@pytest.mark.parametrize(("is_in_place", "offset"), [(True, 0), (True, 1), (False, 0)])
@pytest.mark.parametrize("step", [0, 1])
def test_keys_and_values_go_to_their_positions_in_a_cache(is_in_place, offset, step):
    results = []
    for chip in ("sm_90", None):
        torch.manual_seed(1)
        (q, k, _), weights, cos, sin = inputs(ROPE_INTO_A_CACHE, 3, 21)
        cache = [rand(3, 2, 50, offset + 128, device="cuda")[..., offset:] for _ in range(2)]
        updated = cache if is_in_place else [torch.empty_like(each) for each in cache]
        positions, y = torch.randperm(25, device="cuda")[: 1 if step else 21] - 25, torch.empty_like(q).unsqueeze(3)
        operands = [q, k, torch.randn_like(k)], weights[:2], cos, sin, [y], [], 0.9, 1.0
        rope_launcher(ROPE_INTO_A_CACHE, chip)(*operands, cache, updated, positions, step)
        results.append((y, *updated))
    torch.testing.assert_close(*results, rtol=2**-7, atol=1e-5)
