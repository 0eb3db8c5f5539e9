"""Through all of Inductor: real kernels on a GPU, emulated ones without."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, add_rms, assert_contract, compile_and_run, decoder, in_float64, rms, tokens
from helpers import checked as checked_with
from helpers import rand as rand_on
from helpers import row_inputs as row_inputs_on
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import fused_norm

checked = partial(checked_with, runner=compile_and_run)
rand, row_inputs = partial(rand_on, device=DEVICE), partial(row_inputs_on, device=DEVICE)


@pytest.fixture
def emulating():
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        yield report


def assert_call(compiled, fn, *args):
    assert_contract(compiled(*args), fn(*args), fn(*in_float64(args)))


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t,
        lambda t: t.transpose(0, 1),
        lambda t: t[..., 64:128],
        lambda t: t[..., 1:65],
        lambda t: t[..., :63].contiguous(),
        lambda t: t[:, 0],
    ],
    ids=["dense", "permuted", "slice", "misaligned slice", "odd width", "every seventh row"],
)
@pytest.mark.parametrize("inside", [False, True], ids=["as an input", "in the graph"])
def test_layouts(layout, inside):
    x, r = rand(5, 7, 192), rand(5, 7, 192)
    w = rand(layout(x).shape[-1])
    fn, args = (
        (lambda x, r, w: add_rms(layout(x), layout(r), w), (x, r, w))
        if inside
        else (add_rms, (layout(x), layout(r), w))
    )
    run = checked(fn, *args, force=True)
    assert run.site.absorbed == {"add"}
    assert [out.stride() for out in run.output] == [out.stride() for out in fn(*args)]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_row_counts_share_one_graph(emulating, mode):
    def block(x, r, w, eps):
        h = x + r
        return rms(h, w, eps), h

    compiled = torch.compile(block, backend="fused_norm", dynamic=True, mode=mode)
    for batch, length in [(2, 5), (3, 1000), (17, 2), (2, 5), (2, 5)]:
        assert_call(compiled, block, *row_inputs(batch, length, 128), 0.5)
    assert [site.absorbed for site in emulating.sites] == [{"add"}]
    for _ in range(3):
        assert_call(compiled, block, *row_inputs(2, 5, 128), 3.0)


def test_an_eps_that_keeps_changing_under_cuda_graphs_ends_up_dynamic(emulating):
    compiled = torch.compile(rms, backend="fused_norm", dynamic=True, mode="reduce-overhead", fullgraph=True)
    for eps in range(1, 11):
        assert_call(compiled, rms, rand(5, 64), rand(64), eps / 4)
    assert [site.fused for site in emulating.sites] == [True] * 4 + [False]

    counter = CompileCounterWithBackend("aot_eager")
    unrelated = torch.compile(lambda x, scale: x * scale, backend=counter, dynamic=True)
    for scale in (0.5, 1.5, 2.5):
        unrelated(rand(4), scale)
    assert counter.frame_count == 1


def test_dynamic_floats_and_strides_are_read_at_each_call(emulating):
    def block(x, r, w, scale, eps):
        return rms(r + x * scale, w, eps)

    compiled = torch.compile(block, backend="fused_norm", dynamic=True)
    for stride, scale, eps in [(192, 0.5, 0.1), (200, 3.0, 2.0), (131, -1.5, 0.7)]:
        assert_call(compiled, block, rand(9, stride)[:, :64], rand(9, 64), rand(64), scale, eps)
    assert [site.absorbed for site in emulating.sites] == [{"add"}]


def test_a_width_that_keeps_changing_is_left_to_inductor_before_dynamo_gives_up(emulating):
    compiled = torch.compile(rms, backend="fused_norm", dynamic=True, fullgraph=True)
    for width in range(16, 112, 8):
        assert_call(compiled, rms, rand(5, width), rand(width))
    assert [site.fused for site in emulating.sites] == [True] * 4 + [False]


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_row_count_that_depends_on_data(emulating):
    def routed(x, r, w, keep):
        rows = keep.nonzero()[:, 0]
        return rms(x[rows] @ r, w) @ r

    compiled = torch.compile(routed, backend="fused_norm", fullgraph=True)
    for count in (40, 0, 1):
        assert_call(compiled, routed, *row_inputs(64, 64), torch.arange(64, device=DEVICE) < count)
    assert [site.fused for site in emulating.sites] == [True]


@torch._dynamo.config.patch(capture_scalar_outputs=True)
@pytest.mark.parametrize(
    "view",
    [lambda y, n: y[:n], lambda y, n: y.narrow(0, 0, n), lambda y, n: y.split([n, 8 - n])[1]],
    ids=["slice", "narrow", "split"],
)
def test_a_view_of_the_output_whose_size_depends_on_data(view):
    def cut(x, r, w, count):
        n = count.item()
        torch._check(n >= 0)
        return view(rms(x + r, w), n)

    assert checked(cut, *row_inputs(8, 64), torch.tensor(3), fullgraph=True).site.fused


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, r, w: (rms(x + r, w), x + r, x + r),
        lambda x, r, w: (rms(x + r, w), (x + r).view(-1), (x + r).view(2, -1)),
        lambda x, r, w: ((y := rms(h := x + r, w)).view(2, 4, 64), y.clone(), h),
    ],
    ids=["repeated sum", "views of repeated sums", "a view and a clone"],
)
def test_outputs_alias_nothing_and_inputs_are_kept(fn):
    x, r, w = row_inputs(8, 64)
    copies = x.clone(), r.clone()
    run = checked(fn, x, r, w, force=True)
    assert run.site.fused
    assert len({tensor.data_ptr() for tensor in (x, r, *run.output)}) == 5
    assert all(map(torch.equal, (x, r), copies))


def test_an_output_whose_readers_turn_out_to_be_dead():
    def overwritten(x, r, w, projection):
        y, h = add_rms(x, r, w)
        return h.copy_((y @ projection)[:1])

    assert checked(overwritten, *row_inputs(8, 64), rand(64, 64)).site.absorbed == {"add", "next_gemm"}


def test_large_buffers_of_later_layers_are_not_built_early():
    def layers(h, w, projection, positions):
        for offset in range(3):
            mask = (positions[:, None] + offset > positions).to(h.dtype)
            h = h + mask @ (rms(h, w) @ projection)
        return rms(h, w)

    args = rand(2048, 64), rand(64), rand(64, 64), torch.arange(2048, device=DEVICE)
    _, (code,) = run_and_get_code(compile_and_run, layers, *args)
    steps = "".join(
        "m" if mask else "L" for mask in re.findall(r"(= empty_strided\w+\(\(2048, 2048\))|fused_norm_\w+\(", code)
    )
    assert "L" in steps and "m" in steps and "mm" not in steps


def test_inputs_written_in_place():
    def in_place(x, r, w):
        r += x
        x.copy_(rms(r, w))
        return x.clone().mul_(2), r.clone()

    args = row_inputs(8, 64)
    ours, eager = [t.clone() for t in args], [t.clone() for t in args]
    run = compile_and_run(in_place, *ours, force=True)
    wide = in_float64(args)
    assert run.site.absorbed == {"add"}
    assert_contract((run.output, ours), (in_place(*eager), eager), (in_place(*wide), wide))


def test_the_sum_is_read_before_the_weight_exists():
    def block(x, r, w):
        h = x + r
        early = h @ r.T
        return rms(h, w.flip(0)), early

    assert checked(block, *row_inputs(8, 64), force=True).site.absorbed == {"add"}


def test_subgraphs():
    def branches(x, r, w):
        return torch.cond(x.sum() > 0, lambda x, r, w: rms(x + r, w), lambda x, r, w: rms(x - r, w), (x, r, w))

    region = torch.compiler.nested_compile_region(add_rms)
    assert checked(branches, *row_inputs(8, 64)).count("add") == 2
    assert checked(lambda x, r, w: region(*region(x, r, w), w), *row_inputs(8, 64)).count("add") >= 1


@pytest.mark.parametrize("options", [{"freezing": True}, {"memory_planning": True}], ids=str)
def test_inductor_options(options):
    model = torch.nn.Sequential(torch.nn.RMSNorm(64), torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).to(DEVICE).eval()
    assert checked(model, rand(8, 64, dtype=torch.float32), options=options).count() == 2


def test_a_model():
    layers = 2 if DEVICE == "cuda" else 1
    model = decoder("llama", num_hidden_layers=layers).to(DEVICE)
    assert checked(model, tokens(2, 16, device=DEVICE)).count("add") == 2 * layers


@pytest.mark.parametrize("recipe", ["rms_norm", "layer_norm", "checkpoint", "autocast"])
def test_gradients(recipe):
    norm = (lambda h, w: F.layer_norm(h, (64,), w, w)) if recipe == "layer_norm" else rms

    def layer(h, w, up, down):
        # Smooth, or a few signs that round the other way would decide the error, for stock Inductor too.
        return h + (norm(h, w) @ up).tanh() @ down

    def model(h, w, up, down):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=recipe == "autocast"):
            for _ in range(2):
                if recipe == "checkpoint":
                    h = torch.utils.checkpoint.checkpoint(layer, h, w, up, down, use_reentrant=False)
                else:
                    h = layer(h, w, up, down)
            return norm(h, w)

    def gradients(fn, args):
        leaves = [arg.detach().requires_grad_() for arg in args]
        out = fn(*leaves)
        return out, *torch.autograd.grad(out, leaves, direction.to(out.dtype))

    dtype = torch.float32 if recipe in ("autocast", "layer_norm") else torch.bfloat16
    args = (
        rand(256, 64, dtype=dtype),
        rand(64, dtype=dtype),
        rand(64, 96, dtype=dtype) / 8,
        rand(96, 64, dtype=dtype) / 8,
    )
    args, direction = [arg.to(DEVICE) for arg in args], rand(256, 64, device=DEVICE)
    with torch.enable_grad(), fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours = gradients(torch.compile(model, backend="fused_norm"), args)
        assert_contract(ours, gradients(model, args), gradients(model, in_float64(args)))
    assert [(site.fused, "add" in site.absorbed) for site in report.sites] == [
        (True, False),
        (True, True),
        (True, recipe != "checkpoint"),
    ]
