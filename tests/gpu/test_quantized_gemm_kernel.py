"""The quantized GEMMs against their references and PyTorch's kernels. `make sanitize` runs this file too."""

from dataclasses import replace

import pytest
import torch
from gemm_cases import BLOCKS, FP8, INT8, QUANTIZED_CASES, bf16, fp16, int4, on_the_way_in
from helpers import error, rand
from test_gemm_kernel import HOPPER, assert_same, run

from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.ops.quant_reference import quantize
from fused_norm.program.library import copy
from fused_norm.program.recipe import E4M3, E5M2, dtype_named

LOOPS = {"mma.sync": GemmConfig(64, 2, 16, True), "wgmma": GemmConfig(64, 2, 64, True), "written out": GemmConfig(192)}
EACH_LOOP = pytest.mark.parametrize("config", LOOPS.values(), ids=LOOPS)


def product(spec, config, *inputs):
    out = torch.full((len(inputs[0][0]), *spec.ns), torch.nan, dtype=spec.dtype, device="cuda")
    OurGemm(spec, config).launcher(HOPPER)(inputs, [out], len(out), 1, (1.0, 1.0, 1.0, 0.0))
    return out


def row_counts(spec, config):
    if spec.quantizes_rows:
        return [spec.quantization.rows]
    if not config.is_skinny:
        return [1, 129, 9000]
    return [1, config.tile_m - 1, config.tile_m, *[3 * config.tile_m - 2] * config.is_stacked]


@pytest.mark.parametrize("name", QUANTIZED_CASES)
def test_against_the_reference(name):
    spec, config = QUANTIZED_CASES[name]
    has_short_sums = spec.quantization.a in (E4M3, E5M2)
    for rows in row_counts(spec, config):
        arguments = sample_arguments(spec, config, rows, "cuda")
        results = run(spec, config, arguments, settled=rows % 2 == 1)
        OurGemm(spec, config).launcher(None)(*arguments)
        for ours, theirs in zip(results, arguments.outputs, strict=True):
            assert error(ours, theirs.double()) < (5e-3 if has_short_sums else 1e-3)
            torch.testing.assert_close(ours.float(), theirs.float(), rtol=0.03, atol=0.2)


@EACH_LOOP
@pytest.mark.parametrize("dtype", [bf16, fp16])
@pytest.mark.parametrize("codes", [E4M3, E5M2, "int8"])
def test_every_byte_is_decoded_exactly(codes, dtype, config):
    """Column n has one code that is not zero, since NaN would spoil the others."""
    weight = torch.diag(torch.arange(256, device="cuda")).to(torch.uint8).view(dtype_named(codes))
    spec = GemmSpec(dtype, 256, (256,), copy(dtype), quantization=Quantization(codes, span=0))
    a, scale = torch.ones(3, 256, dtype=dtype, device="cuda"), torch.full((1, 1), 0.5, device="cuda")
    out = product(spec, config, (a, 256), (weight, 256), (scale, 0, 0))
    torch.testing.assert_close(out[2].float(), weight.float().diagonal() / 2, rtol=0, atol=0, equal_nan=True)


@EACH_LOOP
@pytest.mark.parametrize("group", [32, 64, 128, 256])
def test_int4_weights_have_the_bits_of_pytorchs(group, config):
    packed = torch.ops.aten._convert_weight_to_int4pack(torch.randint(256, (72, 512), device="cuda").byte(), 8)
    scales, a = rand(1024 // group, 72, 2, device="cuda"), torch.eye(1024, dtype=bf16, device="cuda")
    scales[:, :8] *= 1e-38  # subnormal
    spec = GemmSpec(bf16, 1024, (72,), copy(bf16), quantization=int4(group))
    ours = product(spec, config, (a, 1024), (packed, 1024), (scales, 144))
    assert torch.equal(ours, torch.ops.aten._weight_int4pack_mm(a, packed, group, scales))


@pytest.mark.parametrize("promotes", [False, True])
def test_fp8_sums_are_as_accurate_as_cublas_gives_them(promotes):
    spec = GemmSpec(bf16, 8192, (256,), copy(bf16), quantization=replace(FP8, promotes=promotes))
    a, weight = (rand(256, 8192, device="cuda").abs().to(torch.float8_e4m3fn) for _ in range(2))
    scales = torch.rand(256, 1, device="cuda")
    ours = product(spec, GemmConfig(128), (a, 8192), (weight, 8192), (scales, 0, 1), (scales, 1, 0))
    theirs = torch._scaled_mm(a, weight.T, scales, scales.T, out_dtype=bf16, use_fast_accum=not promotes)
    truth = (a.double() * scales) @ (weight.double() * scales).T
    assert error(ours, truth) <= 1.25 * error(theirs, truth)


@pytest.mark.parametrize("quantization", [FP8, INT8, BLOCKS], ids=["fp8", "int8", "blocks"])
def test_quantizing_on_the_way_in_changes_no_bit(quantization):
    """Of ordinary rows, one of zeros, one whose scale is subnormal, and one with an infinity."""
    own, config = on_the_way_in(quantization, 5, 640), GemmConfig(64, 2, 8)
    spec = GemmSpec(bf16, 640, (200,), copy(bf16), quantization=own)
    (a, _), *weights = sample_arguments(spec, config, 5, "cuda").inputs
    a[1], a[2], a[3, 7] = 0, a[2] * 1e-37, torch.inf
    codes, (scales,) = quantize(own.recipe, a, ())
    scales = scales.view(5, -1)
    inputs = (codes.view(5, 640), 640), *weights, (scales, *scales.stride())
    given = product(replace(spec, quantization=quantization), config, *inputs)
    torch.testing.assert_close(product(spec, config, (a, 640), *weights), given, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["fp8 weights", "int4 by 32", "int4, written out", "skinny fp8", "int8 on the way in"])
@pytest.mark.parametrize(("padding", "offset"), [(32, 16), (24, 8), (3, 1)])
def test_strides_and_misalignment_change_no_bit(name, padding, offset):
    def moved(tensor, *strides):
        width = tensor.shape[-1]
        tensor = tensor.new_empty((*tensor.shape[:-1], width + padding))[..., offset : offset + width].copy_(tensor)
        return tensor, *tensor.stride()[: len(strides)]

    spec, config = QUANTIZED_CASES[name]
    arguments = sample_arguments(spec, config, 3, "cuda")
    pairs = zip(spec.inputs, arguments.inputs, strict=True)
    inputs = [moved(*each) if kind.has_columns else each for kind, each in pairs]
    assert_same(run(spec, config, arguments._replace(inputs=inputs), settled=True), run(spec, config, arguments))


@pytest.mark.parametrize("config", [GemmConfig(64, 4, 32), GemmConfig(192)], ids=["few", "many"])
def test_dependent_launches_in_a_graph_see_each_others_writes(config):
    spec = GemmSpec(bf16, 1024, (1024,), copy(bf16), quantization=Quantization("int8", span=0))
    launch = OurGemm(spec, config, weights_are_settled=True).launcher(HOPPER)
    shifts = [(torch.eye(1024, dtype=torch.int8, device="cuda").roll(each, 0), 1024) for each in (1, 2)]
    start, scale = rand(29, 1024, device="cuda"), torch.ones(1, 1, device="cuda")
    one, other, graph = start.clone(), torch.empty_like(start), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for a, shift, out in [(one, shifts[0], other), (other, shifts[1], one)] * 10:
            launch([(a, 1024), shift, (scale, 0, 0)], [out], 29, 1, (1.0, 1.0, 1.0, 0.0))
    for _ in range(5):
        graph.replay()
    assert torch.equal(one, start.roll(150, 1))
