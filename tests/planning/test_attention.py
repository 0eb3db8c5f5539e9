"""Attention over a cache, however it is spelled, and what only resembles it."""

import math

import pytest
import torch
import torch.nn.functional as F
from decoders import in_complex_numbers, interleaved, language_model, merged_block, merged_inputs, steps
from helpers import assert_contract, in_float64, interpreting_backend, listing, rand, tokens, trace
from torch.nn.attention import SDPBackend, sdpa_kernel

import fused_norm
from fused_norm.ops.attention import attention

WHOLE = {"rope", "cache", "attention"}


def attentions(sites):
    return [site for site in sites if site.kind == "attention"]


def checked(fn, *args, **options):
    """With the arguments as it leaves them."""

    def on_copies(run, inputs):
        copies = [each.clone() for each in inputs]
        return run(*copies), [each for each in copies if each.dtype == args[0].dtype or inputs is not args]

    eager, written = on_copies(fn, args)
    truth, exact = on_copies(fn, in_float64(args))
    run, ours = on_copies(lambda *copies: trace(fn, *copies, **options), args)
    exact = [each for each, given in zip(exact, args, strict=True) if given.dtype == args[0].dtype]
    assert_contract((run.output, ours), (eager, written), (truth, exact))
    return run


def checked_steps(model, batch=3, count=3, **options):
    ids, graphs, wide = tokens(batch, 12 + count * options.get("tokens", 1)), [], in_float64(model)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        step = torch.compile(model, backend=interpreting_backend(graphs), fullgraph=True)
        ours = steps(model, step, ids, 12, **options)
    assert_contract(ours, steps(model, model, ids, 12, **options), steps(wide, wide, ids, 12, **options))
    return report.sites, graphs


MODELS = {
    "llama": ("llama", {}),
    "norms of heads": ("qwen3", {"head_dim": 128}),
    "biases": ("qwen2", {}),
    "one head of keys": ("gemma3_text", {"num_key_value_heads": 1, "head_dim": 256, "sliding_window": 64}),
    "soft cap": ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 2.0, "sliding_window": 64}),
    "merged, partly rotated": ("phi3", {"head_dim": 32, "partial_rotary_factor": 0.5, "num_key_value_heads": 4}),
    "norm of all heads": ("olmo2", {"head_dim": 32}),
}


@pytest.mark.parametrize(
    ("name", "is_static"), [*((name, True) for name in MODELS), ("llama", False), ("soft cap", False)]
)
def test_a_step_of_a_model_has_one_op_for_each_attention(name, is_static):
    family, sizes = MODELS[name]
    sites, graphs = checked_steps(language_model(family, device="cpu", **sizes), is_static=is_static)
    assert {(site.reason, *sorted(site.absorbed)) for site in attentions(sites)} == {(None, *sorted(WHOLE))}
    assert all(site.fused for site in sites if site.module.endswith(("q_norm", "k_norm")) and family != "olmo2")
    assert not any(step in listing(graph) for graph in graphs for step in ("index_put", "= sum(", "scaled_dot"))


@pytest.mark.parametrize(("count", "is_static"), [(3, True), (8, False)])
def test_several_new_tokens(count, is_static):
    sites, _ = checked_steps(language_model("qwen3", device="cpu"), count=2, tokens=count, is_static=is_static)
    assert [site.absorbed for site in attentions(sites)] == [WHOLE] * (2 if is_static else 4)


@pytest.mark.parametrize("is_static", [True, False])
def test_a_window_that_has_begun_to_slide(is_static):
    sites, _ = checked_steps(language_model("mistral", device="cpu", sliding_window=13), is_static=is_static)
    assert {site.fused for site in attentions(sites)} == {True}


def test_the_mask_and_the_counters_are_worked_on_once():
    _, (graph,) = checked_steps(language_model("llama", device="cpu", num_hidden_layers=3), count=1)
    calls = graph.find_nodes(op="call_function", target=attention)
    assert len({tuple(call.args[4]) for call in calls}) == 1 and listing(graph).count("_foreach_add") == 1
    assert [call.kwargs.get("mask_is_settled", False) for call in calls] == [False, True, True]


def in_fp32(q, keys, values, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, keys, values, mask)


def by_hand(q, keys, values, mask):
    return (q @ keys.mT / 8).masked_fill(~mask, -math.inf).softmax(-1) @ values


def summed(a, b):
    """As Inductor spells a product under coordinate descent."""
    wide = torch.promote_types(a.dtype, torch.float32)
    first, second = (each.flatten(0, 1).to(wide) for each in (a, b))
    return (first.unsqueeze(-1) * second.unsqueeze(1)).sum(2).to(a.dtype).view(*a.shape[:-1], -1)


def as_sums(q, keys, values, mask):
    return summed((summed(q, keys.mT) * 0.125 + torch.where(mask, 0.0, -1e9).to(q.dtype)).softmax(-1), values)


@pytest.mark.parametrize(
    ("rotate", "attend", "count"),
    [
        (interleaved, F.scaled_dot_product_attention, 1),
        (in_complex_numbers, F.scaled_dot_product_attention, 4),
        (interleaved, in_fp32, 2),
        (interleaved, by_hand, 8),
        (in_complex_numbers, as_sums, 1),
    ],
)
@pytest.mark.parametrize("dynamic", [False, None])
def test_a_merged_projection_and_a_cache_written_by_index(rotate, attend, count, dynamic):
    inputs = merged_inputs(count)
    (site,) = attentions(checked(merged_block(rotate, attend), *inputs, dynamic=dynamic is None and count == 1).sites)
    assert (site.fused, site.absorbed, site.reason) == (True, WHOLE, None)


def test_a_prompt_has_its_rope_and_its_write_in_one_op_and_no_repeated_heads():
    run = checked(merged_block(interleaved), *merged_inputs(20))
    assert {"rope", "cache"} <= run.site.absorbed
    assert not attentions(run.sites) and not any(step in listing(run.graphs[0]) for step in ("index_put", "expand"))


@pytest.mark.parametrize(("family", "is_static"), [("llama", False), ("llama", True), ("qwen3", True)])
def test_the_prompt_of_a_model(family, is_static):
    sites, graphs = checked_steps(language_model(family, device="cpu"), count=1, tokens=20, is_static=is_static)
    assert sum("cache" in site.absorbed for site in sites) == 2 * is_static
    assert all(site.fused for site in sites) and "[3, 2, 2," not in listing(graphs[0])
    assert listing(graphs[0]).count("= where(") == 1


def heads(count=1, length=30, width=64, dtype=torch.bfloat16):
    return [rand(3, 4, each, width, dtype=dtype) for each in (count, length, length)]


def with_bias(q, keys, values, bias):
    return F.scaled_dot_product_attention(q, keys, values, bias)


@pytest.mark.parametrize("attend", [with_bias, in_fp32, lambda q, k, v, bias: (q @ k.mT / 8 + bias).softmax(-1) @ v])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.bfloat16).min, -30.0])
def test_a_bias_with_holes_and_a_row_that_is_all_ruled_out(attend, fill):
    bias = rand(3, 4, 2, 30)
    bias[0, :, :, :17], bias[1, :, 0, 5:9], bias[1, 2:, :, 20:], bias[2, 1, 1] = fill, fill, fill, fill
    inputs = *heads(2), bias
    run, expected = trace(attend, *inputs, inductor={"pattern_matcher": False}), attend(*inputs)
    assert run.site.fused
    torch.testing.assert_close(run.output, expected, atol=0.06, rtol=0.05, equal_nan=True)


def test_a_transposed_mask():
    def run(q, keys, values, allowed):
        return with_bias(q, keys, values, allowed.T[:, None, None])

    assert checked(run, *heads(), torch.rand(30, 3) < 0.6).site.fused


def test_a_filled_score_hides_a_key_of_nan():
    (q, keys, values), allowed = heads(), torch.arange(30) != 7
    keys[:, :, 7] = math.nan
    run = trace(by_hand, q, keys, values, allowed, inductor={"pattern_matcher": False})
    assert run.site.fused
    torch.testing.assert_close(run.output, by_hand(q, keys, values, allowed), atol=0.03, rtol=0.03)


def test_a_dynamic_graph_that_starts_with_a_short_prompt_fuses_as_for_a_long_one():
    run = checked(merged_block(interleaved), *merged_inputs(5), dynamic=True)
    (site,) = attentions(run.sites)
    assert (site.fused, site.absorbed, site.code) == (False, {"rope", "cache"}, "dynamic-size")


def test_a_cache_that_something_else_reads_is_written_by_inductor():
    def run(q, keys, values, k, v, positions):
        before = keys.sum(2)
        keys[:, :, positions], values[:, :, positions] = k, v
        return F.scaled_dot_product_attention(q, keys, values), before

    site = checked(run, *heads(), rand(3, 4, 1, 64), rand(3, 4, 1, 64), torch.tensor([-2])).site
    assert (site.fused, site.absorbed, site.code) == (True, {"attention"}, "layout")


def test_each_sequence_may_write_at_a_position_of_its_own():
    def run(q, keys, values, k, v, positions):
        keys[torch.arange(3), :, positions], values[torch.arange(3), :, positions] = k, v
        return with_bias(q, keys, values, (torch.arange(30) <= positions[:, None])[:, None, None])

    assert checked(run, *heads(), rand(3, 4, 64), rand(3, 4, 64), torch.tensor([4, 29, 11])).site.fused


def scored(change, finish=lambda weights, values: weights @ values):
    return lambda q, keys, values: finish(change(q @ keys.mT).softmax(-1), values)


def bias_for(scores):
    return torch.arange(scores.shape[-1]).to(scores.dtype).sin()


DECLINED = {
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), heads(3), "is_causal"),
    "fp32": (F.scaled_dot_product_attention, heads(dtype=torch.float32), "float16"),
    "odd width": (F.scaled_dot_product_attention, heads(width=72), "72 wide"),
    "narrow values": (F.scaled_dot_product_attention, [*heads()[:2], heads(width=32)[2]], "widths"),
    "mask before the cap": (scored(lambda s: (s / 8 + bias_for(s)).tanh()), heads(), "not a product"),
    "two masks": (scored(lambda s: s / 8 + bias_for(s) + bias_for(s).flip(0)), heads(), "not a product"),
    "scaled mask": (scored(lambda s: torch.add(s / 8, bias_for(s), alpha=2)), heads(), "not a product"),
    "small fill": (scored(lambda s: (s / 8).masked_fill(bias_for(s) > 0, -1.0)), heads(), "not a product"),
    "sinks": (scored(lambda s: F.pad(s / 8, (0, 1)), lambda w, v: w[..., :-1] @ v), heads(), "sinks"),
    "weights returned": (scored(lambda s: s / 8 + bias_for(s), lambda w, v: (w @ v, w)), heads(), "intermediate"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_what_the_kernel_lacks_stays_with_pytorch_for_a_reason(name):
    fn, inputs, words = DECLINED[name]
    run = trace(fn, *inputs, inductor={"pattern_matcher": False})
    assert not run.site.fused and words in run.site.reason
    torch.testing.assert_close(run.output, fn(*inputs), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("setting", "code"), [({"attention": False}, "setting"), ({"batch_invariant": True}, "batch-invariant")]
)
def test_settings_that_keep_it_with_pytorch(setting, code):
    assert trace(F.scaled_dot_product_attention, *heads(), **setting).site.code == code


def test_heads_that_take_turns_are_no_group():
    def run(q, keys, values):
        return F.scaled_dot_product_attention(q, *(each[:, :2].repeat(1, 2, 1, 1) for each in (keys, values)))

    assert checked(run, *heads()).site.fused


@pytest.fixture
def products_as_sums(monkeypatch):
    """As Inductor decomposes them on a GPU under coordinate descent."""

    def mm(a, b):
        return (a.float().unsqueeze(2) * b.float().unsqueeze(0)).sum(1).to(a.dtype)

    table = torch._inductor.decomposition.select_decomp_table()
    monkeypatch.setitem(table, torch.ops.aten.mm.default, mm)


@pytest.mark.usefixtures("products_as_sums")
def test_a_product_of_one_row_that_inductor_spelled_as_a_sum_is_ours_or_a_sum_again():
    def run(x, gamma, first, second):
        y = F.rms_norm(x, (128,), gamma, 1e-6)
        return F.silu(F.linear(y, first)), F.linear(x, second)

    run = checked(run, rand(1, 1, 128), rand(128), rand(256, 128), rand(64, 128))
    steps = listing(run.graphs[0])
    assert "next_gemm" in run.site.absorbed and (steps.count("= sum("), steps.count("= mm(")) == (1, 0)


@pytest.mark.usefixtures("products_as_sums")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_product_whose_weight_the_model_casts_keeps_its_precision(dtype):
    def run(x, gamma, weight):
        return F.rms_norm(x, (128,), gamma, 1e-6) @ weight.T.to(x.dtype)

    checked(run, rand(1, 128, dtype=dtype), rand(128, dtype=dtype), rand(256, 128))
