"""What the rules make of a graph. `EXPECTTEST_ACCEPT=1 pytest` rewrites the expectations."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import add_rms, checked, listing, rand, rms, row_inputs, trace


def rewritten(fn, *args, **options):
    return listing(checked(fn, *args, **options).graphs[0])


def test_add_and_rms_norm():
    assert_expected_inline(
        rewritten(add_rms, *row_inputs(2, 8, 64)),
        """\
v0: bfloat16[2, 8, 64]
v1: bfloat16[2, 8, 64]
v2: bfloat16[64]
v3 = _rows([v0, v1, v2], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), scalars=[1e-06])
return [v3[0], v3[1]]""",
    )


def test_a_sum_that_nothing_else_reads_is_not_stored():
    assert_expected_inline(
        rewritten(lambda x, r, w: rms(x + r, w), *row_inputs(8, 64)),
        """\
v0: bfloat16[8, 64]
v1: bfloat16[8, 64]
v2: bfloat16[64]
v3 = _rows([v0, v1, v2], text=bfloat16 (norm((a + b), s0) * c), scalars=[1e-06])
return [v3[0]]""",
    )


def test_a_repeated_add_is_done_once():
    assert_expected_inline(
        rewritten(lambda x, r, w: (rms(x + r, w), r + x), *row_inputs(8, 64)),
        """\
v0: bfloat16[8, 64]
v1: bfloat16[8, 64]
v2: bfloat16[64]
v3 = _rows([v0, v1, v2], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), scalars=[1e-06])
return [v3[0], v3[1]]""",
    )


def test_plain_norm_with_an_offset_weight():
    def gemma(x, w):
        return (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).type_as(x)

    assert_expected_inline(
        rewritten(gemma, rand(8, 64), rand(64)),
        """\
v0: bfloat16[8, 64]
v1: bfloat16[64]
v2 = _rows([v0, v1], text=bfloat16 (norm(a, s0) * (b + s1)), scalars=[1e-06, 1.0])
return [v2[0]]""",
    )


def test_layer_norm_with_a_scaled_branch():
    def block(x, r, w, b):
        h = r + x * 0.25
        return F.layer_norm(h, (64,), w, b), h

    assert_expected_inline(
        rewritten(block, *row_inputs(8, 64), rand(64)),
        """\
v0: bfloat16[8, 64]
v1: bfloat16[8, 64]
v2: bfloat16[64]
v3: bfloat16[64]
v4 = _rows([v1, v0, v2, v3], text=bfloat16 ((layer_norm((a + (b * s0)), s1) * c) + d); bfloat16 (a + (b * s0)), scalars=[0.25, 1e-05])
return [v4[0], v4[1]]""",
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older Inductor removes the narrowing between the sites")
def test_a_stream_added_in_fp32_is_stored_narrow_between_sites():
    def vllm(x, r, w):
        h = x.float() + r.float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w, h.to(x.dtype)

    def two_sites(x, r, w, projection):
        y, r = vllm(x, r, w)
        return vllm(y @ projection, r, w)

    assert_expected_inline(
        rewritten(two_sites, *row_inputs(8, 64), rand(64, 64), next_gemm=False, gemm_norm=False),
        """\
v0: bfloat16[8, 64]
v1: bfloat16[8, 64]
v2: bfloat16[64]
v3: bfloat16[64, 64]
v4 = _rows([v0, v1, v2], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), scalars=[1e-06])
v5 = mm(v4[0], v3)
v6 = _rows([v5, v4[1], v2], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), scalars=[1e-06])
return [v6[0], v6[1]]""",
    )


def test_autocast_stores_the_narrow_output_once():
    def block(x, r, w, q, k):
        with torch.autocast("cpu", torch.bfloat16):
            y, h = add_rms(x, r, w)
            return y @ q, y @ k, h

    _, r, w = row_inputs(8, 64, dtype=torch.float32)
    assert_expected_inline(
        listing(trace(block, rand(8, 64), r, w, rand(64, 16), rand(64, 16), next_gemm=False).graphs[0]),
        """\
v0: bfloat16[8, 64]
v1: float32[8, 64]
v2: float32[64]
v3: bfloat16[64, 16]
v4: bfloat16[64, 16]
v5 = _rows([v0, v1, v2], text=bfloat16 (norm((a + b), s0) * c); float32 (a + b), scalars=[1e-06])
v6 = mm(v5[0], v3)
v7 = mm(v5[0], v4)
return [v6, v7, v5[1]]""",
    )


def test_a_reshape_between_the_add_and_the_norm():
    def flattened(x, r, w):
        h = x + r
        return rms(h.view(-1, 64), w), h

    assert_expected_inline(
        rewritten(flattened, *row_inputs(2, 8, 64)),
        """\
v0: bfloat16[2, 8, 64]
v1: bfloat16[2, 8, 64]
v2: bfloat16[64]
v3 = reshape(v0, [-1, 64])
v4 = reshape(v1, [-1, 64])
v5 = _rows([v3, v4, v2], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), scalars=[1e-06])
v6 = reshape(v5[1], [2, 8, 64])
return [v5[0], v6]""",
    )


def test_dynamic_floats_reach_the_op_as_tensors():
    def block(x, r, w, scale, eps):
        return rms(r + scale * x, w, eps)

    graph = checked(block, *row_inputs(8, 64), 0.25, 0.5, dynamic=True).graphs[0]
    (fused,) = graph.find_nodes(op="call_function", target=torch.ops.fused_norm._rows.default)
    assert [factor.op for factor in fused.kwargs["factors"]] == ["placeholder", "placeholder"]


def test_the_mean_of_a_row_with_an_infinity_is_infinite():
    def fn(x, r):
        h = x + r
        mean = h.mean(-1, keepdim=True)
        return (h - mean) * torch.rsqrt((h - mean).square().mean(-1, keepdim=True) + 1e-5), h, mean

    x, r, _ = row_inputs(4, 96, dtype=torch.float32)
    x[1, 0], x[2, -1] = torch.inf, -torch.inf
    run = trace(fn, x, r)
    assert run.count("add") == 1
    torch.testing.assert_close(run.output, fn(x, r), equal_nan=True)


def test_a_training_forward_saves_the_kernels_statistics():
    def block(x, r, w):
        h = x + r
        return F.layer_norm(h, (64,), w), h

    with torch.enable_grad():
        run = trace(block, *(t.requires_grad_() for t in row_inputs(8, 64, dtype=torch.float32)))
    assert_expected_inline(
        listing(run.graphs[0]),
        """\
v0: float32[8, 64]
v1: float32[8, 64]
v2: float32[64]
v3 = _rows([v0, v1, v2], text=float32 round((a + b)); float32 (layer_norm(round((a + b)), s0) * c); float32 rstd(layer_norm(round((a + b)), s0)); float32 mean(layer_norm(round((a + b)), s0)), scalars=[1e-05])
return [v3[1], v3[0], v2, v3[0], v3[2], v3[3]]""",
    )


def test_a_declined_norm_keeps_its_nodes():
    def gated(x, r, w):
        return rms(x + r, w).atan()

    args = row_inputs(8, 64)
    declined, untouched = trace(gated, *args), trace(gated, *args, emulate=None)
    assert not declined.site.fused
    assert listing(declined.graphs[0]) == listing(untouched.graphs[0])
