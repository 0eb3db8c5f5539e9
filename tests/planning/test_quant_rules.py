"""Recognising quantizers, and keeping their recipes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from helpers import add_rms, checked, decoder, error, listing, rand, rms, row_inputs, some, tokens, trace
from hypothesis import given, settings
from hypothesis import strategies as st
from quantizers import (
    E4M3,
    E5M2,
    QUANTIZERS,
    after_add_norm,
    amax,
    ao_nvfp4,
    assert_kept,
    assert_same_bits,
    edge_weights,
    fp8,
    per_group,
    per_token,
    quant_inputs,
    recipes_in,
)

import fused_norm
from fused_norm.compat.torchao import as_on_a_gpu
from fused_norm.ops.rows import rows as rows_op
from fused_norm.patterns.nodes import is_view, op_name, readers
from fused_norm.program.ir import Program
from fused_norm.program.parts import resumed
from fused_norm.program.recipe import Encoding, Recipe


def kernels_left(graph):
    """What Inductor would still have to compute."""
    live = [node for node in graph.nodes if isinstance(node.meta.get("val"), torch.Tensor) and readers(node)]
    return [op_name(node) for node in live if node.op == "call_function" and not is_view(node)]


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.every_case
def test_a_quantizer_is_absorbed_whole_and_gives_eagers_bits(name):
    x, residual, weight, scale = quant_inputs(2, 65, 384)
    run = trace(after_add_norm(QUANTIZERS[name]), x, residual, weight, scale)
    assert (run.site.absorbed, run.site.reason) == ({"add", "quant"}, None)
    assert set(kernels_left(run.graphs[0])) == {"_rows"}
    assert_kept(run.output, QUANTIZERS[name], scale)

    # The CPU gives a NaN other bits than the GPU does, which shows in its e2m1 code. tests/gpu has those.
    rewritten = run.graphs[0].owning_module
    x[0, 0], residual[0, 0] = 1, 0
    for weight in edge_weights(384)[: -3 if "fp4" in name else None]:
        if "dynamic" in name and weight.abs().max() < 1e-30:
            continue
        run.output = rewritten(x, residual, weight, *[scale] * (len(rewritten.graph.find_nodes(op="placeholder")) - 3))
        assert_kept(run.output, QUANTIZERS[name], scale)


def test_clamp_bounds_that_dynamo_would_leave_dynamic():
    run = trace(after_add_norm(QUANTIZERS["mxfp8 rceil, swizzled"]), *quant_inputs(50, 384), dynamic=True)
    assert run.site.absorbed == {"add", "quant"}


SOME = ["per token", "torchao per 128", "torchao per tensor", "per 64, powers of two, transposed", "nvfp4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    some(
        itertools.product(
            [*SOME, "mxfp8 rceil, swizzled", "per 128, copied into columns"], [(1, 256), (128, 512), (3, 50, 384)]
        ),
        every=2,
    ),
)
def test_one_row_whole_tiles_and_dynamic_shapes(name, shape):
    inputs, dynamic = quant_inputs(*shape), len(shape) == 3
    run = trace(after_add_norm(QUANTIZERS[name]), *inputs, dynamic=dynamic)
    assert run.site.absorbed == {"add", "quant"}
    assert set(kernels_left(run.graphs[0])) == {"_rows"}
    assert_kept(run.output, QUANTIZERS[name], inputs[-1])
    assert recipes_in(run.graphs[0])[0].has_two_stages == ("tensor" in name and shape[0] > 1)


def test_the_recipe_is_data_and_nothing_else_is_stored():
    run = trace(lambda x, w: per_token(rms(x, w)), rand(8, 256), rand(256))
    (recipe,) = recipes_in(run.graphs[0])
    largest = "cast", "float32", ("cast", "bfloat16", ("amax", "float32"))
    scale = "div", "float32", ("clamp_min", "float32", largest, 1e-12), 448
    encoding = Encoding("float8_e4m3fn")
    assert recipe == Recipe("bfloat16", 256, ("reciprocal", "float32", scale), False, encoding, ((scale, "rows"),))
    assert_expected_inline(
        listing(run.graphs[0]),
        """\
v0: bfloat16[8, 256]
v1: bfloat16[256]
v2 = _rows([v0, v1], text=quantized (norm(a, s0) * b), scalars=[1e-06])
return [v2[0], v2[1]]""",
    )


@pytest.mark.slow
@settings(max_examples=25)
@given(
    dtype=st.sampled_from([E4M3, E5M2, torch.int8]),
    group=st.sampled_from([16, 64, 192]),
    divides=st.booleans(),
    precisions=st.tuples(*[st.sampled_from([torch.float32, torch.bfloat16])] * 2),
    floor=st.sampled_from([1e-12, 0.5]),
    bounds=st.tuples(st.sampled_from([-127, -100, 0.5]), st.sampled_from([127, 17.3])),
    rounds=st.booleans(),
)
def test_any_recipe_is_kept_or_declined(dtype, group, divides, precisions, floor, bounds, rounds):
    def quantize(y, _):
        groups = y.unflatten(-1, (-1, group))
        scale = groups.abs().amax(-1, keepdim=True).to(precisions[0]).clamp(min=floor) / 127
        values, factor = groups.to(precisions[1]), scale if divides else 1 / scale
        scaled = (values / factor if divides else values * factor).clamp(*bounds)
        return (scaled.round() if rounds else scaled).to(dtype), scale

    torch.manual_seed(0)
    inputs = quant_inputs(40, 192)
    run = trace(after_add_norm(quantize), *inputs, force=True)
    is_plain = not rounds or dtype == torch.int8
    assert ("quant" in run.site.absorbed) == is_plain, run.site.reason
    assert_kept(run.output, quantize, None)


def across_rows(y, _):
    return fp8(y / y.abs().amax(0, keepdim=True))


def crosswise(y, _):
    return fp8(y / amax(y).flatten())


def interleaved_groups(y, _):
    groups = y.unflatten(-1, (-1, 4))
    return fp8(groups / groups.abs().amax(1, keepdim=True))


def high_nibble_first(y, s):
    codes = (y / s).abs().round().clamp(max=7).to(torch.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2]


def many_reused_steps(y, s):
    for bound in range(20):
        y = torch.where(y >= bound, y - 1, y) if bound else y / s
    return y.to(torch.int8)


DECLINED = {
    "across rows": (across_rows, "groups that are not equal runs"),
    "interleaved groups": (interleaved_groups, "groups that are not equal runs"),
    "another row's scale": (crosswise, "other elements"),
    "groups of 96": (lambda y, s: per_group(y, group=96)[0], "groups of 96"),
    "mean magnitude": (lambda y, s: fp8(y / y.abs().mean(-1, keepdim=True)), "lacks (mean)"),
    "signed maximum": (lambda y, s: fp8(y / y.amax(-1, keepdim=True)), "lacks (max"),
    "a root of the scale": (lambda y, s: fp8(y / amax(y).sqrt()), "lacks (sqrt"),
    "the tensor's median": (lambda y, s: fp8(y / y.abs().median()), "goes through a step"),
    "a scale for each column": (lambda y, s: fp8(y * torch.arange(192) / s), "its quantizer"),
    "a zero point": (lambda y, s: ((y / s).round() + s).clamp(-128, 127).to(torch.int8), "zero point"),
    "halves rounded up": (lambda y, s: (y.float() / s + 0.5).floor().clamp(-127, 127).to(torch.int8), "does more"),
    "scaled twice": (lambda y, s: fp8(y.float() / amax(y) * 448), "does more"),
    "one value changed": (lambda y, s: fp8(torch.where((v := y.float() / s) == 1.2345, 0, v)), "does more"),
    "NaN to zero": (lambda y, s: fp8((y.float() / s).nan_to_num()), "its quantizer"),
    "int4": (high_nibble_first, "does more"),
    "many reused steps": (many_reused_steps, "too many steps"),
    "float64": (lambda y, s: fp8(y.double() / s), "its quantizer"),
}


@pytest.mark.parametrize("name", DECLINED)
def test_another_recipe_is_declined_with_its_reason(name):
    quantize, reason = DECLINED[name]
    inputs = quant_inputs(192, 192)
    run = trace(after_add_norm(lambda y, s: [quantize(y, s)]), *inputs, force=True)
    assert run.site.absorbed == {"add"} and reason in run.site.reason
    assert_same_bits(run.output[2], quantize(run.output[0], inputs[-1]))


def test_fp32_values_are_not_rounded_because_their_amax_is():
    inputs = quant_inputs(8, 256, dtype=torch.float32)
    run = trace(after_add_norm(lambda y, _: [fp8(y / amax(y.bfloat16()))]), *inputs, force=True)
    assert "rounded otherwise" in run.site.reason


@pytest.mark.parametrize("name", ["static", "per token", "torchao per row", "nvfp4"])
def test_after_pytorchs_own_norm(name):
    def fn(x, residual, weight, scale):
        return QUANTIZERS[name](F.rms_norm(x + residual, (256,), weight), scale)

    run = trace(fn, *quant_inputs(8, 256))
    assert run.site.absorbed == {"add", "quant"} and set(kernels_left(run.graphs[0])) == {"_rows"}
    # 2.11 drops a cast to bf16 and straight back.
    assert recipes_in(run.graphs[0])[0].precision == "bfloat16" or torch.__version__ < "2.13"


def padded_columns(y, _):
    codes, scale = per_group(y)
    return codes, torch.empty_strided(scale.shape, (1, 8)).copy_(scale)


def scale_and_its_view(y, _):
    codes, scale = per_token(y)
    return codes, scale, scale.view(-1)


def with_a_derived_input(y, s):
    largest = amax(y)
    return fp8(y.float() / (largest * s.sqrt())), largest * s


def rounded_up_by_bits(y, _):
    bits = (amax(y) / 448).view(torch.int32)
    scale = ((((bits >> 23) & 0xFF) + (bits & 0x7FFFFF).bool().int()).clamp(1, 254) << 23).view(torch.float32)
    return fp8(y / scale), scale


@pytest.mark.parametrize(
    "quantize",
    [
        padded_columns,
        scale_and_its_view,
        with_a_derived_input,
        rounded_up_by_bits,
        lambda y, s: [fp8(y.float() / s), (y > 0).to(torch.int8)],
        lambda y, s: [fp8(y / torch.where((top := y.abs().amax(-1, keepdim=True)) < 2.501, 1, top))],
    ],
)
def test_odd_quantizers_keep_values_strides_and_aliases(quantize):
    inputs = quant_inputs(6, 256)
    run = trace(after_add_norm(quantize), *inputs, force=True)
    assert "quant" in run.site.absorbed
    assert_kept(run.output, quantize, inputs[-1])
    eager = quantize(run.output[0], inputs[-1])
    assert len({each.data_ptr() for each in run.output[2:]}) == len({each.data_ptr() for each in eager})


def test_scales_of_groups_are_worth_another_launch_and_repeated_scalars_are_one_input():
    assert "quant" in trace(after_add_norm(padded_columns), *quant_inputs(6, 256)).site.absorbed
    thrice = after_add_norm(lambda y, s: [fp8(y.float() / s[1]) for _ in range(3)])
    assert "quant" in trace(thrice, *row_inputs(6, 256), torch.rand(2)).site.absorbed


def test_another_swizzle_is_left_to_inductor():
    def quantize(y, s):
        codes, scales = ao_nvfp4(y, s, swizzled=False)
        return codes, scales.view(-1, 128, 4, 4).transpose(1, 2).flatten()

    inputs = quant_inputs(256, 256)
    run = trace(after_add_norm(quantize), *inputs, force=True)
    assert recipes_in(run.graphs[0])[0].scales[0][1] == "rows"
    assert_kept(run.output, quantize, inputs[-1])


@pytest.mark.parametrize("name", SOME)
def test_equal_quantizers_run_once_and_their_outputs_do_not_alias(name):
    def thrice(y, scale):
        return [tensor for _ in range(3) for tensor in QUANTIZERS[name](y, scale)]

    inputs = quant_inputs(8, 256)
    run = trace(after_add_norm(thrice), *inputs)
    assert set(kernels_left(run.graphs[0])) == {"_rows", "clone"} and len(recipes_in(run.graphs[0])) == 1
    assert len({tensor.data_ptr() for tensor in run.output}) == len(run.output)
    assert_kept(run.output, thrice, inputs[-1])


def test_of_unequal_quantizers_one_is_absorbed():
    def both(y, scale):
        return fp8(y.float() / scale), fp8(y.float() / (2 * scale))

    inputs = quant_inputs(8, 256)
    assert "what follows" in trace(after_add_norm(both), *inputs).site.reason
    run = trace(lambda *args: after_add_norm(both)(*args)[2:], *inputs, force=True)
    expected = trace(after_add_norm(both), *inputs, force=True)
    assert run.site.absorbed == {"add", "quant"} and kernels_left(run.graphs[0]).count("div") == 1
    assert_kept(expected.output, both, inputs[-1])
    assert_same_bits(run.output[0], expected.output[2])
    assert error(run.output[1], expected.output[3].double()) < 0.02


def test_steps_that_others_read_stay_right():
    def quantize(y, _):
        largest = amax(y)
        scaled = y.float() / (largest / 448)
        return fp8(scaled), scaled, largest, y.abs()

    run = trace(after_add_norm(quantize), *quant_inputs(8, 256), force=True)
    assert "quant" in run.site.absorbed
    assert_kept(run.output, quantize, None)


def test_quantizing_and_dequantizing_stays_with_inductor():
    def fn(x, weight):
        codes, scale = per_token(rms(x, weight))
        return codes.float() * scale

    assert trace(fn, rand(8, 256), rand(256)).site.reason.startswith("not faster")


def test_layer_norm_after_a_reshaped_sum():
    def fn(x, residual, weight):
        h = (x + residual).view(2, 4, 256)
        y = F.layer_norm(h, (256,), weight, weight)
        return y, h, *per_group(y)

    run = trace(fn, *row_inputs(8, 256))
    assert (run.site.kind, run.site.absorbed) == ("layer_norm", {"add", "quant"})
    assert_kept(run.output, per_group, None)


ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared relu": lambda x: x.relu().square(),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("form", ["gated", "merged", "ungated", "in fp32"])
def test_an_activation_is_quantized_by_the_same_kernel(activation, form):
    def activated(gate, up):
        gate, up = gate.chunk(2, -1) if form == "merged" else (gate, up)
        gate, up = (gate.float(), up.float()) if form == "in fp32" else (gate, up)
        return activation(gate) if form == "ungated" else activation(gate) * up

    def dequantized(codes, scale):
        return codes.float() * scale.repeat_interleave(128, -1)

    gate, up = rand(2, 5, 512), rand(2, 5, 512)
    run = trace(lambda *inputs: per_group(activated(*inputs)), gate, up)
    assert (run.site.kind, run.site.fused, run.site.absorbed) == ("activation", True, {"activation", "quant"})
    assert set(kernels_left(run.graphs[0])) == {"_rows"}
    truth = activated(gate.double(), up.double())
    assert error(dequantized(*run.output), truth) < 1.05 * error(dequantized(*per_group(activated(gate, up))), truth)


def test_an_activation_with_a_static_scale_is_taken_only_with_a_gate():
    x, up, scale = rand(8, 256), rand(8, 256), torch.tensor(0.1)
    site = trace(lambda x, s: fp8(F.silu(x).float() / s), x, scale).site
    assert site.reason.startswith("not faster: with a static scale")
    run = trace(lambda x, up, s: fp8((F.silu(x) * up).float() / s), x, up, scale)
    assert run.site.absorbed == {"activation", "quant"}
    assert error(run.output.float() * scale, F.silu(x.double()) * up.double()) < 2**-4  # e4m3's rounding


@pytest.mark.parametrize("sum_dtype", [torch.bfloat16, torch.float32])
def test_a_second_stage_reads_the_stored_sum_unless_the_norm_reads_a_wider_one(sum_dtype):
    def fn(x, residual, weight):
        h = x.to(sum_dtype) + residual
        return *QUANTIZERS["torchao per tensor"](rms(h, weight).bfloat16(), None), h.bfloat16()

    (node,) = trace(fn, *row_inputs(8, 256)).graphs[0].find_nodes(op="call_function", target=rows_op)
    assert (resumed(Program.from_text(node.kwargs["text"])) is not None) == (sum_dtype == torch.bfloat16)


@pytest.mark.parametrize("activation", [F.mish, F.elu, lambda x: x.relu() * x.sigmoid()])
def test_a_declined_activation_of_several_steps_is_one_site(activation):
    assert not trace(lambda x: per_token(activation(x[:, ::2])), rand(8, 256)).site.fused


def test_an_activation_that_is_not_quantized_is_no_site():
    assert not trace(lambda x: (F.silu(x) * x, fp8(x)), rand(8, 256)).sites


@pytest.mark.parametrize("switch", ["norm_quant", "activation_quant"])
def test_switches(switch):
    def fn(x, residual, weight, gate):
        return per_token(add_rms(x, residual, weight)[0]), per_token(F.silu(gate) * residual)

    run = trace(fn, *row_inputs(8, 256), rand(8, 256), force=True, **{switch: False})
    off, on = run.sites if switch == "norm_quant" else run.sites[::-1]
    assert "quant" in on.absorbed - off.absorbed and off.reason == f"fused_norm.config.{switch} is off [setting]"


def test_a_dynamic_float_is_read_at_each_call_unless_a_cuda_graph_would_freeze_it():
    def fn(x, weight, scale):
        y = F.rms_norm(x, (256,), weight, 1e-6)
        return y, fp8(y.float() * scale)

    x, weight = rand(8, 256), rand(256)
    run = trace(fn, x, weight, 30.0, dynamic=True)
    assert {leaf[0] for leaf in recipes_in(run.graphs[0])[0].leaves()} == {"host"}
    assert_same_bits(run.output[1], fp8(run.output[0].float() * 30.0))
    frozen = trace(fn, x, weight, 30.0, dynamic=True, inductor={"triton.cudagraphs": True})
    assert "CUDA graph would freeze" in frozen.site.reason


def test_a_permuted_input_is_declined():
    run = trace(lambda x, w: per_token(rms(x.transpose(0, 1), w)), rand(3, 5, 256), rand(256), force=True)
    assert "quant" not in run.site.absorbed and "its quantizer" in run.site.reason


def test_blackwell_gets_the_row_kernel_and_not_hoppers_large_tiles():
    run = trace(after_add_norm(ao_nvfp4), *quant_inputs(8, 256), emulate="sm_100", force=True)
    assert run.site.absorbed == {"add", "quant"}
    run = checked(lambda x, w, g: rms(x @ w, g), rand(80, 64), rand(64, 64), rand(64), emulate="sm_100", force=True)
    assert run.site.fused and not run.site.absorbed and "up to 64 rows" in run.site.reason


@pytest.mark.parametrize("config", ["per row", "per tensor", "int8"])
@pytest.mark.slow
def test_a_model_that_torchao_quantized(config, monkeypatch):
    import torchao.quantization as ao

    if config == "per row" and torch.__version__ < "2.13":
        pytest.skip("its _scaled_mm takes no row scales on the CPU")
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda _: None)
    configs = {
        "per row": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
        "per tensor": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
    }
    model, ids = decoder("llama", hidden_size=192), tokens(2, 16)
    truth = model(ids).last_hidden_state.double()
    ao.quantize_(model, configs[config]())
    with as_on_a_gpu():
        run = trace(lambda ids: model(ids).last_hidden_state, ids)
    assert len(fused_norm.explain(model, ids).sites) == len(run.sites)
    assert run.count("activation", "quant") == 2 and run.count("add", "quant") == 3 and run.count() == len(run.sites)
    assert error(run.output, truth) < 1.25 * error(model(ids).last_hidden_state, truth)
