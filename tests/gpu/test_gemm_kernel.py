"""The GEMM and its two small companions against their references. `make sanitize` runs this file too."""

from dataclasses import replace

import pytest
import torch
from gemm_cases import CASES, SKINNY_CASES, bf16
from helpers import error, rand

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.config import GemmConfig, GemmSpec, configs_for, skinny_config
from fused_norm.ops.gemm_launcher import GemmOperands, gemm_launcher, run_reference
from fused_norm.ops.gemm_norm_launcher import final_reduce_launcher
from fused_norm.ops.gemm_samples import sample_operands, written
from fused_norm.ops.norm_gemm_launcher import activation_launcher
from fused_norm.program.reference import ACTIVATIONS

HOPPER = CHIPS["sm_90"]
MARGIN = 64
ALL_CASES = CASES | SKINNY_CASES


def run(name, operands):
    """The outputs, each written between margins that must stay untouched."""
    spec, config = ALL_CASES[name]
    buffers = []

    def fenced(tensor):
        if tensor is None:
            return None
        buffers.append(tensor.new_full((tensor.numel() + 2 * MARGIN,), torch.nan))
        return buffers[-1][MARGIN:-MARGIN].view(tensor.shape)

    statistics = fenced(operands.statistics) if spec.sums_squares else operands.statistics
    outputs = [fenced(each) for each in operands.outputs]
    operands = operands._replace(products=[*map(fenced, operands.products)]) if spec.activation else operands
    operands = operands._replace(outputs=outputs, scaled=fenced(operands.scaled), statistics=statistics)
    gemm_launcher(spec, config, HOPPER)(operands)
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return written(spec, operands)


def assert_same(ours, theirs):
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def with_inputs(operands, change):
    def each(tensor):
        return tensor if tensor is None else change(tensor.T).T if tensor.stride(-1) != 1 else change(tensor)

    changed = {name: each(getattr(operands, name)) for name in ("a", "residual", "gamma")}
    return operands._replace(weights=[*map(each, operands.weights)], biases=[*map(each, operands.biases)], **changed)


def check_against_the_reference(name, rows, **changes):
    spec, config = ALL_CASES[name]
    operands = sample_operands(spec, config, rows, "cuda")._replace(**changes)
    results = run(name, operands)
    run_reference(spec, config, operands)
    for ours, theirs in zip(results, written(spec, operands), strict=True):
        # Sums in another order round the other way now and then.
        assert error(ours, theirs.double()) < 1e-3
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0.03, atol=0.06)


@pytest.mark.parametrize("rows", [1, 129, 2500, pytest.param(40001, id="many tiles a block")])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name, rows):
    check_against_the_reference(name, rows)


@pytest.mark.parametrize("name", SKINNY_CASES)
def test_few_rows_against_the_reference(name):
    most = SKINNY_CASES[name][1].tile_m
    for rows in (1, 2, most // 2 + 1, most - 1, most):
        check_against_the_reference(name, rows, weights_are_settled=rows % 2 == 1)


@pytest.mark.parametrize("name", ["stage_one_ragged", "addend", "qkv", "gelu_gated", "skinny qkv", "skinny addend"])
@pytest.mark.parametrize(("padding", "offset"), [(24, 8), (3, 0), (8, 1)])
def test_strides_and_misalignment_change_no_bit(name, padding, offset):
    def moved(tensor):
        width = tensor.shape[-1]
        room = tensor.new_full((*tensor.shape[:-1], width + padding), torch.nan)
        return room[..., offset : offset + width].copy_(tensor)

    operands = sample_operands(*ALL_CASES[name], 300 if name in CASES else 13, "cuda")
    operands = operands._replace(weights_are_settled=True)
    assert_same(run(name, with_inputs(operands, moved)), run(name, operands))


@pytest.mark.parametrize("name", ["stage_one", "silu_gated", "skinny stage_one", "skinny gelu_gated"])
def test_a_row_depends_on_nothing_around_it(name):
    rows = 9000 if name in CASES else 50
    operands = sample_operands(*ALL_CASES[name], rows, "cuda")
    clean = run(name, operands)
    operands.a[40], operands.a[42] = torch.nan, torch.inf
    others = [row for row in range(rows) if row not in (40, 42)]
    spoiled = run(name, operands)
    assert_same([each[others] for each in spoiled], [each[others] for each in clean])
    assert all(each[40].isnan().all() for each in spoiled)


@pytest.mark.parametrize(("config", "rows"), [(GemmConfig(256), 5000), (GemmConfig(64, 4, 32), 29)])
def test_dependent_launches_in_a_graph_see_each_others_writes(config, rows):
    launch = gemm_launcher(GemmSpec(bf16, 1024, (1024,), output=bf16), config, HOPPER)
    shift = torch.eye(1024, dtype=bf16, device="cuda").roll(1, 0).T
    start = rand(rows, 1024, device="cuda")
    one, other = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            launch(GemmOperands(one, [shift], outputs=[other], weights_are_settled=True))
            launch(GemmOperands(other, [shift], outputs=[one], weights_are_settled=True))
    for _ in range(5):
        graph.replay()
    assert torch.equal(one, start.roll(100, 1))


def test_in_a_graph_a_weight_may_come_from_the_launch_before():
    launch = gemm_launcher(GemmSpec(bf16, 64, (64,), False, output=bf16), GemmConfig(64, 1, 64), HOPPER)
    shift, start = torch.eye(64, dtype=bf16, device="cuda").roll(1, 0), rand(64, 64, device="cuda")
    one, other = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            launch(GemmOperands(shift, [one], outputs=[other]))
            launch(GemmOperands(shift, [other], outputs=[one]))
    graph.replay()
    assert torch.equal(one, start.roll(20, 0))


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "by_columns",
        "stage_one_ragged",
        "fp32_stream",
        "addend",
        "qkv",
        "kept",
        "gelu_gated",
        "tanh_gated",
        "silu_gradient",
    ],
)
def test_with_an_unsplit_depth_every_tiling_gives_the_same_bits(name):
    """`batch_invariant` rests on this. It never sums squares in a GEMM."""
    spec = replace(CASES[name][0], sums_squares=False, partials=0, output=CASES[name][0].output or torch.float16)

    def results(config):
        operands = sample_operands(spec, config, 13, "cuda")
        gemm_launcher(spec, config, HOPPER)(operands)
        return written(spec, operands)

    first, *others = (replace(skinny_config(spec, rows), cluster=1) for rows in (16, 64))
    for config in (*others, *configs_for(spec, 8192)[:: 1 if name == "plain" else 3]):
        assert_same(results(config), results(first))


def test_more_than_two_billion_elements():
    spec, config = CASES["stage_one"]
    rows, tail = 2**21 + 300, slice(-1000, None)
    operands = sample_operands(spec, config, rows, "cuda")
    gemm_launcher(spec, config, HOPPER)(operands)
    small = sample_operands(spec, config, 1000, "cuda")
    small = small._replace(
        a=operands.a[tail], residual=operands.residual[tail], weights=operands.weights, gamma=operands.gamma
    )
    assert_same([each[tail] for each in written(spec, operands)], run("stage_one", small))


@pytest.mark.parametrize(("tiles", "eps_is_floor", "rows"), [(1, False, 1), (5, True, 1000), (43, False, 129)])
def test_the_final_reduce(tiles, eps_is_floor, rows):
    partials = torch.rand(rows, tiles, device="cuda")
    ours, theirs = torch.full((2, rows + 1, 1), torch.nan, device="cuda")
    final_reduce_launcher(tiles, eps_is_floor, HOPPER)(partials, ours[:rows], 0.2, 0.5)
    final_reduce_launcher(tiles, eps_is_floor, None)(partials, theirs[:rows], 0.2, 0.5)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_on_every_value(name, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(dtype).view(-1, 64)
    out = torch.empty_like(x)
    activation_launcher(GemmSpec(dtype, 8, (64,), activation=name), HOPPER)(x, x, 0, 0, out)
    exact = ACTIVATIONS[name](x.double()).to(dtype)
    torch.testing.assert_close(out, exact, rtol=torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)


def test_a_gated_activation_of_two_halves():
    spec, merged = GemmSpec(bf16, 8, (200,), activation="silu", gated=True), rand(37, 400, device="cuda")
    ours, theirs = torch.full((2, 38, 200), torch.nan, dtype=bf16, device="cuda")
    activation_launcher(spec, HOPPER)(merged, merged, 200, 0, ours[:37])
    activation_launcher(spec, None)(merged, merged, 200, 0, theirs[:37])
    torch.testing.assert_close(ours, theirs, equal_nan=True)
