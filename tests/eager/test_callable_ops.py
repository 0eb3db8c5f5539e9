"""The ops that are called by hand: real kernels on a GPU, and their references without one."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    HAS_GPU,
    assert_contract,
    checked,
    compile_and_run,
    error,
    in_float64,
    kernels_run_by,
    rand,
    rms,
    trace,
    weight,
)
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import fused_norm
from fused_norm import compat
from fused_norm.eager import rows, shortcut


@pytest.fixture(autouse=True)
def emulated():
    with fused_norm.config.patch(emulate="sm_90"):
        yield


def tensors(*shapes, **options):
    return [rand(*shape, device=DEVICE, **options) for shape in shapes]


def plain_add_rms(x, r, w, eps, size=None):
    wide = torch.promote_types(x.dtype, torch.float32)
    h = x.to(wide) + r.to(wide)
    y = (h * torch.rsqrt(h[..., :size].square().mean(-1, keepdim=True) + eps)).to(x.dtype)
    return y if w is None else (y * w).to(x.dtype), h.to(x.dtype)


def plain_gemm_rms(a, b, r, w, eps):
    h = a @ b + r
    return h * w, h, (h.to(torch.promote_types(h.dtype, torch.float32)).square().mean(-1) + eps).rsqrt()


# What each means, the shapes of its tensors, and its other arguments.
OPS = {
    "rms_norm": (rms, [(3, 17, 192), (192,)], (0.1,)),
    "fused_add_rms_norm": (plain_add_rms, [(3, 17, 192), (3, 17, 192), (192,)], (0.1,)),
    "layer_norm": (lambda x, w, b, eps: F.layer_norm(x, w.shape, w, b, eps), [(51, 192), (192,), (192,)], (0.1,)),
    "gemm_rms": (plain_gemm_rms, [(51, 64), (64, 192), (51, 192), (192,)], (0.1,)),
}


def with_gradients(fn, inputs, *scalars, order=1):
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        results = outputs = tree_leaves(fn(*leaves, *scalars))
        for level in range(order):
            ends = [each for each in results if each.requires_grad]
            seeds = [torch.arange(each.numel(), device=DEVICE).sin().bfloat16().to(each).view_as(each) for each in ends]
            results = torch.autograd.grad(ends, leaves, seeds, create_graph=level < order - 1, materialize_grads=True)
    return outputs, results


@pytest.mark.parametrize("name", OPS)
def test_results_and_gradients(name):
    (plain, shapes, scalars), ours = OPS[name], getattr(fused_norm, name)
    inputs = tensors(*shapes)
    exact = in_float64(inputs)
    assert_contract(ours(*inputs, *scalars), plain(*inputs, *scalars), plain(*exact, *scalars))
    assert_contract(*(with_gradients(*each, *scalars) for each in ((ours, inputs), (plain, inputs), (plain, exact))))


@pytest.mark.parametrize("width", [32, 768, 5120])
@pytest.mark.parametrize("path", ["kernel", "ATen", "compiled"])
def test_layer_norm_keeps_the_digits_of_rows_far_from_zero(path, width):
    x = 3e6 + 1e3 * torch.arange(64, device=DEVICE)[:, None] + torch.arange(width, device=DEVICE).float() % 32

    def ours(x):
        with fused_norm.config.patch(emulate="sm_90" if path == "kernel" else None):
            return fused_norm.layer_norm(x if path == "kernel" else x.cpu(), None, None, 1e-5).to(DEVICE)

    def native(x):
        return F.layer_norm(x, (width,))

    result = compile_and_run(native, x, force=True).output if path == "compiled" else ours(x)
    assert error(result, native(x.double())) < 1e-6


def test_a_compiled_layer_norm_fuses_its_backward():
    inputs = [each.requires_grad_() for each in (rand(64, 192), rand(192), rand(192))]
    with torch.enable_grad():
        assert trace(lambda *args: fused_norm.layer_norm(*args, 1e-5), *inputs).site.absorbed == {"backward"}


@pytest.mark.parametrize("name", OPS)
def test_second_derivatives_and_transforms(name):
    (plain, shapes, scalars), ours = OPS[name], getattr(fused_norm, name)
    inputs = tensors(*shapes, dtype=torch.float32)

    def tangent(fn):
        return torch.func.jvp(lambda *args: fn(*args, *scalars), tuple(inputs), tuple(each.cos() for each in inputs))

    for results in (lambda fn: with_gradients(fn, inputs, *scalars, order=2), tangent):
        torch.testing.assert_close(results(ours), results(plain), rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("name", [*OPS, "rms_final_reduce"])
def test_opcheck(name):
    _, shapes, scalars = OPS.get(name, (None, [(9, 5)], (0.25, 20.0)))
    with torch.enable_grad():
        inputs = [each.requires_grad_() for each in tensors(*shapes, dtype=torch.float32)]
        results = torch.library.opcheck(getattr(torch.ops.fused_norm, name), (*inputs, *scalars), rtol=1e-4, atol=1e-4)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "change",
    [
        lambda x, r, w: (x[..., 1:], r[..., :-1], w[1:]),
        lambda x, r, w: (x[..., 4:68], r[:, :, 64:128], w[::3]),
        lambda x, r, w: (x.transpose(0, 1), r.transpose(0, 1), None),
        lambda x, r, w: (x[..., ::2], r[..., :1, 96:].expand(3, 17, 96), w[:96].float()),
        lambda x, r, w: (x[0, :1].expand(5, -1), r[0, :5].float(), w),
        lambda x, r, w: (x, r[0], w[None]),
        lambda x, r, w: (x[:0], r[:0], w),
        lambda x, r, w: (x.double(), r.double(), w.double()),
    ],
)
@pytest.mark.parametrize("size", [None, 32])
def test_any_layout_and_dtype(change, size):
    inputs = change(*tensors(*OPS["fused_add_rms_norm"][1]))
    ours = fused_norm.fused_add_rms_norm(*inputs, 0.1, size)
    assert_contract(ours, plain_add_rms(*inputs, 0.1, size), plain_add_rms(*in_float64(inputs), 0.1, size))
    assert all(each.is_contiguous() for each in ours)


def test_the_kernels_run(monkeypatch):
    (x, w), calls = tensors((5, 64), (64,)), []
    for name in "forward", "backward":
        own = getattr(rows, name)
        monkeypatch.setattr(rows, name, lambda *a, own=own, **k: calls.append(own(*a, **k)) or calls[-1])
    with_gradients(fused_norm.rms_norm, (x, w), 0.1)
    assert len(calls) == 2 and all(calls)
    if HAS_GPU:
        names = kernels_run_by(lambda: fused_norm.gemm_rms(x, weight(64, 64, device=DEVICE).T, x, w, 0.1))
        assert [name[:17] for name in names if "fused_norm" in name] == ["fused_norm_skinny", "fused_norm_final_"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_they_join_the_gemms_around_them(dynamic):
    def block(a, first, residual, gamma, second):
        y, h = fused_norm.fused_add_rms_norm(a @ first, residual, gamma, 1e-6)
        return F.gelu(y @ second), torch.ops.fused_norm.layer_norm(h @ second, gamma, gamma, 1e-5)

    run = checked(block, rand(8, 64), weight(64, 64), rand(8, 64), rand(64), weight(64, 64), dynamic=dynamic)
    assert run.sites[0].absorbed == {"gemm", "add", "next_gemm", "activation"} and run.sites[1].fused


def test_integers_are_refused():
    with pytest.raises(TypeError, match="floating-point"):
        fused_norm.rms_norm(ones := torch.ones(8, 8, dtype=torch.int32, device=DEVICE), None, 0.1)
    with pytest.raises(TypeError, match="floating-point"):
        fused_norm.gemm_rms(ones, ones, None, ones[0], 0.1)


def test_a_kernel_that_does_not_build_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(rows, "build_problem_for", lambda *_: "it is broken")
    x, w = tensors((2, 88), (88,))
    try:
        for _ in range(2):
            torch.testing.assert_close(
                fused_norm.rms_norm(x, w, 0.1), F.rms_norm(x.float(), (88,), w.float(), 0.1).to(x.dtype)
            )
    finally:
        rows.forward_kernel.cache_clear()
    assert caplog.text.count("without its kernel, because it is broken") == 1


def test_a_dimension_of_size_one_gets_its_usual_stride():
    (x,) = tensors((3, 2))
    assert fused_norm.rms_norm(x[:1, ::2], None, 0.1).stride() == (1, 1)


@pytest.mark.parametrize("size", [0, -2, 65])
def test_a_variance_size_outside_the_row_is_refused(size):
    with pytest.raises(ValueError, match="from 1 to the width 64"):
        fused_norm.rms_norm(*tensors((2, 64), (64,)), 0.1, size)


def test_what_has_no_ordinary_memory_stays_away_from_the_kernels(monkeypatch):
    x, w = tensors((2, 8), (8,), dtype=torch.float32)
    monkeypatch.setattr(rows, "backward", None)
    with torch.enable_grad():
        ours, plain = (
            torch.autograd.functional.jacobian(lambda x, fn=fn: fn(x, w, 0.1), x, vectorize=True)
            for fn in (fused_norm.rms_norm, rms)
        )
        torch.testing.assert_close(ours, plain)
        leaf = x.clone().requires_grad_()
        assert not torch.autograd.grad(fused_norm.rms_norm(leaf, w, 0.1).sgn().sum(), leaf)[0].any()
    monkeypatch.setattr(rows, "forward", None)
    torch.testing.assert_close(fused_norm.rms_norm(torch._neg_view(x), w, 0.1), rms(-x, w, 0.1))
    torch.testing.assert_close(fused_norm.rms_norm(x, w, torch.tensor(0.1)), rms(x, w, 0.1))
    traced = make_fx(lambda x, w: fused_norm.rms_norm(x, w, 0.1), pre_dispatch=True)(x, w)
    torch.testing.assert_close(traced(2 * x, w), rms(2 * x, w, 0.1))


def test_a_repeated_call_skips_the_checks_and_holds_no_tensor(monkeypatch):
    inputs = tensors(*OPS["fused_add_rms_norm"][1])
    first = fused_norm.fused_add_rms_norm(*inputs, 0.1)
    monkeypatch.setattr(rows, "are_plain", None)
    assert all(map(torch.equal, first, fused_norm.fused_add_rms_norm(*[each.clone() for each in inputs], 0.1)))
    watched = [weakref.ref(each) for each in inputs]
    del inputs
    assert not any(each() is not None for each in watched)


def as_dual(fn, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()), w, 0.1)).tangent


def through_torchscript(fn, x, w):
    with torch.jit.optimized_execution(False):  # only the trace is under test
        return torch.jit.trace(lambda x, w: fn(x, w, 0.1), (x, w))(x.sin(), w)


def gradient_of_weight(fn, x, w):
    with torch.enable_grad():
        return torch.autograd.grad(fn(x, w, 0.1).sum(), w)


@pytest.mark.parametrize(
    "call",
    [
        lambda fn, x, w: fn(x.T, w, 0.1),
        lambda fn, x, w: fn(x, w, 3.0),
        lambda fn, x, w: fn(torch._neg_view(x), w, 0.1),
        lambda fn, x, w: fn(x, w[:1], 0.1),
        lambda fn, x, w: fn(x, w.half(), 0.1),
        lambda fn, x, w: fn(torch.cat([x[0, :1], x.flatten()])[1:].view_as(x), w, 0.1),
        lambda fn, x, w: torch.vmap(lambda each: fn(x, each, 0.1))(x),
        lambda fn, x, w: make_fx(lambda x, w: fn(x, w, 0.1))(x, w)(x.sin(), w),
        lambda fn, x, w: make_fx(lambda x, w: fn(x, w, 0.1), pre_dispatch=True)(x, w)(x.sin(), w),
        pytest.param(
            through_torchscript, marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="it is gone")
        ),
        as_dual,
        gradient_of_weight,
    ],
)
def test_an_earlier_call_does_not_vouch_for_a_different_one(call):
    x, w = tensors((8, 8), (8,), dtype=torch.float32)
    fused_norm.rms_norm(x, w.requires_grad_(), 0.1)
    torch.testing.assert_close(call(fused_norm.rms_norm, x, w), call(rms, x, w))


@pytest.mark.parametrize("tracer", [make_fx, lambda fn: make_fx(fn, pre_dispatch=True)])
def test_a_tracer_sees_the_whole_norm_after_an_earlier_call(tracer):
    """An emulated launch is made of ops, so there the result alone would not tell."""
    x, w = tensors((8, 8), (8,))
    fused_norm.rms_norm(x, w, 0.1)
    traced = tracer(lambda x, w: fused_norm.rms_norm(x, w, 0.1))(x, w)
    assert not [node for node in traced.graph.nodes if node.op == "get_attr"]


def test_an_earlier_call_vouches_for_no_fake_or_nested_one():
    x, r, w = tensors((8, 8), (8, 8), (8,), dtype=torch.float32)
    fused_norm.fused_add_rms_norm(x, r, w, 0.1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert isinstance(fused_norm.fused_add_rms_norm(x, r, w, 0.1)[0], FakeTensor)
    with pytest.raises(RuntimeError):
        fused_norm.fused_add_rms_norm(x, torch.nested.nested_tensor(list(r)), w, 0.1)


def test_calls_that_take_turns_make_each_guard_once(monkeypatch):
    (x, w), made = tensors((3, 40), (40,)), []
    monkeypatch.setattr(shortcut, "_shortcuts", {})
    monkeypatch.setattr(compat, "guard_on", lambda each, own=compat.guard_on: made.append(1) or own(each))
    for _ in range(3):
        fused_norm.rms_norm(x, w, 0.1)
        fused_norm.rms_norm(x, w.float(), 0.1)
        fused_norm.rms_norm(x, w, 0.1, 40)
        fused_norm.fused_add_rms_norm(x, x, w, 0.1)
    assert len(made) == 2


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
def test_the_first_call_may_be_in_a_cuda_graph():
    (x, w), graph = tensors((5, 1096), (1096,)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [fused_norm.rms_norm(x, w, 0.1) for _ in range(2)]
    x.normal_()
    graph.replay()
    for y in results:
        assert_contract(y, rms(x, w, 0.1), rms(x.double(), w.double(), 0.1))
