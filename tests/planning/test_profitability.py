"""By default a norm fuses unless that would cost one of Inductor's own fusions."""

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, checked, decoder, rms, row_inputs, static_and_some_dynamic, tokens, trace

import fused_norm


def also_returns_variance(x, r, w):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6), variance


LOSSES = {
    "computes its input (sin)": lambda x, r, w: rms(x.sin() + r, w),
    "computes its weight or bias (cos)": lambda x, r, w: rms(x + r, w.cos()),
    "what follows (atan)": lambda x, r, w: rms(x + r, w).atan(),
    "what follows (amax)": lambda x, r, w: ((y := rms(x + r, w)), y.amax(-1)),
    "what follows (cos)": lambda x, r, w: (rms(h := x + r, w), h.cos()),
    "what follows (sin)": lambda x, r, w: (rms(x + r, w), x.sin()),
    "never stores": lambda x, r, w: torch.atan2(rms(x + r, w), x @ r),
    "intermediate values": also_returns_variance,
}


@pytest.mark.parametrize("reason", LOSSES)
def test_declined_by_default_and_right_when_forced(reason):
    args = row_inputs(64, 64)
    site = trace(LOSSES[reason], *args).site
    assert not site.fused
    assert site.reason.startswith("not faster: ")
    assert reason in site.reason
    assert checked(LOSSES[reason], *args, force=True).site.fused


TIES = {
    "inputs and outputs of the graph": add_rms,
    "between matmuls": lambda x, r, w: rms(x @ r + r, w) @ r,
    "the sum is read after a matmul": lambda x, r, w: rms(h := x + r, w) @ r + h * 2,
    "the output is the next residual": lambda x, r, w: (y := F.layer_norm(x + r, (64,), w)) @ r + y,
    "after a scatter": lambda x, r, w: rms(x.index_add(0, torch.arange(64) // 2, r) + r, w),
    "a slice of the output": lambda x, r, w: rms(x + r, w)[-1:] @ r,
}


@pytest.mark.parametrize("name", TIES)
def test_ties_fuse(name):
    assert checked(TIES[name], *row_inputs(64, 64), gemm_norm=False, next_gemm=False).site.absorbed == {"add"}


@pytest.mark.parametrize(
    ("family", "dynamic"), static_and_some_dynamic(["gpt2", "llama", "granite", "qwen3", "phi3", "gemma3_text"])
)
@pytest.mark.slow
def test_models(family, dynamic):
    adds_per_layer = 4 if family == "gemma3_text" else 2
    layers = 1 if dynamic else 2  # dynamic shapes take long to trace
    run = trace(decoder(family, residual_multiplier=0.22, num_hidden_layers=layers), tokens(2, 16), dynamic=dynamic)
    assert run.count("add") == layers * adds_per_layer + (family == "gpt2")  # which also adds its positions
    assert run.count() == len(run.sites)


@pytest.mark.parametrize("bias", [False, True])
def test_a_convolutions_bias_is_inductors_to_fuse_where_the_channels_have_another_reader(bias):
    conv = torch.nn.Conv2d(16, 16, 1, bias=bias).to(memory_format=torch.channels_last)
    image = torch.randn(2, 16, 4, 4).contiguous(memory_format=torch.channels_last)
    run = trace(lambda x: (F.layer_norm((y := conv(x)).permute(0, 2, 3, 1), (16,)), y), image)
    assert run.site.fused != bias


@pytest.mark.parametrize(("rows", "fused"), [(1, False), (64, True)])
def test_very_wide_rows_need_company(rows, fused):
    args = torch.empty(rows, 2**18, device="meta"), torch.empty(2**18, device="meta")
    assert fused_norm.explain(rms, *args).sites[0].fused == fused


@pytest.mark.parametrize(
    ("rows", "width", "fused"),
    [(2**17, 15, False), (2**12, 511, False), (2**20, 2, False), (64, 15, True), (2**17, 30, True), (2**20, 3, True)],
)
def test_many_narrow_rows_need_wide_accesses(rows, width, fused):
    x, w = (torch.empty(shape, device="meta", dtype=torch.bfloat16) for shape in ((rows, width), width))
    (site,) = fused_norm.explain(rms, x, w).sites
    assert site.fused if fused else "an element or two at a time" in site.reason
