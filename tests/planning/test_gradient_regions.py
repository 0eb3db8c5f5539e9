"""The work around a norm's backward, and after a backward's products."""

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, rand, rms, static_and_some_dynamic, weight
from training_cases import calls, checked, program_of, sums_left

from fused_norm.ops.gemm.call import gemm
from fused_norm.ops.norm_rope import norm_rope
from fused_norm.ops.placing import cat_in_place

aten = torch.ops.aten
ROWS = 3, 40


def layer_scale(a, w, bias, r, scale, gamma, beta, out):
    h = r + F.linear(a, w, bias) * scale
    return F.linear(F.layer_norm(h, gamma.shape, gamma, beta), out), h


def ada_ln(a, w, r, modulation, out):
    gate, scale, shift = modulation[:, None].chunk(3, -1)
    h = r + gate * F.linear(a, w)
    return F.linear(F.layer_norm(h, (64,)) * (1 + scale) + shift, out), h


def olmo2(a, w, gamma, r, q, k):
    h = r + rms(F.linear(a, w), gamma)
    return F.linear(h, q), F.linear(h, k), h


def gated(a, w, z, gamma, out):
    return F.linear(rms(F.linear(a, w), gamma) * F.silu(z), out)


def masked(a, w, bias, mask, r, gamma, out):
    y, h = add_rms(F.linear(a, w, bias) * mask * 1.25, r, gamma)
    return F.linear(y, out), h


def rows():
    return rand(*ROWS, 64)


def square():
    return weight(64, 64)


def vector():
    return 1 + rand(64) / 4


REGIONS = {
    "LayerScale and a bias": (layer_scale, lambda: (rows(), square(), vector(), rows(), *(vector() for _ in range(3)), square()), 4),
    "adaLN": (ada_ln, lambda: (rows(), square(), rows(), rand(3, 192), square()), 3),
    "OLMo2": (olmo2, lambda: (rows(), square(), vector(), rows(), square(), square()), 1),
    "a gate": (gated, lambda: (rows(), square(), rows(), vector(), square()), 1),
    "a mask": (masked, lambda: (rows(), square(), vector(), rows() > 0, rows(), vector(), square()), 2),
}  # fmt: skip


@pytest.mark.parametrize(("name", "dynamic"), static_and_some_dynamic(REGIONS, every=1))
@pytest.mark.every_case
def test_one_op_leaves_inductor_no_pass_over_the_rows(name, dynamic):
    fn, inputs, totals = REGIONS[name]
    run, (node,) = checked(fn, *inputs(), dynamic=dynamic)
    assert len(program_of(node).totals) == totals and not sums_left(run)
    steps = (each for each in run.graphs[-1].nodes if torch.Tag.pointwise in getattr(each.target, "tags", ()))
    assert not [each for each in steps if each.meta["val"].shape[:2] == ROWS]


def test_samples_of_a_few_tokens_are_left_to_inductor():
    run, nodes = checked(ada_ln, rand(9, 4, 64), square(), rand(9, 4, 64), rand(9, 192), square())
    assert not nodes and "change every few rows" in run.site.reason


def test_no_rows_give_totals_of_zero():
    x, gamma = rand(0, 64).requires_grad_(), vector().requires_grad_()
    checked(add_rms, x, x, gamma)


def halves(h, gamma, merged, down):
    gate, up = F.linear(rms(h, gamma), merged).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def halves_inputs():
    return rows(), vector(), weight(384, 64), weight(64, 192)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.every_case
def test_an_activation_on_the_halves_of_one_product(dynamic):
    run, _ = checked(halves, *halves_inputs(), force=True, dynamic=dynamic)
    forward, backward = calls(run.graphs, gemm)
    assert len(program_of(forward).stores) == 3 and len(program_of(backward).stores) == 2
    assert len(calls(run.graphs, cat_in_place)) == (not dynamic)


def test_halves_that_are_returned_stay_views_of_one_tensor():
    def fn(h, gamma, merged):
        gate, up = F.linear(rms(h, gamma), merged).chunk(2, -1)
        return F.silu(gate) * up, gate, up

    run, _ = checked(fn, rows(), vector(), weight(384, 64), force=True)
    assert run.output[1].untyped_storage().data_ptr() == run.output[2].untyped_storage().data_ptr()


def test_an_activations_backward_beside_its_bias_gradient():
    def fn(h, gamma, up, bias, down):
        return F.linear(F.gelu(F.linear(rms(h, gamma), up, bias)), down)

    run, _ = checked(fn, rand(2, 16, 64), vector(), weight(256, 64), rand(256), weight(64, 256))
    assert "gelu_backward" in (step.op for step in program_of(calls(run.graphs, gemm)[-1]).steps)


def turned(x, cos, sin, columns, interleaved):
    x, rest = x[..., :columns], x[..., columns:]
    pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    partners = (
        torch.stack([-pairs[1], pairs[0]], -1).flatten(-2) if interleaved else torch.cat([-pairs[1], pairs[0]], -1)
    )
    return torch.cat([x * cos + partners * sin, rest], -1) if rest.numel() else x * cos + partners * sin


@pytest.mark.parametrize(
    ("has_norms", "columns", "interleaved", "dynamic"),
    [
        (False, 32, False, False),
        (True, 32, False, False),
        (True, 32, False, True),
        (False, 16, False, False),
        (False, 32, True, False),
    ],
)
def test_rope_and_the_norms_of_heads(has_norms, columns, interleaved, dynamic):
    """The tables differ between the two of a pair, so that a swap would show."""

    def fn(h, gamma, wq, wk, wv, q_gamma, k_gamma, cos, sin):
        y = rms(h, gamma)
        q, k, v = (F.linear(y, w).unflatten(-1, (-1, 32)) for w in (wq, wk, wv))
        q, k = (rms(q, q_gamma), rms(k, k_gamma)) if has_norms else (q, k)
        q, k = (turned(each.transpose(1, 2), cos, sin, columns, interleaved) for each in (q, k))
        return F.scaled_dot_product_attention(q, k, v.transpose(1, 2), is_causal=True)

    inputs = (
        rows(),
        vector(),
        square(),
        square(),
        square(),
        *(1 + rand(32) / 4 for _ in "qk"),
        rand(40, columns),
        rand(40, columns),
    )
    run, nodes = checked(fn, *inputs, frozen=(7, 8) if has_norms else (5, 6, 7, 8), dynamic=dynamic)
    assert [len(calls([graph], norm_rope)) for graph in run.graphs] == [1, 2]
    assert len(nodes) == 1 + 2 * has_norms and not calls(run.graphs[1:], aten.slice_scatter.default)
