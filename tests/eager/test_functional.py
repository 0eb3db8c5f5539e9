"""`fused_add_rms_norm_quant`: with the kernel on a GPU, through its reference without one."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, HAS_GPU, error, kernels_run_by, row_inputs
from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4
from torchao.prototype.mx_formats.utils import to_blocked

from fused_norm import fused_add_rms_norm_quant
from fused_norm.ops.add_norm_nvfp4 import add_norm_nvfp4


def unswizzled(scales, rows, width):
    """By torchao's layout. Also checks that the padding is zeros."""
    places = to_blocked(torch.arange(1, rows * width // 16 + 1, device=DEVICE).view(rows, -1))
    assert scales.shape == places.shape and not scales[places == 0].any()
    return scales[places.argsort()[-rows * width // 16 :]].view(torch.float8_e4m3fn).float().view(rows, -1, 1)


def decoded(codes):
    return f4_unpacked_to_f32(unpack_uint4(codes.view(torch.uint8))).view(len(codes), -1, 16)


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "is_rms", "global_scale"),
    [
        (1, 16, torch.bfloat16, True, None),
        (130, 2064, torch.float16, False, 150.0),
        (128, 4096, torch.bfloat16, True, 37.5),
        (5, 20480, torch.bfloat16, False, None),
    ],
)
def test_layouts_and_the_global_scales_convention(rows, width, dtype, is_rms, global_scale):
    x, residual, gamma = row_inputs(rows, width, dtype=dtype, device=DEVICE)
    x += 1
    sf_scale = global_scale and torch.tensor([global_scale], device=DEVICE)
    codes, h, scales = fused_add_rms_norm_quant(x, residual, gamma, sf_scale, is_rms, eps=0.5)
    assert (codes.dtype, codes.shape, scales.dtype) == (torch.int32, (rows, width // 8), torch.uint8)
    assert torch.equal(h, x + residual)

    norm = F.rms_norm if is_rms else F.layer_norm
    y = norm(x.double() + residual.double(), (width,), gamma.double(), eps=0.5).view(rows, -1, 16)
    steps = unswizzled(scales, rows, width) / (global_scale or 1)
    torch.testing.assert_close(steps.double(), y.abs().amax(-1, keepdim=True) / 6, rtol=0.07, atol=2**-10)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    nearest = magnitudes[((y / steps).abs()[..., None] - magnitudes).abs().argmin(-1)] * y.sign()
    assert error(decoded(codes) * steps, y) < 1.01 * error(nearest * steps, y)


def test_a_zero_row_has_zero_scales_and_codes():
    x, residual, gamma = row_inputs(3, 64, device=DEVICE)
    x[1] = residual[1] = 0
    codes, _, scales = fused_add_rms_norm_quant(x, residual, gamma)
    assert not decoded(codes)[1].any() and not unswizzled(scales, 3, 64)[1].any() and decoded(codes)[2].any()


def test_views_and_no_rows():
    x, residual, gamma = row_inputs(32, 40, device=DEVICE)
    views = x[:, 1:33], residual[:, :32].T, gamma[3:35]
    ours, dense = (fused_add_rms_norm_quant(*each) for each in (views, [view.contiguous().clone() for view in views]))
    assert all(map(torch.equal, ours, dense))
    empty = fused_add_rms_norm_quant(x[:0, :32], x[:0, :32], gamma[:32])
    assert [tuple(each.shape) for each in empty] == [(0, 4), (0, 32), (0,)]


@pytest.mark.parametrize("backend", ["fused_norm", "inductor"])
def test_compiled_with_one_graph_for_all_row_counts(backend):
    compiled = torch.compile(fused_add_rms_norm_quant, backend=backend, fullgraph=True)
    for rows in 3, 200:
        inputs = *row_inputs(rows, 64, device=DEVICE), torch.tensor(9.0, device=DEVICE)
        for tensor in inputs[:2]:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 200 else "default"):
            assert all(map(torch.equal, compiled(*inputs), fused_add_rms_norm_quant(*inputs)))


def test_the_sum_has_its_gradient_and_the_op_passes_opcheck():
    x, residual, gamma = (each.requires_grad_() for each in row_inputs(3, 32, device=DEVICE))
    with torch.enable_grad():
        fused_add_rms_norm_quant(x, residual, gamma)[1].backward(gamma.expand(3, 32))
        torch.library.opcheck(add_norm_nvfp4, (x, residual, gamma.detach(), None, True, 1e-6))
    assert torch.equal(x.grad, gamma.expand(3, 32)) and torch.equal(residual.grad, x.grad) and gamma.grad is None


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
def test_it_is_one_kernel():
    inputs = row_inputs(3, 4096, device=DEVICE)
    fused_add_rms_norm_quant(*inputs)
    (name,) = kernels_run_by(lambda: fused_add_rms_norm_quant(*inputs))
    assert "fused_norm_row" in name


@pytest.mark.parametrize(
    ("change", "raised", "message"),
    [
        (dict(input=torch.ones(4, 32)), TypeError, "input must be float16 or bfloat16, not torch.float32"),
        (dict(input=torch.ones(4, 24).half()), ValueError, r"multiple of 16, not \[4, 24\]"),
        (dict(input=torch.ones(1, 4, 32).half()), ValueError, r"input must be \[M, N\]"),
        (dict(residual=torch.ones(1, 32).half()), ValueError, r"residual must have input's shape \[4, 32\]"),
        (dict(residual=torch.ones(4, 32).bfloat16()), TypeError, "residual must be a torch.float16 tensor"),
        (dict(gamma=torch.ones(16).half()), ValueError, r"gamma must have shape \[32\]"),
        (dict(gamma=torch.ones(32, device="meta").half()), ValueError, "gamma must be on input's device"),
        (dict(sf_scale=2.0), TypeError, "sf_scale must be a torch.float32 tensor, not float"),
        (dict(sf_scale=torch.ones(2)), ValueError, "sf_scale must have one element"),
    ],
)
def test_a_mistake_gets_a_clear_error(change, raised, message):
    good = dict(input=torch.ones(4, 32).half(), residual=torch.ones(4, 32).half(), gamma=torch.ones(32).half())
    with pytest.raises(raised, match=message):
        fused_add_rms_norm_quant(**good | change)
