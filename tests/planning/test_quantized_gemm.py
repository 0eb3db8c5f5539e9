"""Quantized products: what is recognised, what fuses around it, and what falls back."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_contract, decoder, error, listing, rand, tokens, trace
from quantized_linears import FORMS, WEIGHT_ONLY, block, encoded, linear, packed_int4, quantized, scale_of

import fused_norm
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm.call import GemmCall, gemm
from fused_norm.ops.gemm.launchers import LibraryGemm, OurGemm
from fused_norm.ops.gemm.tilings import Tiling, to_numbers
from fused_norm.ops.rows import rows as rows_op

aten = torch.ops.aten


def calls(run):
    nodes = run.graphs[0].find_nodes(op="call_function", target=gemm)
    return [from_nodes(GemmCall, node.args, node.kwargs) for node in nodes]


def assert_close_to_eager(ours, eager):
    """The codes are the same, so only a few roundings to 16 bits lie between them."""
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
    assert error(ours, eager.double()) < 2**-7


@pytest.mark.parametrize(("rows", "bias"), [(1, False), (3, True), (40, True)])
@pytest.mark.parametrize("form", FORMS)
def test_a_product_alone(form, rows, bias):
    layer, x = linear(form, 384, 256, bias), rand(1, rows, 384)
    run = trace(layer, x, force=rows > 8)
    assert_close_to_eager(run.output, layer(x))
    ((call,), site) = calls(run), run.site
    assert (site.kind, site.fused, len(call.biases)) == ("gemm", True, bias)
    assert call.problem().spec.quantizes_rows == ("quant" in site.absorbed) == (rows < 8 and form not in WEIGHT_ONLY)
    assert call.problem().spec.promotes == (form in ("fp8 per tensor", "fp8 blocks"))
    if rows < 8 or form in WEIGHT_ONLY:
        assert all(word in "_gemm reshape permute return" for word in _ops(run))


def _ops(run):
    return {line.partition(" = ")[2].partition("(")[0] for line in listing(run.graphs[0]).splitlines()}


@pytest.mark.parametrize("shape", [(1, 2), (11, 3)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_a_decoder_keeps_its_chains(form, shape):
    (model, wide), ids = quantized(decoder("llama"), form), tokens(*shape)
    run = trace(lambda ids: model(ids).last_hidden_state, ids, force=shape == (11, 3))
    assert_contract(run.output, model(ids).last_hidden_state, wide(ids).last_hidden_state)
    assert run.count("gemm", "add", "next_gemm") == 3 and run.count("activation") == 2
    launches = [len(call.plan().routes[0].launches) for call in calls(run)]
    has_quantizers = shape == (11, 3) and form not in WEIGHT_ONLY
    assert launches == ([1, 2, 2, 2] * 2 if has_quantizers else [1] * 7 + [2])
    assert len(run.graphs[0].find_nodes(op="call_function", target=rows_op)) == 1


def check_block(fn, rows, **options):
    inputs = rand(rows, 128), rand(rows, 256), rand(256)
    run = trace(fn, *inputs, **options)
    assert_contract(run.output, fn(*inputs), fn(*(each.double() for each in inputs)))
    return run


@pytest.mark.parametrize("form", FORMS)
def test_halves_of_one_weight(form):
    run = check_block(block(form, merged=True), 20)
    assert [bool(call.merged) for call in calls(run)] == [False, True, False]


@pytest.mark.parametrize("form", FORMS)
def test_a_dynamic_row_count_has_a_route_for_each_size(form):
    runs = [check_block(block(form), rows, dynamic=True) for rows in (5, 300)]
    plans = [call.plan() for call in calls(runs[0])]
    assert len(plans) >= 2
    for plan in plans:
        assert plan.route_at(5).launches[0].work.config.is_skinny
        has_library = any(isinstance(plan.route_at(rows).launches[0].work, LibraryGemm) for rows in range(1, 3000, 64))
        assert not has_library or form not in ("int8", "fp8 blocks")


@pytest.mark.parametrize("form", [form for form in FORMS if form not in ("int8", "fp8 blocks")])
def test_the_librarys_route(form):
    layer, x = linear(form, 128, 128, bias=True), rand(20, 128)
    with mock.patch("fused_norm.planning.gemm.fused.to_numbers", return_value=to_numbers([Tiling(0, None)])):
        run = trace(layer, x)
    assert isinstance(calls(run)[0].plan().routes[0].launches[0].work, LibraryGemm)
    assert_close_to_eager(run.output, layer(x))


@pytest.mark.parametrize("form", FORMS)
def test_the_large_tiles(form):
    run = check_block(block(form), 600, force=True)
    works = [call.plan().routes[0].launches[0].work for call in calls(run)]
    assert len(works) == 3 and all(isinstance(work, OurGemm) and not work.config.is_skinny for work in works)


@pytest.mark.parametrize("form", ["fp8 weights", "int8 weights"])
def test_one_row_that_coordinate_descent_spelled_as_a_sum(form):
    layer, x = linear(form, 128, 64), rand(1, 128)

    def summed(x):
        weight = layer.codes.T.float() * layer.scale.T if form == "fp8 weights" else layer.codes.T.float()
        y = (x.float().unsqueeze(2) * weight.unsqueeze(0)).sum(1).bfloat16()
        return y if form == "fp8 weights" else y * layer.scale.bfloat16().flatten()

    run = trace(summed, x)
    assert_close_to_eager(run.output, layer(x))
    assert len(calls(run)) == 1


def test_rows_that_inductor_padded():
    layer, x = linear("int8 weights", 128, 64), rand(13, 128)
    run = trace(lambda x: (F.pad(x, (0, 0, 0, 3)) @ layer.codes.T.bfloat16())[:-3] * layer.scale.T.bfloat16(), x)
    assert_close_to_eager(run.output, layer(x))
    assert calls(run)[0].a.shape == (13, 128)


def test_pytorchs_op_for_int8_weights():
    layer, x = linear("int8 weights", 128, 64), rand(5, 128)
    run = trace(lambda x, scales: aten._weight_int8pack_mm(x, layer.codes, scales), x, layer.scale.flatten().bfloat16())
    assert_close_to_eager(run.output, layer(x))
    assert len(calls(run)) == 1


@pytest.mark.parametrize(("form", "is_taken"), [("int8 weights", True), ("fp8 weights", False)])
def test_many_rows_are_not_left_to_inductors_slow_kernel_for_int8_weights(form, is_taken):
    report = fused_norm.explain(linear(form, 2048, 2048), rand(2048, 2048))
    assert [site.fused for site in report.sites] == [is_taken]


def square():
    return torch.randint(-127, 128, (64, 64), dtype=torch.int8), rand(64, 1).abs()


OTHER_MEANINGS = {
    "a scale for each k": (lambda x, w, s: x @ (w.bfloat16() * s.T).T, "quantizer"),
    "a scale for each row": (lambda x, w, s: (x @ w.T.bfloat16()) * s, "quantizer"),
    "a zero point": (lambda x, w, s: x @ ((w.bfloat16() - 3) * s).T, "quantizer"),
    "groups": (lambda x, w, s: x @ (w.view(64, 2, 32).bfloat16() * s.view(64, 1, 1).expand(64, 2, 1).sqrt()).view(64, 64).T, "quantizer"),
    "a bias before the scale": (lambda x, w, s: F.linear(x, w.bfloat16(), s[:, 0]) * s.T, "quantizer"),
    "unscaled sums that are read too": (lambda x, w, s: (y := x @ w.T.bfloat16()) * s.T + y, "quantizer"),
    "stored by columns": (lambda x, w, s: (x @ w.bfloat16()) * s.T, "layout"),
    "misaligned": (lambda x, w, s: (x[:, :48] @ w[:, 8:56].T.bfloat16()) * s.T, "layout"),
    "a short K": (lambda x, w, s: (x[:, :40] @ w[:, :40].T.bfloat16()) * s.T, "kernel-limit"),
    "in float32": (lambda x, w, s: (x.float() @ w.T.float()) * s.T.float(), "dtype"),
    "a result in float32": (lambda x, w, s: (x @ w.T.bfloat16()) * s.T.float() + 20 * s[:, 0], "quantizer"),
    "integer sums that stay in float32": (lambda x, w, s: (torch._int_mm(w, w.T) * s.float()).bfloat16() * s.T.float(), "dtype"),
    "a cast that rounds the weights": (lambda x, w, s: x @ (w * s).to(torch.float8_e5m2fnuz).bfloat16().T, "quantizer"),
    "integer sums": (lambda x, w, s: torch._int_mm(w, w.T), "quantizer"),
    "sums scaled in float32": (lambda x, w, s: torch._int_mm(w, w.T) * s.float() * s.T.float(), "dtype"),
}  # fmt: skip


@pytest.mark.parametrize("name", OTHER_MEANINGS)
def test_what_is_declined_says_why_and_keeps_its_value(name):
    (fn, code), inputs = OTHER_MEANINGS[name], (rand(64, 64), *square())
    run = trace(fn, *inputs)
    assert not calls(run) and (run.site.fused, run.site.code) == (False, code)
    assert torch.equal(run.output, fn(*inputs))


def test_in_float16_a_scale_after_the_product_is_not_moved_onto_the_weights():
    x, w, s = rand(1000, 64, dtype=torch.float16) * 1e-3, square()[0], torch.full((64,), 1000.0).half()
    run = trace(lambda x: (x @ w.T.half()) * s, x, force=True)
    assert run.site.code == "numerics" and run.output.isfinite().all()


def test_a_weight_that_is_dequantized_once_for_several_products_stays_so():
    def twice(x, w, s):
        weight = (w * s).T
        return (x @ weight).tanh() @ weight

    run = trace(twice, rand(300, 64), *square(), force=True)
    assert calls(run) and not any(call.quantization for call in calls(run))


@pytest.mark.parametrize("shape", [(64,), (1, 64)])
def test_one_row_may_have_the_shape_of_its_scales(shape):
    (w, s), x = square(), rand(*shape)
    run = trace(fn := lambda x: s.view(shape) * F.linear(x, w.bfloat16()), x)
    assert len(calls(run)) == 1
    assert_close_to_eager(run.output, fn(x))


def test_scales_for_each_row_through_the_newer_op():
    layer, x = linear("fp8 per row", 128, 64), rand(20, 128)

    def fn(x):
        codes, by_row = encoded(x, scale := scale_of(x, -1)), F.ScalingType.RowWise
        return F.scaled_mm(codes, layer.codes.T, scale, by_row, layer.scale.T, by_row, use_fast_accum=True)

    run = trace(fn, x)
    assert not calls(run)[0].problem().spec.promotes
    assert_close_to_eager(run.output, layer(x))


def test_int4_in_another_packing_is_declined():
    def product(x, packed, scales):
        return aten._weight_int4pack_mm(x, packed, 64, scales)

    packed = packed_int4(torch.randint(16, (64, 128))).view(8, 2, 32, 2)

    (site,) = fused_norm.explain(product, rand(3, 128), packed, rand(2, 64, 2)).sites
    assert (site.fused, site.code) == (False, "layout")


def test_a_product_that_no_rule_takes_is_restored():
    layer, x = linear("fp8 per row", 1024, 128), rand(2, 1000, 1024)
    run, stock = (trace(layer, x, next_gemm=each) for each in (True, False))
    assert listing(run.graphs[0]).count("_scaled_mm") == listing(stock.graphs[0]).count("_scaled_mm") == 1
    assert torch.equal(run.output, layer(x))


@pytest.mark.parametrize("form", FORMS)
def test_a_kernel_that_does_not_build_leaves_the_graph_as_it_was(form, monkeypatch):
    monkeypatch.setattr("fused_norm.passes.fusion._build_problem", lambda *_: "a kernel could not be built")
    layer, x = linear(form, 128, 128, bias=True), rand(1, 3, 128)
    run = trace(layer, x)
    assert not calls(run) and run.site.code == "build"
    assert torch.equal(run.output, layer(x))


def test_products_of_one_tensor_with_different_scales_stay_apart():
    layers, x = [linear("fp8 per row", 128, 64) for _ in range(2)], rand(20, 128)

    def fn(x):
        codes = encoded(x, scale := scale_of(x, -1))
        pairs = zip(layers, (scale, 2 * scale), strict=True)
        return [torch._scaled_mm(codes, each.codes.T, own, each.scale.T, out_dtype=x.dtype) for each, own in pairs]

    run = trace(fn, x)
    assert len(calls(run)) == 2
    for ours, eager in zip(run.output, fn(x), strict=True):
        assert_close_to_eager(ours, eager)


def test_a_scale_that_the_quantizer_did_not_use_is_not_taken_for_its_own():
    layer, x = linear("fp8 per row", 128, 64), rand(2, 128)

    def fn(x, given):
        return torch._scaled_mm(encoded(x, scale_of(x, -1)), layer.codes.T, given, layer.scale.T, out_dtype=x.dtype)

    run = trace(fn, x, given := torch.rand(2, 1))
    assert not calls(run)[0].problem().spec.quantizes_rows
    assert_close_to_eager(run.output, fn(x, given))


def test_batch_invariance_leaves_them_to_pytorch():
    assert not calls(trace(linear("int4 weights", 128, 64), rand(3, 128), batch_invariant=True))


@pytest.mark.parametrize(("rows", "row_kernels"), [(40, 2), (600, 1)])
def test_large_tiles_gather_the_amax_of_a_tensor(rows, row_kernels):
    run = check_block(block("fp8 per tensor"), rows, force=True)
    gated = next(call for call in calls(run) if call.products == 2)
    product, quantizer = gated.plan().routes[0].launches
    assert len(quantizer.work.kernels(CHIPS["sm_90"])) == row_kernels
    assert ("partials" in product.outputs) == ("partials" in gated.empty_outputs()) == (row_kernels == 1)
