"""Dropout's masks: their generator, and that every reader sees the same one."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, HAS_GPU, rand, rms, trace
from torch.utils.checkpoint import checkpoint
from training_cases import calls

import fused_norm
from fused_norm.ops.dropout import dropout_mask
from fused_norm.program import philox


def test_philox_gives_its_authors_known_answer():
    halves = philox.draws(torch.tensor(0), 8).view(4, 2)
    assert (halves[:, 0] + (halves[:, 1] << 16)).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("shape", [(0,), (3, 5), (1000, 1031)])
@pytest.mark.parametrize("probability", [0.05, 0.9])
def test_the_mask_follows_from_its_seed(shape, probability):
    seeds = torch.tensor([5, -(2**62) - 12345], device=DEVICE)
    (mask,) = dropout_mask(seeds, 1, shape, probability)
    assert torch.equal(mask.flatten(), philox.draws(seeds[1], mask.numel()) >= round(probability * 2**16))
    assert mask.numel() < 100 or abs(mask.float().mean() - (1 - probability)) < 0.002


def block(a, w, r, gamma, probability=0.25):
    h = r + F.dropout(F.linear(a, w), probability)
    return h, F.dropout(rms(h, gamma), probability)


def block_inputs(device):
    ones = torch.ones(512, 128, dtype=torch.bfloat16, device=device)
    return [each.requires_grad_() for each in (ones, torch.eye(128).to(ones), 0 * ones, rand(128, device=device))]


def ours(fn, **options):
    return fused_norm.config.patch(emulate="sm_90", force=True)(
        torch.compile(fn, backend=fused_norm.fused_norm_backend, **options)
    )


DYNAMIC = torch.__version__ >= "2.12"  # before that, stock fails on a dynamic checkpoint with dropout
WAYS = {
    "plain": lambda: ours(block),
    "checkpointed within": lambda: ours(lambda *args: checkpoint(block, *args, use_reentrant=False), dynamic=DYNAMIC),
    "checkpointed around": lambda: lambda *args: checkpoint(ours(block), *args, use_reentrant=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@torch.enable_grad()
def test_both_directions_have_one_mask_which_follows_the_seed(way):
    run, masks = WAYS[way](), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        h, y = run(*(inputs := block_inputs(DEVICE)))
        torch.autograd.backward((h, y), (torch.ones_like(h), torch.zeros_like(y)))
        assert torch.equal(h != 0, inputs[0].grad != 0) and abs((h == 0).float().mean() - 0.25) < 0.01
        assert abs((y != 0).float().mean() - 0.75**2) < 0.01  # the second mask is another
        masks.append(h != 0)
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
def test_each_replay_of_a_cuda_graph_draws_new_masks():
    run, inputs = ours(block, mode="reduce-overhead"), block_inputs(DEVICE)
    masks = [run(*inputs)[0] != 0 for _ in range(5)]
    assert len({tuple(mask[0].tolist()) for mask in masks}) == 5


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_graph_with_nothing_to_fuse_has_our_masks_too(has_gradients):
    """Whether anything fuses can differ between a reentrant checkpoint's two graphs."""
    with torch.set_grad_enabled(has_gradients):
        run = trace(lambda x: F.dropout(x, 0.5), rand(8, 64).requires_grad_())
    assert len(calls(run.graphs, dropout_mask)) == 1


@pytest.mark.parametrize(
    ("probability", "settings", "count"), [(0.25, {}, 2), (1e-4, {}, 0), (0.25, {"dropout": False}, 0)]
)
@torch.enable_grad()
def test_which_masks_are_ours(probability, settings, count):
    run = trace(lambda *args: block(*args, probability), *block_inputs("cpu"), force=True, **settings)
    assert len(calls(run.graphs, dropout_mask)) == count
    assert not count or run.count("gemm", "add", "backward") == 1
