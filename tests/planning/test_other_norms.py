"""Norms on the branch, gated and grouped norms, L2 norms, and norms whose weight comes first."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DEVICE,
    assert_contract,
    block_inputs,
    checked,
    compile_and_run,
    decoder,
    in_float64,
    rand,
    rms,
    tokens,
    trace,
)
from torch.utils._pytree import tree_leaves

from fused_norm.ops.definition import from_nodes
from fused_norm.ops.rows import RowsCall
from fused_norm.ops.rows import rows as rows_op


def computing_ops(run):
    return [node.target for node in run.graphs[0].nodes if not getattr(node.target, "is_view", True)]


def sandwich(x, residual, first, second):
    h = residual + rms(x, 1 + first.float(), eps=0.3).to(x.dtype)
    return rms(h, second), h


def norm_add(x, residual, first, _):
    return rms(x, first) + residual


def layer_norm_add(x, residual, first, second):
    return residual + F.layer_norm(x, x.shape[-1:], first, second)


def gate_before(x, z, weight, _):
    return rms(x.float() * F.silu(z.float()), weight).to(x.dtype)


def gate_after(x, z, weight, _):
    return (rms(x, weight) * F.gelu(z.float())).to(x.dtype)


def grouped(x, z, weight, _):
    return weight * F.rms_norm(x.unflatten(-1, (4, -1)), (24,), eps=0.1).flatten(-2)


def grouped_and_gated(x, z, weight, _):
    return rms(x.unflatten(-1, (4, -1)), weight.view(4, -1)).flatten(-2) * F.silu(z)


def weight_before(x, _, weight, bias):
    return F.rms_norm(weight * x, (96,), eps=0.1) + bias


def add_then_weight(x, residual, weight, _):
    h = x + residual
    return F.rms_norm((h.float() * (1 + weight).float()).to(h.dtype), (96,), eps=0.1), h


def add_then_l2(x, residual, weight, _):
    h = (x + residual).float()
    return (h * (h.square().sum(-1, keepdim=True) + 9).rsqrt()).to(x.dtype) * weight


FORMS = {
    sandwich: [{"add"}, {"add"}],
    norm_add: [{"add"}],
    layer_norm_add: [{"add"}],
    gate_before: [{"activation"}],
    gate_after: [{"activation"}],
    weight_before: [set()],
    add_then_weight: [{"add"}],
    add_then_l2: [{"add"}],
    grouped: [set()],
    grouped_and_gated: [{"activation"}],
}
forms = pytest.mark.parametrize("fn", FORMS, ids=lambda each: each.__name__)


def inputs(*leading, **kwargs):
    """The second is a slice, as a gate is of its projection."""
    return (
        rand(*leading, 96, **kwargs),
        rand(*leading, 200, **kwargs)[..., 8:104],
        rand(96, **kwargs),
        rand(96, **kwargs),
    )


@pytest.mark.parametrize(("leading", "dynamic"), [((1, 1), False), ((3, 5), False), ((3, 5), True)])
@forms
def test_each_is_one_pass(fn, leading, dynamic):
    run = checked(fn, *inputs(*leading), dynamic=dynamic)
    assert [site.absorbed for site in run.sites if site.fused] == FORMS[fn]
    assert computing_ops(run) == [rows_op]


@pytest.mark.slow
@forms
def test_compiled_for_training(fn):
    def with_gradients(outputs, leaves):
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        seeds = [torch.linspace(-1, 1, 96, device=DEVICE).bfloat16().to(each.dtype).expand_as(each) for each in outputs]
        return outputs, [
            each for each in torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if each is not None
        ]

    args = inputs(3, 50, device=DEVICE)
    with torch.enable_grad():
        leaves, exact = ([each.detach().requires_grad_() for each in group] for group in (args, in_float64(args)))
        run = compile_and_run(fn, *leaves)
        results = (with_gradients(*each) for each in ((run.output, leaves), (fn(*leaves), leaves), (fn(*exact), exact)))
        assert_contract(*results)
    assert [site.absorbed - {"backward"} for site in run.sites if site.fused] == FORMS[fn]


@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize(
    ("family", "name", "sizes"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", {}),
        ("zamba2", "Zamba2RMSNormGated", {"group_size": 32}),
        ("falcon_h1", "FalconH1RMSNormGated", {"n_groups": 1}),
        ("falcon_h1", "FalconH1RMSNormGated", {"n_groups": 3}),
    ],
)
def test_transformers_gated_norms(family, name, sizes, norm_before_gate):
    module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(96, **sizes)
    x, z, module.weight.data, _ = inputs(2, 5)
    module.norm_before_gate = norm_before_gate
    run = checked(module, x, z)
    assert run.count("activation") == 1 and computing_ops(run) == [rows_op]


@pytest.mark.parametrize(("family", "with_add"), [("gemma3_text", 8), ("olmo2", 5)])
def test_models_by_default(family, with_add):
    assert checked(decoder(family), tokens(2, 9)).count("add") == with_add


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, r, w, v: (rms(x, w) + r[0], rms(x, v) - r),
        lambda x, r, w, v: ((y := rms(x, w)), rms(y + r, v)),
        lambda x, r, w, v: rms(torch.add(r, rms(x, w), alpha=2), v),
        lambda x, r, w, v: rms(rms(x, w) + 0.5 * r, v),
        lambda x, r, w, v: rms(r / 2 + rms(x, w), v),
        lambda x, r, w, v: rms(r - rms(x, w), v),
        lambda x, r, w, v: rms(rms(x, w) - r, v),
        lambda x, r, w, v: rms(torch.add(rms(x, w), r, alpha=2), v),
        lambda x, r, w, v: rms(F.layer_norm(x, (96,), w) + r, v),
        lambda x, r, w, v: rms(rms(x, w) + rms(r, v), v),
        lambda x, r, w, v: x * (rstd := (x.square().mean(-1, True) + 1).rsqrt()) + r * rstd,
        lambda x, r, w, v: x * (rstd := (x.square().mean(-1, True) + 1).rsqrt()) * F.silu(r * rstd),
        lambda x, r, w, v: rms(x * F.silu(r[0]), w),
        lambda x, r, w, v: rms(x * F.silu(x), w),
        lambda x, r, w, v: (y := rms(x, w)) * F.silu(y),
        lambda x, r, w, v: rms(x.unflatten(-1, (4, -1)), w[:24]).flatten(-2) * F.silu(r),
        lambda x, r, w, v: F.rms_norm(x.unflatten(-1, (4, -1)), (24,), eps=0.1).transpose(-1, -2).flatten(-2) * w,
        lambda x, r, w, v: rms((x + r) * w, v),
        lambda x, r, w, v: F.layer_norm((x + r) * w, (96,), bias=v),
        lambda x, r, w, v: F.rms_norm(x[..., :1] * w, (96,), eps=0.1),
        lambda x, r, w, v: F.rms_norm((x + r[0]) * w, (96,), eps=0.1),
        lambda x, r, w, v: ((scaled := (x + r) * w), F.rms_norm(scaled, (96,), eps=0.1)),
        lambda x, r, w, v: F.rms_norm((h := x + r) * h[0, 0], (96,), eps=0.1),
        lambda x, r, w, v: F.rms_norm(x * w, (5, 96), eps=0.1),
        lambda x, r, w, v: F.rms_norm(x * r[0], (5, 96), eps=0.1),
        lambda x, r, w, v: F.rms_norm(w * v, (96,), eps=0.1),
        lambda x, r, w, v: (x + r) * ((x + r) * w).square().mean(-1, True).rsqrt(),
    ],
)
def test_near_misses_keep_their_meaning(fn):
    checked(fn, *inputs(3, 5, dtype=torch.float32), force=True)


@pytest.mark.parametrize(("rows", "dynamic"), [(9, False), (300, False), (100, True)])
@pytest.mark.slow
def test_an_l2_norm_between_gemms_keeps_its_own_scale(rows, dynamic):
    def block(a, w_out, residual, gamma, w_gate, w_up):
        y = F.normalize(F.linear(a, w_out) + residual, dim=-1) * gamma
        return F.silu(F.linear(y, w_gate)) * F.linear(y, w_up)

    args = block_inputs(rows, device=DEVICE)
    site = checked(block, *args, runner=compile_and_run, force=True, dynamic=dynamic).site
    assert (site.kind, site.absorbed) == ("l2_norm", {"gemm", "add", "next_gemm", "activation"})


def test_the_switch_for_gates():
    assert "config.gated_norm is off" in trace(gate_before, *inputs(5), gated_norm=False).site.reason


@pytest.mark.parametrize(
    "fn",
    [lambda x, r, w, v: rms(x + r, w), *(each for each in FORMS if each is not grouped)],
    ids=lambda each: each.__name__,
)
def test_under_batch_invariance_a_broadcast_that_one_row_hides_changes_no_bit(fn):
    x, r, w, v = inputs(4, 5)

    def first_entry(batch):
        run = trace(lambda x, r: fn(x, r, w, v), x[:batch], r[:1], batch_invariant=True)
        return tree_leaves(run.output)[0][0]

    assert torch.equal(first_entry(1), first_entry(4))


@pytest.mark.parametrize("branch", [lambda x: x + x.flip(-1), lambda x: x * 0.3], ids=["a sum", "scaled"])
def test_under_batch_invariance_an_add_of_computed_values_stays_apart(branch):
    x, r, w, _ = inputs(4, 5)
    for batch in 1, 4:
        site = trace(lambda x, r: rms(branch(x) + r, w), x[:batch], r[:1], batch_invariant=True).site
        assert (site.fused, site.absorbed) == (True, set())


def test_under_batch_invariance_a_scale_for_each_sample_is_no_weight():
    def adaptive(x, modulation):
        scale, shift = modulation[:, None].chunk(2, -1)
        return F.layer_norm(x, (96,)) * (1 + scale) + shift

    x, modulation = rand(4, 6, 96), rand(4, 192)
    one, many = (trace(adaptive, x[:batch], modulation[:batch], batch_invariant=True).output[0] for batch in (1, 4))
    assert torch.equal(one, many)


def test_under_batch_invariance_the_kernel_does_not_follow_the_row_stride():
    x, w = rand(4, 100)[:, :96], rand(96)
    graphs = [trace(rms, x[:rows], w, batch_invariant=True).graphs[0] for rows in (1, 4)]
    one, many = (
        from_nodes(RowsCall, node.args, node.kwargs).spec()
        for graph in graphs
        for node in graph.find_nodes(op="call_function", target=rows_op)
    )
    assert one == many


def test_a_single_group_with_no_gate_takes_in_the_add_before_it():
    run = checked(lambda x, r, w, _: rms((x + r).view(3, 5, 1, 96), w).view(3, 5, 96), *inputs(3, 5))
    assert run.site.absorbed == {"add"}
