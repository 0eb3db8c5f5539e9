"""The backward kernel against float64 autograd, through its launcher. `make sanitize` runs this file too."""

from dataclasses import replace

import pytest
import torch
from helpers import error, rand
from kernel_cases import BACKWARD_SPECS, BY_TMA, backward_spec

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.rows.backward_config import choose_backward_config
from fused_norm.ops.backward_launcher import BackwardPlan, backward_launcher
from fused_norm.ops.target import multiprocessors

EPS, OFFSET = 0.5, 1.0
MARGIN = 64  # poisoned elements on each side of an output


def normalise(spec, x):
    mean = x.mean(1, keepdim=True) if spec.centered else x.new_zeros(len(x), 1)
    rstd = ((x - mean).square().mean(1, keepdim=True) + EPS).rsqrt()
    return (x - mean) * rstd, rstd, mean


def random_inputs(spec, rows):
    def make(dtype, count=rows):
        return dtype and rand(count, spec.width, dtype=dtype, device="cuda") + 0.25

    return make(spec.x), make(spec.weight, 1), make(spec.dresidual), list(map(make, spec.dys))


def run(spec, x, weight, dresidual, dys, workers=None, statistics=None, chip="sm_90", uses_tma=False):
    config = replace(choose_backward_config(spec, CHIPS[chip]), uses_tma=uses_tma)
    plan = BackwardPlan(spec, config, workers or config.workers(multiprocessors(0)))
    rstd, mean = statistics or (each.float() for each in normalise(spec, x.double())[1:])
    sizes = [(dtype, x.numel()) for dtype in spec.dxs] + [(dtype, spec.width) for dtype in spec.column_sums]
    sizes.append((torch.float32, len(spec.column_sums) * plan.most_workers * spec.width))
    buffers = [torch.full((count + 2 * MARGIN,), torch.nan, dtype=dtype, device="cuda") for dtype, count in sizes]
    *outputs, partials = (buffer[MARGIN:-MARGIN] for buffer in buffers)
    dxs, totals = outputs[: len(spec.dxs)], outputs[len(spec.dxs) :]
    backward_launcher(plan, "sm_90")(x, rstd, mean, weight, dresidual, dys, dxs, totals, partials, len(x), OFFSET)
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return outputs


@torch.enable_grad()
def truth(spec, x, weight, dresidual, dys):
    gamma = x.new_ones(1, spec.width) if weight is None else weight.double() + OFFSET
    x, gamma, beta = (each.double().requires_grad_() for each in (x, gamma, torch.zeros_like(gamma)))
    y = normalise(spec, x)[0] * gamma + beta
    dx, dweight, dbias = torch.autograd.grad(y, (x, gamma, beta), sum(dy.double() for dy in dys))
    dx = dx if dresidual is None else dx + dresidual.double()
    return [*[dx] * len(spec.dxs), *[dweight] * bool(spec.dweight), *[dbias] * bool(spec.dbias)]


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
        inputs = random_inputs(spec, rows)
        outputs = run(spec, *inputs, workers)
        assert_accurate(outputs, truth(spec, *inputs))
        assert all(map(torch.equal, outputs, run(spec, *inputs, workers)))


@pytest.mark.parametrize("name", BY_TMA)
def test_rows_staged_by_tma_give_the_same_bits(name):
    spec = BY_TMA[name]
    for rows, workers in (1, None), (2**18 // spec.width + 41, 3):
        inputs = random_inputs(spec, rows)
        assert all(map(torch.equal, run(spec, *inputs, workers, uses_tma=True), run(spec, *inputs, workers)))


def test_no_rows_give_a_zero_gradient():
    spec = BACKWARD_SPECS["whole block"]
    dx, dweight = run(spec, *random_inputs(spec, 0))
    assert dx.numel() == 0 and not dweight.any()


def test_a_misaligned_input():
    spec = BACKWARD_SPECS["heads"]
    x, *others = random_inputs(spec, 70)
    moved = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert all(map(torch.equal, run(spec, moved, *others), run(spec, x, *others)))


def test_a_nan_stays_in_its_row():
    spec = BACKWARD_SPECS["heads"]
    x, weight, dresidual, dys = random_inputs(spec, 37)
    dys[0][36, 5] = torch.nan
    dx, dweight = run(spec, x, weight, dresidual, dys)
    assert dx.view(37, -1).isnan().any(1).tolist() == [False] * 36 + [True] and dweight.isnan().sum() == 1


def test_more_than_two_billion_elements():
    spec, rows = backward_spec(8192, dresidual=None, dweight=None), 2**19 + 3
    x = torch.empty(rows, spec.width, dtype=spec.x, device="cuda").normal_()
    weight, rstd = rand(1, spec.width, device="cuda"), torch.ones(rows, 1, device="cuda")
    rstd[-3:] = normalise(spec, x[-3:].double())[1]
    (dx,) = run(spec, x, weight, None, [x], statistics=(rstd, None))
    assert error(dx[-3 * spec.width :], truth(spec, x[-3:], weight, None, [x[-3:]])[0].flatten()) < 0.004
    del x, dx
    torch.cuda.empty_cache()


@pytest.mark.parametrize("chip", ["sm_80", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["heads", "whole block", "two vectors a thread"])
def test_other_chips_configs_on_this_one(name, chip):
    spec = BACKWARD_SPECS[name]
    inputs = random_inputs(spec, 700)
    assert_accurate(run(spec, *inputs, 3, chip=chip), truth(spec, *inputs))
