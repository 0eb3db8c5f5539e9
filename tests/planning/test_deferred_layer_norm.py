"""GEMM -> LayerNorm -> GEMMs, with the mean and rstd applied after the second product."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, checked, compile_and_run, rand, trace, weight

import fused_norm
from fused_norm.ops.gemm.call import gemm

ROWS, N = 70, 328


def mlp(y, w, b):
    return F.gelu(F.linear(y, w, b))


NORMS = {
    "affine": lambda h, gamma, beta: F.layer_norm(h, gamma.shape, gamma, beta, 1e-12),
    "bare": lambda h, gamma, beta: F.layer_norm(h, gamma.shape),
    "no bias": lambda h, gamma, beta: F.layer_norm(h, gamma.shape, gamma),
    "computed": lambda h, gamma, beta: F.layer_norm(h, gamma.shape) * (1 + gamma[None]) + beta * 0.5,
}
READERS = {
    "mlp": mlp,
    "three": lambda y, w, b: (F.linear(y, w[:64], b[:64]), F.linear(y, w[64:128], b[64:128]), F.linear(y, w[128:])),
    "halves": lambda y, w, b: (lambda gate, up: F.silu(gate) * up)(*F.linear(y, w, b).chunk(2, -1)),
    "by columns": lambda y, w, b: torch.addmm(b[:N], y, w.view(N, -1)[:, :N], alpha=0.5, beta=-2),
}


def block(norm=NORMS["affine"], reader=mlp):
    def fn(a, first, residual, gamma, beta, w, b):
        h = F.linear(a, first) + residual
        return reader(norm(h, gamma, beta), w, b), h

    return fn


def inputs(rows=ROWS, width=N, hidden=384, **options):
    a, first, residual = rand(rows, 64, **options), weight(width, 64, **options), rand(rows, width, **options)
    vectors = rand(width, **options), rand(width, **options)
    return [a, first, residual, *vectors, weight(hidden, width, **options), rand(hidden, **options)]


def is_deferred(run):
    (graph,) = run.graphs
    return any(node.kwargs.get("centers") for node in graph.find_nodes(op="call_function", target=gemm))


@pytest.mark.parametrize(("norm", "reader"), list(zip(NORMS, READERS, strict=True)))
def test_it_is_deferred(norm, reader):
    run = checked(block(NORMS[norm], READERS[reader]), *inputs(), force=True)
    assert run.count("gemm", "add", "next_gemm") == 1 and is_deferred(run)


def far_from_zero(a, first, residual, *_):
    """With a branch too small to be rounded into the sum, eager has no error there to excuse ours."""
    first.zero_()
    residual += 60


def constant_rows(a, first, residual, *_):
    a[::2], residual[::2] = 0, 3


def huge_channel(a, first, residual, gamma, *_):
    residual[:, 0], gamma[0] = 3000, 1e-3


def coherent_weights(a, first, residual, gamma, beta, w, b):
    residual += 5
    for each in (gamma, beta, w):
        each.abs_()


@pytest.mark.parametrize("spoil", [far_from_zero, constant_rows, huge_channel, coherent_weights])
def test_the_contract_holds_on_hard_inputs(spoil):
    spoil(*(args := inputs(device=DEVICE)))
    run = checked(block(), *args, runner=compile_and_run, force=True)
    assert run.count("gemm", "add", "next_gemm") == 1 and run.site.reason is None


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (block(), {"dtype": torch.float16}, "computed in bfloat16"),
        (block(), {"rows": 16}, "few rows"),
        (block(lambda h, gamma, beta: F.layer_norm(h, gamma.shape, gamma, beta).relu()), {}, "does not commute"),
        (lambda *args: block()(*args)[0], {}, "only the LayerNorm reads"),
    ],
)
def test_it_is_stored_where_deferring_would_lose(fn, options, reason):
    run = checked(fn, *inputs(**options), force=True)
    assert run.count("gemm", "add", "next_gemm") == 1 and not is_deferred(run) and reason in run.site.reason


def test_a_dynamic_row_count_keeps_the_weights_as_they_are():
    torch._dynamo.mark_dynamic((args := inputs())[0], 0)
    run = trace(block(), *args, dynamic=True, force=True)
    assert run.count("gemm", "add", "next_gemm") == 1 and not is_deferred(run)


@pytest.mark.parametrize(("rows", "pays"), [(25216, True), (16384, False), (2048, False)])
def test_it_is_deferred_only_where_the_rows_outweigh_the_weights(rows, pays):
    (site,) = fused_norm.explain(block(), *inputs(rows, 768, 3072, device="meta")).sites
    assert site.fused and (site.reason is None) == pays


def test_a_weight_is_transposed_on_its_gemms_stream():
    def fn(*args):
        with torch.fx.traceback.annotate({"stream": 1}):
            return block(reader=lambda y, w, b: y @ w)(*args)

    run = checked(fn, *inputs(hidden=N), force=True)
    (copy,) = run.graphs[0].find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    assert is_deferred(run) and copy.meta.get("custom") == {"stream": 1}


def test_freezing_builds_no_kernel_for_a_norm_without_its_weight(monkeypatch):
    monkeypatch.setattr("fused_norm.passes.freezing.best_plan", lambda *_: pytest.fail("no GEMM is near"))
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.RMSNorm(64)).to(DEVICE, torch.bfloat16)
    with torch._inductor.config.patch(freezing=True):
        assert compile_and_run(model, rand(5, 64, device=DEVICE)).count() == 2


def post_norm_layers(a, first, residual, gamma, beta, w, b):
    y = NORMS["affine"](F.linear(a, first) + residual, gamma, beta)
    for norm in NORMS["computed"], NORMS["bare"], NORMS["no bias"]:
        y = norm(mlp(y, w, b) @ w + y, gamma, beta)
    return y


def test_a_post_norm_is_computed_again_in_the_next_residual_add():
    run = checked(post_norm_layers, *inputs(), force=True)
    centering = [node for node in run.graphs[0].nodes if node.kwargs.get("centers")]
    assert (run.count("gemm", "add"), len(centering)) == (4, 3)


def test_compiled_post_norms():
    assert checked(post_norm_layers, *inputs(device=DEVICE), runner=compile_and_run, force=True).count("gemm") == 4


def test_a_post_norm_of_flat_rows_may_be_added_to_a_batch():
    def fn(a, first, residual, gamma, beta, w, b):
        h = (F.linear(a, first) + residual).view(2, -1, N)
        y = NORMS["affine"](h.flatten(0, 1), gamma, beta).view_as(h)
        return NORMS["bare"](mlp(y, w, b) @ w + y, gamma, beta)

    run = checked(fn, *inputs(), force=True)
    assert run.count("gemm", "add") == 2 and is_deferred(run)


def test_static_rows_may_be_added_to_a_dynamic_batch():
    def fn(a, first, residual, gamma, beta, w, b, of_each_sample):
        y, shape = NORMS["affine"](F.linear(a, first) + residual, gamma, beta), (len(of_each_sample), -1, N)
        return NORMS["bare"]((mlp(y, w, b) @ w).view(shape) + y.view(shape) + of_each_sample, gamma, beta)

    torch._dynamo.mark_dynamic(of_each_sample := rand(5, 1, N), 0)
    assert is_deferred(checked(fn, *inputs(), of_each_sample, dynamic=None, force=True))
