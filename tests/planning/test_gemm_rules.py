"""What the GEMM rules take and what they leave, with the rewritten graph interpreted on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import (
    add_rms,
    assert_contract,
    block_inputs,
    checked,
    decoder,
    error,
    in_float64,
    interpreting_backend,
    listing,
    mlp_block,
    padded_block,
    rand,
    rms,
    static_and_some_dynamic,
    tokens,
    trace,
    weight,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_norm
from fused_norm.ops.gemm.tilings import from_numbers
from fused_norm.program.ir import Program

CHAIN = {"gemm", "add", "next_gemm"}
WHOLE = CHAIN | {"activation"}


def forced(fn, *args, **options):
    return checked(fn, *args, force=True, **options)


def calls(run, name):
    return [node for node in run.graphs[0].nodes if name in str(node.target)]


def next_gemms(run):
    return [node for node in calls(run, "_gemm") if not Program.from_text(node.kwargs["text"]).norms]


def is_deferred(run):
    return any(node.kwargs.get("defers") for node in calls(run, "_gemm"))


def test_a_block_becomes_two_ops():
    assert_expected_inline(
        listing(forced(mlp_block, *block_inputs(2, 20)).graphs[0]),
        """\
v0: bfloat16[2, 20, 64]
v1: bfloat16[128, 64]
v2: bfloat16[2, 20, 128]
v3: bfloat16[128]
v4: bfloat16[192, 128]
v5: bfloat16[192, 128]
v6 = permute(v1, [1, 0])
v7 = _gemm(v0, [v6], [], [v2, v3], text=bfloat16 (norm((a + b), s0) * c); bfloat16 (a + b), defers=True, scalars=[1e-06], tilings=[0, 0, 64, 1, 64, 0])
v8 = permute(v4, [1, 0])
v9 = permute(v5, [1, 0])
v10 = _gemm(v7[0], [v8, v9], [], [], text=bfloat16 (b * silu(a)), products=2, tilings=[0, 2, 128, 2, 64, 0], partials=v7[2], eps=1e-06)
return [v10[0], v7[1]]""",
    )


FIRST_SIDES = {
    "linear": (lambda a, w, b, r: F.linear(a, w), {"gemm"}),
    "bias": (lambda a, w, b, r: F.linear(a, w, b), {"gemm"}),
    "bias added apart": (lambda a, w, b, r: b + a @ w.T + r, {"gemm", "add"}),
    "scalar": (lambda a, w, b, r: F.linear(a, w, b) * 0.3, {"gemm"}),
    "scalar without bias": (lambda a, w, b, r: F.linear(a, w) / 3, {"gemm"}),
    "scalar then bias": (lambda a, w, b, r: F.linear(a, w) * 3 + b, {"gemm", "add"}),
    "residual first": (lambda a, w, b, r: r + F.linear(a, w, b), {"gemm", "add"}),
    "scaled branch": (lambda a, w, b, r: r + F.linear(a, w, b) * 0.22, {"gemm", "add"}),
    "subtracted": (lambda a, w, b, r: r - F.linear(a, w), {"gemm", "add"}),
    "by columns": (lambda a, w, b, r: a @ w.reshape(64, 128) + r, {"gemm", "add"}),
    "flattened": (lambda a, w, b, r: (F.linear(a, w) + r).flatten(0, 1), {"gemm", "add"}),
    "addmm": (lambda a, w, b, r: torch.addmm(r[0], a[0], w.T, beta=0.5, alpha=2), {"gemm"}),
    "strided residual": (lambda a, w, b, r: F.linear(a[0, :10], w) + r[0, ::2], {"gemm", "add"}),
    "scaled residual": (lambda a, w, b, r: F.linear(a, w) + r * 2, {"gemm", "add"}),
    "own residual": (lambda a, w, b, r: (x := F.linear(a, w)) + x, {"gemm", "add"}),
}


@pytest.mark.parametrize("projected", [False, True])
@pytest.mark.parametrize("name", FIRST_SIDES)
def test_first_sides(name, projected):
    first, absorbed = FIRST_SIDES[name]

    def site(a, w, b, r, gamma, w2):
        h = first(a, w, b, r)
        return F.linear(rms(h, gamma), w2) if projected else rms(h, gamma), h

    run = forced(site, rand(2, 20, 64), weight(128, 64), rand(128), rand(2, 20, 128), rand(128), weight(72, 128))
    assert run.site.absorbed == absorbed | ({"next_gemm"} if projected else set())


def test_a_zero_beta_ignores_a_nan():
    def site(a, w, r, gamma):
        return rms(torch.addmm(r, a, w.T, beta=0), gamma)

    run = forced(site, rand(20, 64), weight(128, 64), rand(20, 128) * torch.nan, rand(128))
    assert run.site.absorbed == {"gemm"}


def halves(y, w, b, gate_first):
    first, second = F.linear(y, torch.cat(w), torch.cat([b, -b])).chunk(2, -1)
    return F.silu(first) * second if gate_first else first * F.gelu(second)


SECOND_SIDES = {
    "q, k, v": (lambda y, w, b: [F.linear(y, each) for each in (w[0], w[1][:64], w[1][64:72])], CHAIN, 1),
    "five": (lambda y, w, b: [F.linear(y, w[0][: 8 * count]) for count in range(1, 6)], CHAIN, 2),
    "one bias of two": (lambda y, w, b: [F.linear(y, w[0], b), F.linear(y, w[1])], CHAIN, 2),
    "two layouts": (lambda y, w, b: [F.linear(y, w[0]), y @ w[1].reshape(128, 96)], CHAIN, 2),
    "gelu": (lambda y, w, b: F.gelu(F.linear(y, w[0], b)), WHOLE, 1),
    "bias added apart": (lambda y, w, b: F.silu(y @ w[0].T + b), WHOLE, 1),
    "up first": (lambda y, w, b: F.linear(y, w[1], b) * F.gelu(F.linear(y, w[0], b), approximate="tanh"), WHOLE, 1),
    "merged": (lambda y, w, b: halves(y, w, b, gate_first=True), WHOLE, 1),
    "merged, gate last": (lambda y, w, b: halves(y, w, b, gate_first=False), WHOLE, 1),
    "sliced": (lambda y, w, b: F.silu((x := F.linear(y, w[0]))[..., :48]) * x[..., 48:], WHOLE, 1),
    "interleaved": (lambda y, w, b: F.silu((x := F.linear(y, w[0]))[..., ::2]) * x[..., 1::2], CHAIN, 1),
    "sliced rows": (lambda y, w, b: F.silu((x := F.linear(y, w[0]))[:1]) * x[1:], CHAIN, 1),
    "gate kept": (lambda y, w, b: (F.silu(x := F.linear(y, w[0])) * F.linear(y, w[1]), x), WHOLE, 1),
    "up kept": (lambda y, w, b: (F.silu(F.linear(y, w[0])) * (x := F.linear(y, w[1])), x), WHOLE, 1),
    "gate read": (lambda y, w, b: (F.silu(x := F.linear(y, w[0])) * F.linear(y, w[1]), x.cos()), CHAIN, 1),
    "up read": (lambda y, w, b: (F.silu(F.linear(y, w[0])) * (x := F.linear(y, w[1])), x.cos()), CHAIN, 1),
    "relu": (lambda y, w, b: F.relu(F.linear(y, w[0])), WHOLE, 1),
    "squared relu": (lambda y, w, b: F.relu(F.linear(y, w[0], b)).square(), WHOLE, 1),
    "gated relu": (lambda y, w, b: F.relu(F.linear(y, w[0])) * F.linear(y, w[1]), WHOLE, 1),
    "two sums of products": (lambda y, w, b: 0.3 * F.linear(y, w[0]) - b * F.linear(y, w[1]), CHAIN, 1),
    "three products": (lambda y, w, b: F.linear(y, w[0]) * F.linear(y, w[1]) * F.linear(y, -w[0]), CHAIN, 1),
    "scaled queries": (lambda y, w, b: [F.linear(y, w[0], b) * 0.125, F.linear(y, w[1], b)], CHAIN, 2),
    "capped logits": (
        lambda y, w, b: ((F.linear(y, w[0]) / 3).tanh() * 3).to(torch.promote_types(y.dtype, torch.float32)),
        WHOLE,
        1,
    ),
    "activated heads": (lambda y, w, b: F.linear(y, w[0]).unflatten(-1, (3, 32)).sigmoid(), WHOLE, 1),
    "clamped halves": (lambda y, w, b: (x := F.linear(y, w[0]))[..., :48].clamp(max=1) * (x[..., 48:] + 1), WHOLE, 1),
}


@pytest.mark.parametrize(("name", "dynamic"), static_and_some_dynamic(SECOND_SIDES))
def test_second_sides(name, dynamic):
    second, absorbed, launches = SECOND_SIDES[name]

    def site(a, w, r, gamma, w_gate, w_up, b):
        return second(add_rms(F.linear(a, w), r, gamma)[0], (w_gate, w_up), b)

    run = forced(site, *block_inputs(2, 20, hidden=96), rand(96), dynamic=dynamic)
    assert (run.site.absorbed, len(next_gemms(run))) == (absorbed, launches)
    assert is_deferred(run) and not calls(run, "mm.default")[launches + 1 :]


STATISTICS = {
    "sum": lambda h: torch.rsqrt(h.float().square().sum(-1) * 0.37 + 0.5),
    "kept dimension": lambda h: (h.float().pow(2).mean(-1, keepdim=True) + 1e-6) ** -0.5,
    "reciprocal": lambda h: torch.sqrt((h * h).float().sum(-1) + 1).reciprocal(),
    "floor": lambda h: torch.rsqrt(h.float().square().mean(-1).clamp_min(2.0)),
    "narrow": lambda h: torch.rsqrt(h.square().mean(-1) + 1e-3),
}


@pytest.mark.parametrize("keeps_sum", [False, True])
@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_with_no_norm(name, keeps_sum):
    def site(a, w, r):
        h = F.linear(a, w) + r
        return STATISTICS[name](h), *[h] * keeps_sum

    run = forced(site, rand(4, 50, 64), weight(520, 64), rand(4, 50, 520))
    assert (run.site.kind, run.site.absorbed) == ("statistic", {"gemm", "add"})
    assert not calls(run, "aten.sum") and not calls(run, "aten.mean")


def test_a_statistic_with_no_gemm_stays_a_near_miss():
    site = forced(STATISTICS["sum"], rand(20, 64)).site
    assert (site.kind, site.fused) == ("near_miss", False)


def test_rstd_for_another_reader_comes_from_the_final_reduce():
    def site(a, w, r, gamma, w2, _):
        h = (F.linear(a, w) + r).float()
        rstd = torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
        return F.linear((h * rstd).to(a.dtype) * gamma, w2), rstd

    run = forced(site, *block_inputs(200))
    assert run.site.absorbed == CHAIN and "rstd" in next_gemms(run)[0].kwargs


def test_autocast_projections_of_a_stored_norm_share_a_launch():
    def block(x, r, w, q, k):
        with torch.autocast("cpu", torch.bfloat16):
            y, h = add_rms(x, r, w)
            return y @ q, y @ k, h

    run = forced(block, *(rand(*shape, dtype=torch.float32) for shape in [(8, 64), (8, 64), (64,), (64, 16), (64, 16)]))
    assert run.site.fused and len(next_gemms(run)) == 1


@pytest.mark.parametrize("rows", [1, 64, 65, 3000])
def test_batch_invariance_decides_alike_for_every_row_count_and_never_splits_the_depth(rows):
    run = checked(mlp_block, *block_inputs(rows, depth=512), batch_invariant=True)
    assert run.site.absorbed == WHOLE and "batch_invariant" in run.site.reason
    for call in calls(run, "_gemm"):
        (route,) = from_numbers(call.kwargs["tilings"])
        assert not call.kwargs.get("defers") and (route.config.cluster == 1 or not route.config.is_skinny)


def test_too_many_partials_to_fold():
    run = forced(mlp_block, *block_inputs(70, depth=8, width=8448, hidden=64))
    assert run.site.absorbed == WHOLE and "rstd" in next_gemms(run)[0].kwargs


def test_an_output_that_a_router_reads_is_stored_once():
    def site(a, w, r, gamma, w_gate, w_up):
        y, h = add_rms(F.linear(a, w), r, gamma)
        return F.silu(F.linear(y, w_gate)) * F.linear(y, w_up), y.float() @ w_up[:4].float().T, h

    run = forced(site, *block_inputs(20))
    assert run.site.absorbed == WHOLE and "has to be stored" in run.site.reason and not is_deferred(run)


@pytest.mark.parametrize(("kept", "absorbed"), [(slice(-3), WHOLE), (slice(3, None), {"add"})])
def test_padded_rows_are_seen_through_only_if_they_are_cut_off_again(kept, absorbed):
    run = forced(lambda *args: padded_block(*args, kept), *block_inputs(21))
    assert run.site.absorbed == absorbed and bool(calls(run, "constant_pad_nd")) == (absorbed != WHOLE)


def test_only_the_second_side():
    run = forced(lambda a, w, r, gamma, w_gate, w_up: F.silu(F.linear(rms(r, gamma), w_gate)), *block_inputs(20))
    assert run.site.absorbed == {"next_gemm", "activation"}


def test_layer_norm_takes_both_sides_apart():
    def site(a, w, r, gamma, w2, _):
        return F.gelu(F.linear(F.layer_norm(F.linear(a, w) + r, [128], gamma, gamma), w2))

    run = forced(site, *block_inputs(20))
    assert run.site.absorbed == WHOLE and not is_deferred(run)


def test_an_fp32_stream_under_autocast():
    def site(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return mlp_block(*args)

    run = forced(site, *block_inputs(2, 20, dtype=torch.float32))
    assert run.site.absorbed == WHOLE and is_deferred(run) and run.output[1].dtype == torch.float32


def test_fp16_does_not_defer_past_gamma():
    a, w, r, gamma, *weights = block_inputs(20, dtype=torch.float16)
    run = forced(mlp_block, a, w, r * 1e4, gamma * 4, *weights)
    assert run.site.absorbed == WHOLE and "could overflow" in run.site.reason and not is_deferred(run)


def test_fp16_defers_where_there_is_no_gamma():
    def site(a, w, r, w2):
        return F.linear(F.rms_norm(h := F.linear(a, w) + r, [128], eps=1e-6), w2), h

    a, w, r, _, w2, _ = block_inputs(20, dtype=torch.float16)
    run = forced(site, a, w, r * 1e4, w2)
    assert is_deferred(run) and "h" in next_gemms(run)[0].kwargs


def reads_product_again(a, w, r, gamma):
    return add_rms(x := F.linear(a, w), r, gamma)[0] * x


def first_side(a, w, r, gamma):
    return add_rms(F.linear(a, w), r, gamma)


GUARDS = {
    "float32": (first_side, lambda: block_inputs(20, dtype=torch.float32)[:4], "GEMM is in float32"),
    "odd depth": (first_side, lambda: block_inputs(20, depth=60)[:4], "multiples of 8"),
    "odd width": (first_side, lambda: block_inputs(20, width=100)[:4], "multiples of 8"),
    "input offset": (lambda a, *rest: first_side(a[:, 4:68], *rest), lambda: (rand(20, 72), *block_inputs(20)[1:4]), "input lacks"),
    "input by columns": (first_side, lambda: (rand(64, 24).T, *block_inputs(24)[1:4]), "input lacks"),
    "repeated input row": (first_side, lambda: (rand(64).expand(20, 64), *block_inputs(20)[1:4]), "input lacks"),
    "weight stride": (first_side, lambda: (rand(20, 64), weight(128, 68)[:, :64], rand(20, 128), rand(128)), "weight lacks"),
    "residual stride": (first_side, lambda: (rand(20, 64), weight(128, 64), rand(20, 132)[:, :128], rand(128)), "not aligned"),
    "product read after the norm": (reads_product_again, lambda: block_inputs(20)[:4], "needed after the norm too"),
}  # fmt: skip


@pytest.mark.parametrize("name", GUARDS)
def test_a_failed_guard_falls_back_to_the_row_kernel(name):
    fn, inputs, reason = GUARDS[name]
    site = forced(fn, *inputs()).site
    assert site.absorbed == {"add"} and reason in site.reason


def test_a_next_gemm_that_fails_a_guard_leaves_the_first_side():
    site = forced(mlp_block, *block_inputs(20, hidden=100)).site
    assert site.absorbed == {"gemm", "add"} and "the next GEMM's weight is 100 x 128" in site.reason


def test_a_weight_made_from_a_sibling_would_be_a_cycle():
    def site(a, w, r, gamma, w_q, w_k):
        y, _ = first_side(a, w, r, gamma)
        q = F.linear(y, w_q)
        return q, F.linear(y, w_k * q[0, 0].sign())

    site = forced(site, *block_inputs(20)).site
    assert site.absorbed == {"gemm", "add"} and "computed from another's output" in site.reason


def test_a_gamma_made_from_the_product_would_be_a_cycle():
    site = forced(lambda a, w: rms(h := F.linear(a, w), h[0].sign()), rand(20, 64), weight(128, 64)).site
    assert "gemm" not in site.absorbed and "is computed from" in site.reason


@pytest.mark.parametrize(
    ("switch", "absorbed"),
    [("gemm_norm", WHOLE - {"gemm"}), ("next_gemm", {"gemm", "add"}), ("add_norm", {"next_gemm", "activation"})],
)
def test_switches(switch, absorbed):
    site = trace(mlp_block, *block_inputs(20), force=True, **{switch: False}).site
    assert site.absorbed == absorbed and f"{switch} is off" in site.reason


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen2", "granite", "gemma3_text", "gpt2"])
def test_models(family):
    extra = {"granite": {"residual_multiplier": 0.22}, "gpt2": {"intermediate_size": None, "head_dim": None}}
    model = decoder(family, **extra.get(family, {}))
    run = forced(model, tokens(2, 16))
    assert run.count("next_gemm", "activation") == 2
    assert run.count("gemm", "add") == (8 if family == "gemma3_text" else 4)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    leading=st.sampled_from([(90,), (3, 30), (2, 1, 45)]),
    sizes=st.tuples(*[st.sampled_from([40, 64, 136, 264])] * 3),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    bias=st.booleans(),
    scale=st.sampled_from([1.0, 0.5, -2.0]),
    wide_stream=st.booleans(),
    activation=st.sampled_from([None, F.silu, F.gelu]),
    returned=st.sets(st.sampled_from("xhy")),
    dynamic=st.booleans(),
)
def test_random_chains_keep_the_contract(
    leading, sizes, dtype, bias, scale, wide_stream, activation, returned, dynamic
):
    def site(a, w, r, gamma, w_gate, w_up, b):
        x = F.linear(a, w, b if bias else None)
        h = r + x * scale
        y = rms(h, gamma).to(a.dtype)
        gate, up = F.linear(y, w_gate), F.linear(y, w_up)
        outputs = [activation(gate) * up] if activation else [gate, up]
        return *outputs, *(each for name, each in zip("xhy", (x, h, y), strict=True) if name in returned)

    depth, width, hidden = sizes
    a, w, r, *rest = block_inputs(*leading, depth=depth, width=width, hidden=hidden, dtype=dtype)
    run = forced(site, a, w, r.float() if wide_stream else r, *rest, rand(width, dtype=dtype), dynamic=dynamic)
    assert "gemm" in run.site.absorbed
    assert ("activation" in run.site.absorbed) == bool(activation)


def test_a_gate_at_a_dynamic_offset_is_not_baked_in():
    def site(a, w, r, gamma, w_merged, _, start):
        x = F.linear(first_side(a, w, r, gamma)[0], w_merged)
        return F.silu(x.narrow(-1, start, 48)) * x[:, 96:144]

    assert forced(site, *block_inputs(20), 40, dynamic=True).site.absorbed == CHAIN


def test_wide_heads_do_not_share_a_launch():
    def site(a, w, r, gamma, *heads):
        y, _ = first_side(a, w, r, gamma)
        return [F.linear(y, head).float().logsumexp(-1) for head in heads]

    run = trace(site, *block_inputs(20, hidden=512), force=True)
    assert [len(call.args[1]) for call in next_gemms(run)] == [1, 1]


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_second_operand_that_grows_with_the_rows_does_not_recompile_for_each(is_computed):
    def pooled(probabilities, values, r, gamma):
        return add_rms(probabilities @ (values.tanh() if is_computed else values), r, gamma)

    graphs = []
    compiled = torch.compile(pooled, backend=interpreting_backend(graphs), dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        for rows in (24, 32, 40, 48):
            compiled(rand(rows, rows), rand(rows, 128), rand(rows, 128), rand(128))
    assert len(graphs) == 2
    assert report.sites[-1].absorbed == {"add"} and "sizes that vary" in report.sites[-1].reason


def test_a_gate_whose_offset_is_one_term_of_the_width_is_guarded():
    def site(y, gamma, first, second):
        x, start = F.linear(rms(y, gamma), torch.cat([first, second])), first.shape[0]
        return F.silu(x[:, start : start + 32]) * x[:, :32]

    compiled = torch.compile(site, backend=interpreting_backend([]), dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        for widths in [(40, 152), (56, 136)]:
            args = rand(20, 128), rand(128), *(weight(width, 128) for width in widths)
            assert_contract(compiled(*args), site(*args), site(*in_float64(args)))
    assert "activation" in report.sites[0].absorbed


def test_a_padded_output_that_is_a_second_operand_is_not_deferred():
    def site(*args):
        y, _ = first_side(*args)
        return y @ F.pad(y, (0, 0, 0, 8))

    assert forced(site, *block_inputs(120)[:4]).site.absorbed == {"gemm", "add"}


def test_a_recompile_in_training_keeps_the_gemms_of_weights_that_did_not_change():
    """AOTAutograd marks the sizes of what it saves as dynamic, weights too."""
    _, w_out, _, *weights = (each.requires_grad_() for each in block_inputs(1))
    compiled = torch.compile(mlp_block, backend=interpreting_backend([]), dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report, torch.enable_grad():
        for batch in (2, 1):
            compiled(rand(batch, 40, 64), w_out, rand(batch, 40, 128), *weights)
            compiled(rand(batch, 40, 64).requires_grad_(), w_out, rand(batch, 40, 128), *weights)
    assert len(report.sites) == 4 and all({"gemm", "next_gemm"} <= site.absorbed for site in report.sites)


def test_the_sum_that_ends_a_residual_stream_is_not_rounded():
    def last_site(a, w, r, gamma):
        return F.layer_norm(F.linear(a, w) + r, gamma.shape, gamma)

    a, w, r, gamma, *_ = block_inputs(64)
    r += 200  # where bfloat16 has steps of one
    run = trace(last_site, a, w, r, gamma, force=True)
    assert run.site.absorbed == {"gemm", "add"}
    assert error(run.output, last_site(*in_float64((a, w, r, gamma)))) < 0.004
