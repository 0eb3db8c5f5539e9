"""Quantizers through all of Inductor: real kernels on a GPU, emulated ones without."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, HAS_GPU, add_rms, compile_and_run, error, kernels_run_by, rand, rms
from quantizers import E4M3, QUANTIZERS, after_add_norm, assert_kept, assert_same_bits, fp8, per_token, quant_inputs

import fused_norm


@pytest.mark.parametrize(
    "name", ["torchao per tensor", "per 64, powers of two, transposed", "nvfp4, dynamic global scale"]
)
@pytest.mark.parametrize("mode", ["reduce-overhead", *[None] * HAS_GPU])  # the CPU has no CUDA graphs
def test_row_counts_share_one_graph(name, mode):
    compiled = torch.compile(after_add_norm(QUANTIZERS[name]), backend="fused_norm", mode=mode)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for rows in 130, 300, 1000, 130, 130:
            inputs = quant_inputs(rows, 256, device=DEVICE)
            for tensor in inputs[:2]:
                torch._dynamo.mark_dynamic(tensor, 0)
            assert_kept(compiled(*inputs), QUANTIZERS[name], inputs[-1])
    assert [site.absorbed for site in report.sites] == [{"add", "quant"}]


def test_a_dynamic_float_and_a_misaligned_input():
    def fn(x, weight, scale):
        y = rms(x, weight)
        return y, fp8(y.float() / scale)

    compiled, weight = torch.compile(fn, backend="fused_norm", dynamic=True), rand(64, device=DEVICE)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for stride, scale in (72, 0.03), (67, 0.7):
            y, codes = compiled(rand(9, stride, device=DEVICE)[:, :64], weight, scale)
            assert_same_bits(codes, fp8(y.float() / scale))
    assert [site.absorbed for site in report.sites] == [{"quant"}]


def test_a_scale_in_a_cpu_tensor():
    def quantize(y, scale):
        return [fp8(y.float() / scale.reshape(()))]

    inputs = *quant_inputs(9, 64, device=DEVICE)[:3], torch.tensor([0.03])
    run = compile_and_run(after_add_norm(quantize), *inputs)
    assert run.site.absorbed == {"add", "quant"}
    assert_kept(run.output, quantize, inputs[-1])


def test_an_activation_whose_last_dimension_varies_is_left_to_inductor():
    compiled = torch.compile(lambda x: per_token(F.silu(x)), backend="fused_norm")
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for length in 40, 48, 56, 64:
            compiled(rand(3, length, device=DEVICE))
    assert [site.fused for site in report.sites] == [True, False]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_row_count_that_depends_on_data():
    def routed(x, keep):
        gate, up = (x[keep.nonzero()[:, 0]] @ x).chunk(2, -1)
        y = F.silu(gate) * up
        return y, *per_token(y)

    compiled, x = torch.compile(routed, backend="fused_norm", fullgraph=True), rand(64, 64, device=DEVICE)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for count in 40, 0, 1:
            y, codes, scale = compiled(x, torch.arange(64, device=DEVICE) < count)
            assert codes.shape == (count, 32) and torch.equal(scale, per_token(y)[1])
    assert [site.absorbed for site in report.sites] == [{"activation", "quant"}]


@pytest.mark.parametrize("freezing", [False, True])
def test_a_calibrated_scale_in_a_module(freezing):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.RMSNorm(64, dtype=torch.bfloat16)
            self.scale = torch.nn.Parameter(torch.tensor([0.03]))

        def forward(self, x):
            y = self.norm(x)
            return y, fp8(y.float() * (1 / self.scale))

    block = Block().to(DEVICE)
    with torch._inductor.config.patch(freezing=freezing):
        run = compile_and_run(block, rand(9, 64, device=DEVICE))
    assert run.site.absorbed == {"quant"}
    assert_same_bits(run.output[1], fp8(run.output[0].float() * (1 / block.scale)))


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
@pytest.mark.parametrize("name", ["torchao per row", "static", "per 128, copied into columns"])
def test_scaled_mm_reads_our_outputs_with_no_kernel_between(name):
    shapes = {"torchao per row": (1, 256), "static": (), "per 128, copied into columns": (2, 4)}
    weight, weight_scale = rand(256, 512, device=DEVICE).to(E4M3), torch.ones(shapes[name], device=DEVICE)
    weight_scale = weight_scale.T if "128" in name else weight_scale

    def fn(x, residual, gamma, scale):
        y, h = add_rms(x, residual, gamma)
        codes, own_scale, *_ = *QUANTIZERS[name](y, scale), scale
        return torch._scaled_mm(codes, weight.T, own_scale, weight_scale, out_dtype=torch.bfloat16), h

    compiled, inputs = torch.compile(fn, backend="fused_norm"), quant_inputs(256, 512, device=DEVICE)
    assert error(compiled(*inputs)[0], fn(*inputs)[0].double()) < 0.03
    ours, *others = (each for each in kernels_run_by(lambda: compiled(*inputs)) if "Memset" not in each)
    assert ours.startswith("fused_norm_row") and len(others) == 1 and "triton" not in others[0]
