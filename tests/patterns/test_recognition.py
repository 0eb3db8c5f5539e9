"""Norms are found by meaning, and what only resembles one is left alone and named."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_contract, centered, checked, decoder, in_float64, rand, rms, row_inputs, tokens, trace
from hypothesis import given, settings
from hypothesis import strategies as st

N = 96
EPS = 0.3  # large enough that misplacing it breaks the contract


def mean_square(h):
    return h.pow(2).mean(-1, keepdim=True)


RMS_SPELLINGS = {
    "llama": lambda h, w: rms(h, w, EPS),
    "only the variance upcast": lambda h, w: w * (h * torch.rsqrt(mean_square(h.float()) + EPS)).to(w.dtype),
    "statistic cast down": lambda h, w: h * torch.rsqrt(h.float().square().mean(-1, keepdim=True) + EPS).to(h.dtype),
    "pow": lambda h, w: h * torch.pow(mean_square(h) + EPS, -0.5) * w,
    "divide by sqrt": lambda h, w: h / torch.sqrt(EPS + mean_square(h)) * w,
    "one over sqrt": lambda h, w: w * (h * (1 / (mean_square(h) + EPS) ** 0.5)),
    "weight first": lambda h, w: w * h * torch.rsqrt(mean_square(h) + EPS),
    "weight on the statistic": lambda h, w: h * (torch.rsqrt(mean_square(h) + EPS) * w),
    "sum over the width": lambda h, w: h * torch.rsqrt((h * h).sum(-1, keepdim=True) / h.shape[-1] + EPS) * w,
    "unsqueezed late": lambda h, w: h * torch.rsqrt(h.abs().square().mean(-1) + EPS)[..., None] * w[None, None],
    "width moved out": lambda h, w: h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) + N * EPS) * math.sqrt(N) * w,
    "vector norm": lambda h, w: h / (h.norm(dim=-1, keepdim=True) * h.shape[-1] ** -0.5) * w,
    "normalize": lambda h, w: F.normalize(h, dim=-1, eps=13.0) * N**0.5 * w + w,
    "zero for a bias": lambda h, w: F.normalize(h.float(), dim=-1).to(h.dtype) * N**0.5 * w + 0.0,
    "clamped": lambda h, w: h * torch.rsqrt(mean_square(h).clamp(min=2.0)),
    "bias": lambda h, w: h * torch.rsqrt(mean_square(h) + EPS) * w + w.flip(0),
    "offset weight": lambda h, w: F.rms_norm(h, (N,), w + 1, EPS),
    "fp32 weight": lambda h, w: rms(h, w.float() * 1.001, EPS),
    "native, no eps": lambda h, w: F.rms_norm(h, (N,)),
    "native, two dims": lambda h, w: F.rms_norm(h, (5, N), w.expand(5, N).contiguous(), EPS),
    "in place": lambda h, w: h.clone().mul_(mean_square(h).add_(EPS).rsqrt_()).mul_(w),
}
LAYER_SPELLINGS = {
    "native": lambda h, w: F.layer_norm(h, (N,), w, w.flip(0), EPS),
    "native, affine outside": lambda h, w: F.layer_norm(h.float(), (N,), eps=EPS).to(h.dtype) * w + w,
    "centered twice": lambda h, w: w * (centered(h) * torch.rsqrt(mean_square(centered(h)) + EPS)),
    "variance of the centered": lambda h, w: (
        centered(h) * torch.rsqrt(centered(h).var(-1, keepdim=True, correction=0) + EPS)
    ),
    "difference of means": lambda h, w: (
        centered(h) * ((mean_square(h) - h.mean(-1, keepdim=True) ** 2).clamp(0) + EPS).rsqrt()
    ),
    "var": lambda h, w: w * centered(h) / torch.sqrt(h.var(-1, keepdim=True, correction=0) + EPS) + w,
}
L2_SPELLINGS = {
    "sum": lambda h, w: h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) + 40),
    "normalize": lambda h, w: F.normalize(h, dim=-1, eps=13.0) * w,
    "scaled twice": lambda h, w: h * (torch.rsqrt(h.pow(2).sum(-1, keepdim=True) / 4 + 9) / 2) * (1 + w),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("kind", "norm"),
    [pytest.param("rms_norm", fn, id=name) for name, fn in RMS_SPELLINGS.items()]
    + [pytest.param("layer_norm", fn, id=f"layer {name}") for name, fn in LAYER_SPELLINGS.items()]
    + [pytest.param("l2_norm", fn, id=f"L2 {name}") for name, fn in L2_SPELLINGS.items()],
)
def test_spellings(kind, norm, dynamic):
    def add_then_norm(x, r, w):
        h = x + r
        return norm(h, w), h

    run = checked(add_then_norm, *row_inputs(3, 5, N), force=True, dynamic=dynamic)
    assert (run.site.kind, run.site.absorbed) == (kind, {"add"})
    (returned,) = run.graphs[0].output_node().args
    assert "_rows" in str(returned[0].args[0].target), "part of the norm was left behind"


NEAR_MISSES = {
    "axes [0] of 2": lambda h: h * torch.rsqrt(h.pow(2).mean(0, keepdim=True) + EPS),
    "power 4": lambda h: h * torch.rsqrt(h.pow(4).mean(-1, keepdim=True) + EPS),
    "magnitudes": lambda h: h * torch.rsqrt(h.abs().mean(-1, keepdim=True) + EPS),
    "by 2, not by the width 96": lambda h: h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) / 2 + EPS),
    "by 1, not by the width 96": lambda h: centered(h) * torch.rsqrt(centered(h).pow(2).sum(-1, keepdim=True) + EPS),
    "by 95, not by the width 96": lambda h: centered(h) * torch.rsqrt(h.var(-1, keepdim=True) + EPS),
    "eps outside the root": lambda h: h / (mean_square(h).sqrt() + EPS),
    "mean in only one": lambda h: h * torch.rsqrt(h.var(-1, keepdim=True, correction=0) + EPS),
    "in only one of the statistic": lambda h: centered(h) * torch.rsqrt(mean_square(h) + EPS),
    "not broadcast along the rows": lambda h: h * torch.rsqrt(h.pow(2).mean(-1) + EPS),
    "does not directly scale": lambda h: h * torch.rsqrt(mean_square(h[:, :32]) + EPS),
    "eps is a tensor": lambda h: h * torch.rsqrt(mean_square(h) + h[:, :1].abs()),
    "float64": lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True, dtype=torch.float64) + EPS).to(h.dtype),
    "clamps": lambda h: h * torch.rsqrt((mean_square(h) + EPS).clamp(min=1.3)),
}


@pytest.mark.parametrize("difference", NEAR_MISSES)
def test_near_misses_say_what_differs(difference):
    site = checked(NEAR_MISSES[difference], rand(N, N) + 0.5, force=True).site
    assert (site.kind, site.fused) == ("near_miss", False)
    assert difference in site.reason


@pytest.mark.parametrize(
    "fn",
    [lambda h: h.norm(dim=-1), lambda h: h / (h.abs() + 1).sqrt(), lambda h: h * h.exp().sum(-1, keepdim=True).rsqrt()],
    ids=["a length", "no reduction", "no squares"],
)
def test_other_roots_are_no_sites(fn):
    assert checked(fn, rand(8, N), force=True).sites == []


EXTREME_EPS = {
    "floor squares to zero": lambda h: F.normalize(h, eps=1e-30),
    "floor squares to a subnormal": lambda h: F.normalize(h, eps=1e-21) * N**0.5,
    "floor squares to infinity": lambda h: F.normalize(h, eps=1e25),
    "gain shrinks eps": lambda h: h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) * 1e20 + 1e-30) * 1e10,
    "subnormal eps": lambda h: h * torch.rsqrt(mean_square(h) + 1e-42),
    "small floor in range": lambda h: F.normalize(h, eps=1e-18),
}


@pytest.mark.parametrize("name", EXTREME_EPS)
def test_an_eps_is_fused_only_within_float32(name):
    x = rand(8, N, dtype=torch.float32)
    x[0] = 0
    run = trace(EXTREME_EPS[name], x, force=True)
    torch.testing.assert_close(run.output, EXTREME_EPS[name](x), atol=0, rtol=1e-5)
    assert run.site.fused if "in range" in name else "float32's range" in run.site.reason


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("of_squares", [True, False])
def test_a_sum_of_truncated_values_is_no_statistic(dtype, of_squares):
    def fn(h):
        if of_squares:
            return h * torch.rsqrt((h * h).sum(-1, keepdim=True, dtype=dtype) / N + EPS)
        h = h - h.sum(-1, keepdim=True, dtype=dtype) / N
        return h * torch.rsqrt(mean_square(h) + EPS)

    run = checked(fn, rand(8, N, dtype=torch.float32) + 0.5, force=True)
    assert [site.kind for site in run.sites] == ([] if of_squares else ["rms_norm"])


@pytest.mark.parametrize(
    "shift",
    [
        lambda mean: mean.clamp_min(0),
        lambda mean: mean.clamp_min(0) + 0.0,
        lambda mean: mean / 2,
        lambda mean: mean + 1,
    ],
)
def test_only_the_mean_itself_centers(shift):
    def shifted(x):
        c = x - shift(x.mean(-1, keepdim=True))
        return c * torch.rsqrt(mean_square(c) + EPS)

    assert checked(shifted, rand(8, N) - 1, force=True).site.kind == "rms_norm"


ADDS = {
    "alpha": lambda x, r: torch.add(x, r, alpha=0.25),
    "subtraction": lambda x, r: x - r,
    "divided branch": lambda x, r: x / 3 + r,
    "both scaled": lambda x, r: 2 * x + r * 0.5,
    "scaled with alpha": lambda x, r: torch.sub(3 * x, r * 0.5, alpha=3),
    "fp32 residual": lambda x, r: x + r.float() * 1.001,
    "one tensor twice": lambda x, r: x + x,
    "expanded residual": lambda x, r: x + r[0].expand(8, N),
}


@pytest.mark.parametrize("name", ADDS)
def test_adds(name):
    def block(x, r, w):
        h = ADDS[name](x, r)
        return rms(h, w), h

    assert checked(block, *row_inputs(8, N), force=True).site.absorbed == {"add"}


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.int8])
def test_a_quantizing_cast_is_never_skipped(narrow):
    def block(x, r, w):
        return rms((x + r).to(narrow).to(x.dtype), w)

    assert checked(block, *row_inputs(8, N), force=True).site.absorbed == set()


@pytest.mark.parametrize("factor_shape", [(8, 1), (8, N), (2, 1, N), (1,)], ids=str)
def test_a_factor_that_is_no_weight_stays_outside(factor_shape):
    assert checked(lambda x, g: rms(x, g), rand(8, N), rand(*factor_shape), force=True).site.fused


@pytest.mark.parametrize("shape", [(N,), (1, N), (2, 1, 3, 4, N), (8, 1)], ids=str)
def test_any_rank(shape):
    assert checked(lambda x, r, w: rms(x + r, w), *row_inputs(*shape), force=True).count("add") == 1


@pytest.mark.parametrize(
    ("family", "norms", "adds"),
    [("llama", 3, 2), ("granite", 3, 2), ("qwen3", 5, 2), ("gemma3_text", 7, 4), ("olmo2", 5, 3), ("cohere", 2, 1)],
)
@pytest.mark.slow
def test_unedited_models(family, norms, adds):
    run = checked(decoder(family, num_hidden_layers=1, residual_multiplier=0.22), tokens(2, 16), force=True)
    assert (len(run.sites), run.count(), run.count("add")) == (norms, norms, adds)


DTYPES = st.sampled_from([torch.float16, torch.bfloat16, torch.float32])


@pytest.mark.slow
@settings(max_examples=40)
@given(
    norm=st.sampled_from([RMS_SPELLINGS["llama"], RMS_SPELLINGS["pow"], LAYER_SPELLINGS["var"], lambda h, w: h / (mean_square(h).sqrt() + EPS)]),
    add=st.sampled_from([ADDS["alpha"], ADDS["both scaled"], torch.add, lambda x, r: x, lambda x, r: x.float() + r.float()]),
    keep=st.sampled_from([lambda h: h, lambda h: h.half(), lambda h: (h.float(), h.bfloat16()), lambda h: h.flatten(), lambda h: h.sum(0)]),
    layout=st.sampled_from([lambda t: t, lambda t: t.transpose(0, 1), lambda t: t[..., 3:67], lambda t: t[:, 1:5], lambda t: t[..., ::2]]),
    dtypes=st.tuples(DTYPES, DTYPES, DTYPES),
    force=st.booleans(),
)  # fmt: skip
def test_any_mix_keeps_the_contract_and_the_strides(norm, add, keep, layout, dtypes, force):
    def block(x, r, w):
        h = add(x, r)
        return norm(h, w), keep(h)

    torch.manual_seed(0)
    x, r = (layout(rand(6, 7, N, dtype=dtype)) for dtype in dtypes[:2])
    w = rand(x.shape[-1], dtype=dtypes[2])
    run = trace(block, x, r, w, force=force)
    assert run.site.fused or run.site.reason
    eager = block(x, r, w)
    torch.testing.assert_close(run.output, eager, rtol=0.05, atol=0.1, check_stride=True)
    assert_contract(run.output[0], eager[0], block(*in_float64((x, r, w)))[0])
