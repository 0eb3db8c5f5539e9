"""A first stage that the model spells out, through `gemm_rms` or by hand, is one GEMM of ours by default."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, block_inputs, checked, compile_and_run, in_float64, trace

import fused_norm
from fused_norm.program.ir import Program


def alone(a, first, residual, gamma, *_):
    return fused_norm.gemm_rms(a, first.T, residual, gamma, 1e-6)


def without_residual(a, first, _, gamma, *__):
    return alone(a, first, None, gamma)


def before_a_gemm(a, first, residual, gamma, second, _):
    scaled, h, rstd = alone(a, first, residual, gamma)
    return (F.linear(scaled, second) * rstd[:, None]).to(a.dtype), h


def by_hand(a, first, residual, gamma, *_):
    h = F.linear(a[None], first) + residual[None]
    return (1 + gamma) * h, torch.rsqrt(h.to(torch.promote_types(h.dtype, torch.float32)).square().sum(-1, True) + 0.5)


def is_deferred(run):
    calls = run.graphs[0].find_nodes(op="call_function", target=torch.ops.fused_norm._gemm.default)
    programs = (Program.from_text(call.kwargs["text"]) for call in calls if call.kwargs.get("defers"))
    return any(each.follows(step, each.norms) for each in programs for step, _ in each.whole_stores)


@pytest.mark.parametrize("fn", [alone, without_residual, before_a_gemm, by_hand])
def test_the_weighted_sum_comes_from_our_gemm(fn):
    run = checked(fn, *block_inputs(8))
    assert is_deferred(run) and run.site.kind == "statistic"
    assert run.site.absorbed == ({"gemm"} if fn is without_residual else {"gemm", "add"})


@pytest.mark.parametrize("rows", [8, 300])
def test_through_all_of_inductor(rows):
    run = checked(alone, *block_inputs(rows, device=DEVICE), runner=compile_and_run, force=rows > 64)
    assert run.site.absorbed == {"gemm", "add"} and run.site.reason is None


def test_a_dynamic_graph_keeps_the_weight_apart():
    run = checked(alone, *block_inputs(8), dynamic=True, force=True)
    assert not is_deferred(run) and "row count is dynamic" in run.site.reason


def test_a_product_that_is_kept_wide_is_not_taken():
    def fn(a, first, residual, gamma, *_):
        return by_hand(a, first, residual, gamma.to(torch.promote_types(gamma.dtype, torch.float32)))

    assert not is_deferred(checked(fn, *block_inputs(8), force=True))


@torch.enable_grad()
def test_gradients():
    def gradients(fn, args):
        leaves = [each.detach().requires_grad_() for each in args[:4]]
        return torch.autograd.grad(sum(each.double().sin().sum() for each in fn(*leaves)), leaves)

    args = block_inputs(8)
    ours = gradients(lambda *leaves: trace(alone, *leaves, force=True).output, args)
    assert_contract(ours, gradients(alone, args), gradients(alone, in_float64(args)))
