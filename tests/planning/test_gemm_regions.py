"""Whatever pointwise work stands between a GEMM, a norm and the next GEMM rides along, on every route."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, checked, compile_and_run, in_float64, rand, rms, trace, weight
from quantizers import QUANTIZERS
from test_regions import AFTER, BEFORE, N, inputs, kernels
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.fx_passes import post_grad

import fused_norm
from fused_norm.ops.gemm.call import gemm

WHOLE = {"gemm", "add", "next_gemm", "activation"}
BRANCHES = [name for name in BEFORE if name != "some of each sample's rows"]


def block(before, after):
    def fn(a, r, w, gate, first, second):
        h = BEFORE[before](F.linear(a, first, w), r, w, gate)
        y = AFTER[after](h, w, gate)
        return F.linear(y, second).relu().square() if isinstance(y, torch.Tensor) else y, h

    return fn


def block_inputs(*leading, **options):
    return *inputs(*leading, **options), weight(N, N, **options), weight(2 * N, N, **options)


@pytest.fixture
def cublas_from_66_rows(monkeypatch):
    monkeypatch.setattr("fused_norm.planning.costs.MOST_ROWS", 66)


@pytest.mark.parametrize(("before", "after"), list(itertools.product(BRANCHES, ["rms", "modulated"])))
def test_any_branch_joins_both_gemms(before, after):
    run = checked(block(before, after), *block_inputs(), force=True)
    assert run.count(*WHOLE) == 1 and kernels(run) == [gemm, gemm]


@pytest.mark.parametrize(("before", "after"), list(zip(BRANCHES, itertools.cycle(AFTER))))
def test_on_the_route_to_cublas(before, after, cublas_from_66_rows):
    assert checked(block(before, after), *block_inputs(3, 30), force=True, dynamic=True).count("gemm", "add")


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [("gate of each sample", "modulated"), ("layer scale", "rms"), ("table of positions", "rms")][
        : 3 if DEVICE == "cuda" else 1
    ],
)
def test_one_compiled_graph_takes_each_route(before, after, trains):
    def results(fn, args):
        leaves = [each.detach().requires_grad_(trains) for each in args]
        with torch.set_grad_enabled(trains):
            outputs = fn(*leaves)
            gradients = torch.autograd.grad(outputs, leaves, outputs, materialize_grads=True) if trains else [args[0]]
        return outputs, torch.cat([each.flatten() for each in gradients])

    fn = block(before, after)
    compiled = torch.compile(fn, backend="fused_norm", dynamic=True)
    for shape in (3, 50), (2, 7), (5, 201):
        args = block_inputs(*shape, device=DEVICE)
        with fused_norm.config.patch(emulate="sm_90", force=True):
            assert_contract(results(compiled, args), results(fn, args), results(fn, in_float64(args)))


def test_rstd_is_deferred_past_any_factor():
    def fn(a, r, w, gate, first, second):
        h = r + gate * F.linear(a, first)
        return F.linear(rms(h, w) * (1 + gate), second), h

    run = checked(fn, *block_inputs(), force=True)
    assert run.site.reason is None and run.graphs[0].find_nodes(op="call_function", target=gemm)[0].kwargs["defers"]


def test_rstd_is_not_applied_to_a_gemm_that_reads_the_sum_by_another_way():
    def fn(a, r, w, gate, first, second):
        h = r + F.linear(a, first)
        return F.linear(rms(h, w) * gate, second), F.linear(h.relu(), first)

    assert checked(fn, *block_inputs(), force=True).count("gemm", "next_gemm")


@torch.compiler.allow_in_graph
def copied_by_triton(x):
    launch = dict(kernel_idx=0, constant_args_idx=0, grid=[(1,)], tma_descriptor_metadata={})
    tensors = {"x": x, "out": torch.empty_like(x)}
    return triton_kernel_wrap.triton_kernel_wrapper_functional(**launch, kwargs=tensors, tensors_to_clone=["out"])[
        "out"
    ]


@torch.library.custom_op("tests::is_large", mutates_args=())
def is_large(x: torch.Tensor) -> int:
    return int(x.abs().max() > 50)


is_large.register_fake(lambda x: torch.library.get_ctx().new_dynamic_size())


@pytest.fixture
def emulated_triton(monkeypatch):
    def copy(kwargs, **_):
        kwargs["out"].copy_(kwargs["x"])

    monkeypatch.setattr(triton_kernel_wrap, "triton_kernel_wrapper_mutation", copy)
    for name in "reinplace_inplaceable_ops", "decompose_triton_kernel_wrapper_functional":
        monkeypatch.setattr(post_grad, name, lambda *_: None)


@pytest.mark.parametrize("reads_product", [False, True])
@pytest.mark.parametrize("read", [copied_by_triton, lambda x: torch.ones(1) + is_large(x)], ids=["triton", "number"])
def test_an_op_that_returns_no_tensor_reads_normalised_values(read, reads_product, emulated_triton):
    def fn(a, r, w, gate, first, second):
        y = rms(r * 256 + F.linear(a, first), w)
        product = F.linear(y, second)
        return product.relu(), read(product if reads_product else y)

    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        assert checked(fn, *block_inputs(), force=True).count("gemm", "add")


@pytest.mark.parametrize("widths", [[2 * N], [N // 2], [N // 2, N]])
def test_gemms_may_read_a_norm_in_rows_of_another_width(widths):
    def fn(a, r, w, gate, first, second):
        y = rms(r + F.linear(a, first), w)
        return [(y.view(-1, width) * 2) @ second[:width] for width in widths]

    assert checked(fn, *block_inputs(2, 5), force=True).count("gemm", "add")


def test_a_merged_product_may_be_returned_and_then_reshaped_and_halved():
    def fn(a, r, w, gate, first, second):
        product = F.linear(rms(r + F.linear(a, first), w), second)
        left, right = product.flatten(0, 1).chunk(2, -1)
        return F.silu(left) * right, product

    assert checked(fn, *block_inputs(), force=True).count("gemm", "add", "next_gemm")


def test_an_epilogue_may_read_the_sum_before_its_norm():
    def fn(a, r, w, gate, first, second):
        h = r + F.linear(a, first)
        return h * F.linear(rms(h, w), first).sigmoid()

    run = checked(fn, *block_inputs(), force=True)
    assert run.site.absorbed == WHOLE and kernels(run) == [gemm, gemm]


def test_of_parallel_branches_the_last_takes_the_sum():
    def fn(a, r, w, gate, first, second):
        return rms(r + F.linear(a, first) + F.linear(r, second[:N]), w)

    run = checked(fn, *block_inputs(), force=True)
    assert run.site.absorbed == {"gemm", "add"} and kernels(run) == [torch.ops.aten.mm.default, gemm]


@pytest.mark.parametrize("route", ["ours", "cublas"])
@pytest.mark.parametrize("name", ["per token", "torchao per tensor"])
def test_a_quantizer_follows_a_gemm_and_its_norm(name, route, cublas_from_66_rows):
    def normalised(a, r, w, gate, first, _):
        return rms(h := r + gate * F.linear(a, first), w), h

    def fn(*args):
        y, h = normalised(*args)
        return y, h, QUANTIZERS[name](y, None)

    args = block_inputs(3, 5 if route == "ours" else 30)
    for each in args[:2]:
        torch._dynamo.mark_dynamic(each, 1)
    run = trace(fn, *args, force=True)
    y, _, quantized = run.output
    assert run.site.absorbed == {"gemm", "add", "quant"}
    assert_contract(run.output[:2], fn(*args)[:2], normalised(*in_float64(args)))
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(quantized, QUANTIZERS[name](y, None), strict=True))


ACTIVATED = {
    "relu": lambda a, w, v: F.linear(a, w).relu(),
    "leaky relu": lambda a, w, v: F.leaky_relu(F.linear(a, w)),
    "mish": lambda a, w, v: F.mish(F.linear(a, w)),
    "quick gelu": lambda a, w, v: (x := F.linear(a, w, w[:, 0].contiguous())) * torch.sigmoid(1.702 * x),
    "gated": lambda a, w, v: F.silu(F.linear(a, w)) * F.linear(a, v),
    "halves": lambda a, w, v: (x := F.linear(a, w))[..., :N] * x[..., N:].sigmoid(),
}


@pytest.mark.parametrize("name", ACTIVATED)
def test_a_gemm_with_an_activation_needs_no_norm(name):
    args = rand(3, 50, N, device=DEVICE), *(weight(2 * N, N, device=DEVICE) for _ in range(2))
    run = checked(ACTIVATED[name], *args, force=True, runner=compile_and_run if DEVICE == "cuda" else trace)
    assert (run.site.kind, run.site.fused, run.site.absorbed) == ("gemm", True, {"gemm", "activation"})
    assert "0 of 0 norms and 1 of 1 GEMMs with no norm fused" in str(fused_norm.Report(run.sites))


@pytest.mark.parametrize(("m", "code"), [(8192, None), (600, "not-faster")])
def test_such_a_gemm_is_taken_where_it_pays(m, code):
    args = (torch.empty(*shape, dtype=torch.bfloat16, device="meta") for shape in [(m, 1024), (4096, 1024), (1,)])
    (site,) = fused_norm.explain(ACTIVATED["relu"], *args).sites
    assert (site.fused, site.code) == (code is None, code)


def test_a_product_of_data_dependent_width_stays_with_cublas():
    def fn(a, r, w, table):
        return F.linear(rms(a + r, w), table[table[:, 0] > 0]).relu()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert checked(fn, *inputs()[:3], weight(N, N), force=True).site.absorbed == {"add"}


def test_a_softmax_is_no_activation():
    assert not trace(lambda a, w: F.linear(a, w).softmax(-1), rand(8, N), weight(N, N), force=True).sites


@pytest.mark.parametrize("shape", [(-1, 2, N), (2, -1, N), (-1, 2 * N), (-1, 2, N // 2)])
def test_a_reshape_that_divides_a_dynamic_size(shape):
    def fn(a, r, first):
        h = (F.linear(a, first) + r).view(shape)
        return F.layer_norm(h, h.shape[-1:]), F.linear(a, first.T).view(shape).sigmoid()

    checked(fn, rand(6, N), rand(6, N), weight(N, N), force=True, dynamic=True)


def attention_with_copies(leak):
    def fn(x, w, *projections):
        y = F.layer_norm(x, (N,), w)
        q, k, v = (
            F.linear(y, each).mul(0.5).unflatten(-1, (2, -1)).transpose(1, 2).contiguous() for each in projections
        )
        heads = F.scaled_dot_product_attention(q, k, v)
        return F.linear(heads.transpose(1, 2).flatten(2), projections[0]), leak(k, heads)

    return fn


@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_reads_queries_keys_and_values_where_the_gemms_leave_them(dynamic):
    args = rand(3, 20, N), rand(N), *(weight(N, N) for _ in range(3))
    for each in args:
        torch._dynamo.mark_static(each, each.ndim - 1)
    run = checked(attention_with_copies(lambda *_: ()), *args, force=True, dynamic=dynamic)
    assert torch.ops.aten.clone.default not in kernels(run) and kernels(run).count(gemm) == 3


@pytest.mark.parametrize("leak", [lambda k, heads: (), lambda k, heads: [k], lambda k, heads: [heads]])
def test_what_attention_shares_with_other_readers_keeps_its_layout(leak):
    fn, args = attention_with_copies(leak), (rand(3, 20, N), rand(N), *(weight(N, N) for _ in range(3)))
    args = [each.to(DEVICE) for each in args]
    run = checked(fn, *args, force=True, runner=compile_and_run)
    assert [each.stride() for each in run.output[1]] == [each.stride() for each in fn(*args)[1]]


@pytest.mark.parametrize("defers", [False, True])
def test_a_residual_with_its_batch_and_tokens_swapped_stays_out_of_the_gemm(defers):
    def fn(a, residual, w, first, second):
        y = rms(residual.transpose(0, 1) + F.linear(a, first), w)
        return F.linear(y, second) if defers else y

    run = checked(fn, rand(5, 3, N), rand(3, 5, N), rand(N), weight(N, N), weight(N, N), force=True)
    assert run.site.fused and "gemm" not in run.site.absorbed
