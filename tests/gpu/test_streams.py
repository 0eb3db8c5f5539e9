"""Every kind of kernel runs on the caller's stream and on its tensors' device."""

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, block_inputs, mlp_block, rand, rms, row_inputs
from quantizers import per_token
from torch.utils._pytree import tree_leaves

import fused_norm


def quantized(x, r, w):
    y, h = add_rms(x, r, w)
    return *per_token(y), h


def rotated(x, w, cos, sin):
    y = rms(x, w)
    return y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin


CASES = {
    "row": (add_rms, lambda: row_inputs(8, 512), "add"),
    "quantizer": (quantized, lambda: row_inputs(8, 512), "quant"),
    "rope": (rotated, lambda: (rand(8, 64), rand(64), rand(8, 64), rand(8, 64)), "rope"),
    "skinny gemm": (mlp_block, lambda: block_inputs(8), "gemm"),
    "gemm": (mlp_block, lambda: block_inputs(512), "gemm"),
    "backward": (lambda x, r, w: F.rms_norm(x + r, (512,), w), lambda: row_inputs(64, 512), "backward"),
}


def prepared(name, device):
    """A compiled step, its inputs, and what it returns on the default stream."""
    fn, inputs, part = CASES[name]
    compiled, args = torch.compile(fn, backend="fused_norm"), [each.to(device) for each in inputs()]

    def step():
        if part != "backward":
            return tree_leaves(compiled(*args))
        leaves = [each.detach().requires_grad_() for each in args]
        with torch.enable_grad():
            return torch.autograd.grad(compiled(*leaves), leaves, args[1])

    with fused_norm.config.patch(force=True), fused_norm.record() as report:
        expected = step()
    assert part in report.sites[0].absorbed
    return step, args, expected


def assert_same(ours, expected):
    for mine, theirs in zip(ours, expected, strict=True):
        assert torch.equal(mine.float().cpu(), theirs.float().cpu())


@pytest.mark.parametrize("name", CASES)
def test_a_side_stream(name):
    step, args, expected = prepared(name, "cuda")
    first, side = args[0].clone(), torch.cuda.Stream()
    with fused_norm.config.patch(force=True), torch.cuda.stream(side):
        torch.cuda.synchronize()
        args[0].zero_()
        step()  # the stream's first allocations may synchronise
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        args[0].copy_(first)  # a launch on any other stream would still read zeros
        outputs = step()
    torch.cuda.synchronize()
    assert_same(outputs, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", CASES)
def test_a_device_that_is_not_the_current_one(name):
    results = []
    for device in ("cuda:0", "cuda:1"):
        torch.manual_seed(0)
        results.append(prepared(name, device)[2])
    assert {each.device.index for each in results[1]} == {1}
    assert_same(*results)
