"""A rewrite keeps to what the user's code says about streams, memory pools, grad mode, autocast and in-place writes."""

import pytest
import torch
from helpers import add_rms, assert_contract, checked, in_float64, rand, rms, row_inputs, trace

# As Dynamo marks the steps under `torch.cuda.stream` and `torch.cuda.use_mem_pool`.
PLACEMENTS = {"different streams": {"stream": 1}, "different memory pools": {"mempool": 0, "mempool_device": 0}}


@pytest.mark.parametrize("reason", PLACEMENTS)
def test_a_cast_of_the_sum_is_stored_where_it_was_asked_for(reason):
    def block(x, r, w):
        h = x + r
        with torch.fx.traceback.annotate(PLACEMENTS[reason]):
            narrow = h.half()
        return rms(h, w), narrow

    run = checked(block, *row_inputs(8, 64, dtype=torch.float32), force=True)
    (_, narrow), *_ = run.graphs[0].output_node().args
    assert narrow.meta["custom"] == PLACEMENTS[reason] and reason in run.site.reason


@pytest.mark.parametrize("reason", PLACEMENTS)
def test_an_add_on_another_stream_or_in_another_pool_stays_there(reason):
    def block(x, r, w):
        with torch.fx.traceback.annotate(PLACEMENTS[reason]):
            h = x + r
        return rms(h, w), h

    site = checked(block, *row_inputs(8, 64), force=True).site
    assert (site.fused, site.absorbed) == (True, set())
    assert reason in site.reason


def test_an_add_is_not_moved_past_the_freeing_of_its_operand():
    def block(x, r, w):
        h = x + r
        torch.ops.inductor.resize_storage_bytes_(x, 0)  # as FSDP frees a parameter
        return rms(h, w), h

    args = row_inputs(8, 64)
    eager, truth = add_rms(*args), add_rms(*in_float64(args))
    run = trace(block, *args, force=True)
    assert_contract(run.output, eager, truth)
    assert (run.site.fused, run.site.absorbed) == (True, set())
    assert "in-place operation" in run.site.reason


def test_an_add_is_not_moved_past_a_write_to_its_operand():
    def block(x, r, w):
        h = x + r
        x.zero_()
        return rms(h, w), h

    args = row_inputs(8, 64)
    eager, truth = add_rms(*args), add_rms(*in_float64(args))
    run = trace(block, *args, force=True)
    assert_contract(run.output, eager, truth)
    assert run.site.fused and not args[0].any()


def output_written_in_place(x, r, w):
    return rms(x + r, w).mul_(3).tanh_()


def add_without_grad(x, r, w):
    with torch.no_grad():
        h = x + r
    return rms(h, w) + x * r


def statistic_without_grad(x, r, w):
    h = x + r
    with torch.no_grad():
        rstd = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return h * rstd * w


def norm_outside_autocast(x, r, w):
    with torch.autocast("cpu", torch.bfloat16):
        h = x @ r / 8
        with torch.autocast("cpu", enabled=False):
            return rms(h.to(w.dtype), w) @ r


@pytest.mark.parametrize(
    "fn", [output_written_in_place, add_without_grad, statistic_without_grad, norm_outside_autocast]
)
def test_outputs_and_gradients_are_eagers(fn):
    args, direction, runs = row_inputs(64, 64, dtype=torch.float32), rand(64, 64), []

    def compiled(*leaves):
        runs.append(trace(fn, *leaves, force=True))
        return runs[0].output

    def with_gradients(run, inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            output = run(*leaves)
        return output, torch.autograd.grad(output, leaves, direction.to(output.dtype))

    assert_contract(with_gradients(compiled, args), with_gradients(fn, args), with_gradients(fn, in_float64(args)))
    assert runs[0].site.fused
