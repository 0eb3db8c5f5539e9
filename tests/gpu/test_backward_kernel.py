"""The backward kernel against float64 autograd, through its launcher. `make sanitize` runs this file too."""

from dataclasses import replace

import pytest
import torch
from helpers import error, rand
from kernel_cases import BACKWARD_PROGRAMS, BACKWARD_SPECS, BY_TMA, backward_spec

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.rows.backward_config import choose_backward_config
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.target import multiprocessors
from fused_norm.program.recipe import dtype_named

EPS = 0.5
MARGIN = 64  # poisoned elements on each side of an output


def random_inputs(spec, rows, period=1):
    leading = {
        "none": (),
        "each": (rows,),
        "grouped": (rows // period,),
        "periodic": (period,),
        "split": (rows // period, period),
    }

    def make(operand):
        values = torch.randn(*leading[operand.rows], spec.width if operand.has_columns else 1, device="cuda") + 0.25
        return values > 0 if operand.dtype == "bool" else values.to(dtype_named(operand.dtype))

    return list(map(make, spec.program.operands))


def run(spec, tensors, workers=None, chip="sm_90", uses_tma=False, period=1, on="sm_90"):
    program, rows = spec.program, len(tensors[0])
    config = replace(choose_backward_config(spec, CHIPS[chip]), uses_tma=uses_tma)
    plan = BackwardPlan(spec, config, workers or config.workers(multiprocessors(0)))
    counts = (
        {"column_sum": 1, "group_sum": rows // period}.get(program.steps[step].op, rows) for step, _ in program.stores
    )
    sizes = [
        (dtype_named(store.dtype), count * spec.width) for store, count in zip(program.stores, counts, strict=True)
    ]
    shares = len(program.totals) * (plan.most_workers + rows // period * program.has_periods)
    sizes += [(torch.float32, shares * spec.width)] * bool(shares)
    buffers = [torch.full((count + 2 * MARGIN,), torch.nan, dtype=dtype, device="cuda") for dtype, count in sizes]
    outputs = [buffer[MARGIN:-MARGIN] for buffer in buffers]
    backward_launcher(plan, on)([(each, *each.stride()[:-1]) for each in tensors], outputs, rows, period, ())
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return outputs[: len(program.stores)]


def norm_inputs(spec, rows):
    """With the statistics of x."""
    tensors, is_centered = random_inputs(spec, rows), len(spec.program.row_means) > 1
    statistics = normalise(tensors[0].double(), is_centered)[1 : 2 + is_centered]
    tensors[2 : 3 + is_centered] = (each.float() for each in statistics)
    return tensors


def normalise(x, is_centered):
    mean = x.mean(1, keepdim=True) * is_centered
    rstd = ((x - mean).square().mean(1, keepdim=True) + EPS).rsqrt()
    return (x - mean) * rstd, rstd, mean


@torch.enable_grad()
def truth(spec, tensors):
    program, (x, dy, *others) = spec.program, (each.double() for each in tensors)
    gamma = next((each for each in others if each.ndim == 1), x.new_ones(spec.width))
    x, gamma, beta = (each.requires_grad_() for each in (x, gamma, torch.zeros_like(gamma)))
    y = normalise(x, len(program.row_means) > 1)[0] * gamma + beta
    dx, dweight, dbias = torch.autograd.grad(y, (x, gamma, beta), dy)
    summed = (program.steps[program.steps[step].arguments[0]].op for step, _ in program.totals)
    return [dx + others[-1] * program.operands[-1].is_streamed, *(dbias if op == "load" else dweight for op in summed)]


def assert_accurate(outputs, exact):
    for ours, theirs in zip(outputs, exact, strict=True):
        rounding, noise = torch.finfo(ours.dtype).eps / 2, 4e-6 * theirs.abs().max().item() + 2e-6
        torch.testing.assert_close(ours.double(), theirs.flatten(), rtol=rounding + 2e-6, atol=noise)


@pytest.mark.parametrize("name", BACKWARD_SPECS)
def test_against_float64_with_the_same_bits_each_time(name):
    """With three workers, a few rows already go round the ring of stages."""
    spec = BACKWARD_SPECS[name]
    many = 2**21 // max(spec.width, 256) + 1
    for rows, workers in (1, None), (3, None), (many, None), (many // 8 + 40, 3):
        inputs = norm_inputs(spec, rows)
        outputs = run(spec, inputs, workers)
        assert_accurate(outputs, truth(spec, inputs))
        assert all(map(torch.equal, outputs, run(spec, inputs, workers)))


@pytest.mark.parametrize("name", BACKWARD_PROGRAMS)
def test_programs_against_their_reference(name):
    """With fewer periods than workers, and with more."""
    spec = BACKWARD_PROGRAMS[name]
    for periods, period, workers in (1, 1, None), (3, 197, None), (7, 50, 3), (150, 33, None):
        inputs = random_inputs(spec, periods * period, period)
        outputs = run(spec, inputs, workers, period=period)
        for ours, theirs in zip(outputs, run(spec, inputs, workers, period=period, on=None), strict=True):
            assert error(ours, theirs.double()) < (1e-5 if ours.dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("name", BY_TMA)
def test_rows_staged_by_tma_give_the_same_bits(name):
    spec = BY_TMA[name]
    for rows, workers in (1, None), (2**18 // spec.width + 41, 3):
        inputs = norm_inputs(spec, rows)
        assert all(map(torch.equal, run(spec, inputs, workers, uses_tma=True), run(spec, inputs, workers)))


def test_no_rows_give_a_zero_gradient():
    spec = BACKWARD_SPECS["whole block"]
    dx, dweight = run(spec, norm_inputs(spec, 0))
    assert dx.numel() == 0 and not dweight.any()


@pytest.mark.parametrize(("padding", "offset"), [(16, 8), (3, 1)])
def test_strides_and_misalignment_change_no_bit(padding, offset):
    spec = BACKWARD_SPECS["heads"]
    x, *others = norm_inputs(spec, 70)
    moved = x.new_empty(len(x), spec.width + padding)[:, offset : offset + spec.width].copy_(x)
    assert all(map(torch.equal, run(spec, [moved, *others]), run(spec, [x, *others])))


def test_a_nan_stays_in_its_row():
    spec = BACKWARD_SPECS["heads"]
    inputs = norm_inputs(spec, 37)
    inputs[1][36, 5] = torch.nan
    dx, dweight = run(spec, inputs)
    assert dx.view(37, -1).isnan().any(1).tolist() == [False] * 36 + [True] and dweight.isnan().sum() == 1


def test_more_than_two_billion_elements():
    spec, rows = backward_spec(8192, dresidual=None, dweight=None), 2**19 + 3
    x = torch.empty(rows, spec.width, dtype=torch.bfloat16, device="cuda").normal_()
    weight, rstd = rand(spec.width, device="cuda"), torch.ones(rows, 1, device="cuda")
    rstd[-3:] = normalise(x[-3:].double(), False)[1]
    (dx,) = run(spec, [x, x, rstd, weight])
    assert error(dx[-3 * spec.width :], truth(spec, [x[-3:], x[-3:], rstd[-3:], weight])[0].flatten()) < 0.004
    del x, dx
    torch.cuda.empty_cache()


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["heads", "whole block", "two vectors a thread"])
def test_other_chips_configs_on_this_one(name, chip):
    spec = BACKWARD_SPECS[name]
    inputs = norm_inputs(spec, 700)
    assert_accurate(run(spec, inputs, 3, chip=chip), truth(spec, inputs))
