"""Steps that hide a norm's neighbours are respelled, and what only resembles them is not."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, centered, checked, compile_and_run, rand, rms, trace
from test_regions import kernels
from torch.utils._pytree import tree_leaves

from fused_norm.ops.norm_rope import norm_rope
from fused_norm.ops.placing import stored
from fused_norm.ops.rows import rows

N = 64


SAME = {
    "split and joined": lambda h: torch.cat([h[:, :2], h[:, 2:]], 1),
    "chunked and joined": lambda h: torch.cat(h.chunk(2, -1), -1),
    "an empty part split off": lambda h: h.split([0, h.shape[1]], 1)[1],
    "nothing squeezed": lambda h: h.squeeze(1),
}
OTHER = {
    "swapped": lambda h: torch.cat([h[:, 2:], h[:, :2]], 1),
    "one part twice": lambda h: torch.cat([h[:, :3], h[:, :3]], 1),
    "a part of another": lambda h: torch.cat([h[:, :2], (h * 2)[:, 2:]], 1),
    "joined along another dimension": lambda h: torch.cat(h.chunk(2, 1), 0),
    "transposed": lambda h: h.transpose(0, 1),
}


def through(step):
    return lambda x, r, w: rms(step(x + r), w)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_a_step_that_changes_nothing_ends_no_region(name, dynamic):
    run = checked(through(SAME[name]), rand(3, 6, N), rand(3, 6, N), rand(N), dynamic=dynamic)
    assert run.count("add") == 1 and kernels(run) == [rows]


@pytest.mark.parametrize("name", OTHER)
def test_one_that_moves_anything_stays(name):
    assert not checked(through(OTHER[name]), rand(6, 6, N), rand(6, 6, N), rand(N)).count("add")


def test_a_returned_cat_shares_no_memory_with_its_source():
    def fn(x, r, w):
        joined = SAME["split and joined"](h := x + r)
        return h, joined, rms(joined, w)

    h, joined, _ = checked(fn, rand(3, 6, N), rand(3, 6, N), rand(N)).output
    assert h.data_ptr() != joined.data_ptr()


def modulated(x, condition, w):
    scale, shift = F.linear(condition, w)[:, None].chunk(2, -1)
    return F.layer_norm(x + x * x, (N,)) * (1 + scale) + shift


def test_a_norm_waits_for_the_gemm_that_computes_its_modulation():
    run = checked(modulated, rand(3, 6, N), rand(3, 16), rand(2 * N, 16))
    assert run.site.fused and kernels(run) == [torch.ops.aten.mm.default, rows]


def test_a_view_of_one_computed_number_stays_as_it_is():
    checked(lambda x, w, scale: rms(x, w) * scale.exp().unsqueeze(0), rand(3, 6, N), rand(N), rand())


@pytest.mark.parametrize("cut", [lambda h, at: h[:, :at], lambda h, at: h.select(1, at)], ids=["slice", "select"])
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_so_does_a_cut_at_a_place_that_depends_on_data(cut):
    checked(lambda x, r, w, at: rms(cut(x + r, at.item()), w), rand(3, 6, N), rand(3, 6, N), rand(N), torch.tensor(2))


def convnext(image, kernel, bias, w):
    return F.layer_norm(F.conv2d(image, kernel, bias, padding=1, groups=N).permute(0, 2, 3, 1), (N,), w, w)


@pytest.mark.parametrize("runner", [trace, pytest.param(compile_and_run, marks=pytest.mark.slow)])
def test_a_convolutions_bias_is_added_in_the_norms_kernel(runner):
    options = {"device": "cpu" if runner is trace else DEVICE}
    image = rand(2, 5, 7, N, **options).permute(0, 3, 1, 2)
    others = rand(N, 1, 3, 3, **options), rand(N, **options), rand(N, **options)
    assert checked(convnext, image, *others, runner=runner).count("add") == 1


def test_but_not_to_its_bits_read_as_another_type():
    def fn(signal, kernel, bias, w):
        return F.layer_norm(F.conv1d(signal, kernel, bias).view(torch.float16).mT, (N,))

    args = convolution_inputs(8192)
    torch.testing.assert_close(trace(fn, *args).output, fn(*args), atol=0.01, rtol=0.01)


def complex_rope(q, k, w, angles):
    def rotated(x):
        wide = rms(x, w).to(torch.promote_types(x.dtype, torch.float32))
        pairs = torch.view_as_complex(wide.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * angles.unsqueeze(1)).flatten(3).to(x.dtype)

    return rotated(q), rotated(k)


@pytest.mark.parametrize(
    ("runner", "dynamic"), [(trace, False), (trace, True), pytest.param(compile_and_run, False, marks=pytest.mark.slow)]
)
def test_rope_in_complex_numbers_joins_its_norms(runner, dynamic):
    device = "cpu" if runner is trace else DEVICE
    args = rand(3, 5, 4, N, device=device), rand(3, 5, 2, N, device=device), rand(N, device=device)
    angles = torch.randn(5, N // 2, dtype=torch.complex64, device=device)
    run = runner(complex_rope, *args, angles, dynamic=dynamic)
    truth = complex_rope(*(each.double() for each in args), angles.cdouble())
    assert_contract(run.output, complex_rope(*args, angles), truth)
    assert run.count("rope") == 2 and (runner is not trace or kernels(run).count(norm_rope) == 1)


def between_convolutions(signal, kernel, bias, w):
    return F.gelu(F.layer_norm(F.conv1d(signal, kernel, bias).mT, (N,), w, bias).mT)


def patches(signal, kernel, bias, w):
    tokens = F.conv2d(signal.unflatten(-1, (128, -1)), kernel[..., None], bias).flatten(2).mT
    h = torch.cat([w.expand(len(signal), 1, N), tokens], 1) + bias
    return F.layer_norm(h, (N,), w), h


def branch(signal, kernel, bias, w):
    h = signal.mT.contiguous() + F.conv1d(signal, kernel, bias).mT
    return rms(h, w), rms(h + F.linear(h, kernel[..., 0]), w)


def stream(signal, kernel, bias, w):
    return F.layer_norm(signal.mT * w + signal.mT, (N,), w)


def convolution_inputs(length, device="cpu"):
    sizes = (2, N, length), (N, N, 1), (N,), (N,)
    return [rand(*each, device=device) / (8 if each == sizes[1] else 1) for each in sizes]


TRANSPOSED = between_convolutions, patches, branch, stream


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", TRANSPOSED)
def test_a_large_transposed_input_is_stored_in_rows_and_then_fused(fn, dynamic):
    args = convolution_inputs(8192)
    run = checked(fn, *args, dynamic=dynamic)
    assert all(site.fused for site in run.sites) and kernels(run).count(stored) == 1
    assert [each.stride() for each in tree_leaves(run.output)] == [each.stride() for each in tree_leaves(fn(*args))]


@pytest.mark.parametrize("fn", TRANSPOSED)
def test_a_small_one_is_not_worth_a_launch(fn):
    run = checked(fn, *convolution_inputs(256))
    assert not run.sites[0].fused and stored not in kernels(run)


@pytest.mark.slow
@pytest.mark.parametrize("fn", TRANSPOSED)
def test_a_transposed_input_through_all_of_inductor(fn):
    run = checked(fn, *convolution_inputs(8192, DEVICE), runner=compile_and_run)
    assert all(site.fused for site in run.sites)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sum_and_rows",
    [
        lambda signal, w: (h := signal.mT.contiguous() + w, h.view(-1, N)),
        lambda signal, w: (h := signal.mT.contiguous().mT + w[:, None], h.mT),
    ],
    ids=["reshaped", "permuted"],
)
def test_writing_to_the_stored_rows_changes_no_other_tensor(sum_and_rows):
    def fn(signal, kernel, bias, w):
        h, x = sum_and_rows(signal, w)
        y = F.layer_norm(x, (N,), w)
        return h, x.index_put((torch.arange(1, device=x.device),), y[:1])

    checked(fn, *convolution_inputs(8192, DEVICE), runner=compile_and_run)


def test_a_graphs_input_may_be_the_transposed_one():
    run = checked(lambda x: F.layer_norm(x, (N,)), rand(N, 16384).T)
    assert run.site.fused and kernels(run) == [stored, rows]


def test_what_an_earlier_gemm_reads_is_in_rows_already():
    def fn(signal, kernel, bias, w):
        x = signal.mT.contiguous()
        return rms(x + F.linear(x, kernel[..., 0]), w)

    run = checked(fn, *convolution_inputs(8192))
    assert run.count("add") and stored not in kernels(run)


SPELLED_OUT = {
    "rms_norm": ("rms_norm", lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "centered once": ("layer_norm", lambda x: (c := centered(x)) * torch.rsqrt(c.pow(2).mean(-1, True) + 1e-6)),
    "centered twice": ("layer_norm", lambda x: centered(x) * torch.rsqrt(centered(x).pow(2).mean(-1, True) + 1e-6)),
    "with a copy": ("rms_norm", lambda x: x.contiguous() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
}


@pytest.mark.parametrize("rows", [256, 16384])
@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_norm_that_starts_a_transposed_stream_is_still_a_norm(name, rows):
    kind, norm = SPELLED_OUT[name]

    def fn(x, residual, w):
        return rms(norm(x) + residual, w).contiguous()

    run = checked(fn, rand(N, rows).float().T, rand(rows, N).float(), rand(N).float())
    assert [site.kind for site in run.sites] == [kind, "rms_norm"]
