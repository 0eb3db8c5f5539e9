"""The GEMM and the final reduce against their references. `make sanitize` runs this file too."""

from dataclasses import replace
from functools import partial
from random import Random
from unittest import mock

import pytest
import torch
from gemm_cases import CASES, SKINNY_CASES, bf16, chained
from helpers import error, rand
from layer_norm_cases import CENTERING, with_moments

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.candidates import CONFIGS, configs_for, skinny_config
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.spec import GemmSpec
from fused_norm.kernels.rows.config import RowSpec
from fused_norm.ops.gemm import counters
from fused_norm.ops.gemm.launchers import FinalReduce, OurGemm
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.ops.row_launcher import row_launcher
from fused_norm.program.library import activation, copy
from fused_norm.program.pointwise import COMPARISONS, POINTWISE
from fused_norm.program.reference import ACTIVATIONS

HOPPER = CHIPS["sm_90"]
MARGIN = 64
ALL_CASES = CASES | SKINNY_CASES


def run(spec, config, arguments, settled=False):
    """The outputs, each written between margins that must stay untouched."""
    buffers = [each.new_full((each.numel() + 2 * MARGIN,), torch.nan) for each in arguments.outputs]
    outputs = [buffer[MARGIN:-MARGIN].view(each.shape) for buffer, each in zip(buffers, arguments.outputs, strict=True)]
    OurGemm(spec, config, settled).launcher(HOPPER)(*arguments._replace(outputs=outputs))
    assert all(buffer[:MARGIN].isnan().all() and buffer[-MARGIN:].isnan().all() for buffer in buffers)
    return outputs


def assert_same(ours, theirs):
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


def check_against_the_reference(spec, config, rows, settled=False):
    arguments = sample_arguments(spec, config, rows, "cuda")
    results = run(spec, config, arguments, settled)
    OurGemm(spec, config).launcher(None)(*arguments)
    for ours, theirs in zip(results, arguments.outputs, strict=True):
        # Sums in another order round the other way now and then.
        assert error(ours, theirs.double()) < 1e-3
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0.03, atol=0.1)


def product(launch, a, weight, out):
    launch([(a, a.stride(0)), (weight, max(weight.stride()))], [out], len(a), 1, (1.0, 1.0, 1.0, 0.0))


@pytest.mark.parametrize("rows", [1, 129, 2500, pytest.param(40001, id="many tiles a block")])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name, rows):
    check_against_the_reference(*CASES[name], rows)


@pytest.mark.parametrize("name", SKINNY_CASES)
def test_few_rows_against_the_reference(name):
    most, is_stacked = SKINNY_CASES[name][1].tile_m, SKINNY_CASES[name][1].is_stacked
    for rows in (1, 2, most // 2 + 1, most - 1, most, *[most + 1, 3 * most - 2] * is_stacked):
        check_against_the_reference(*SKINNY_CASES[name], rows, settled=rows % 2 == 1)


@pytest.mark.parametrize("seed", range(6))
def test_random_epilogues(seed):
    random, steep = Random(seed), ("div", "reciprocal", "rsqrt", "sqrt", "exp", "expm1", "log1p", *COMPARISONS)
    ops = random.sample([name for name, row in POINTWISE.items() if row.arity < 3 and name not in steep], 3)
    kinds = "none", "each", "grouped", "periodic", "split"
    steps = [(op, random.choice(kinds), random.random() < 0.8)[: 2 * POINTWISE[op].arity - 1] for op in ops]
    spec, rows = GemmSpec(bf16, 192, (328,), chained(*steps)), 54 if seed % 2 else 1500
    check_against_the_reference(spec, configs_for(spec, rows)[0], rows)


@pytest.mark.parametrize(
    "name", ["stage_one_ragged", "addend", "qkv", "gelu_gated", "other_broadcasts", "skinny qkv", "skinny addend"]
)
@pytest.mark.parametrize(("padding", "offset"), [(24, 8), (3, 0), (8, 1)])
def test_strides_and_misalignment_change_no_bit(name, padding, offset):
    def moved(tensor, *strides):
        width = tensor.shape[-1]
        room = tensor.new_full((*tensor.shape[:-1], width + padding), torch.nan)
        tensor = room[..., offset : offset + width].copy_(tensor)
        return tensor, *tensor.stride()[: len(strides)]

    spec, config = ALL_CASES[name]
    arguments = sample_arguments(spec, config, 300 if name in CASES else 13, "cuda")
    inputs = [
        moved(*each) if kind.has_columns else each for kind, each in zip(spec.inputs, arguments.inputs, strict=True)
    ]
    assert_same(run(spec, config, arguments._replace(inputs=inputs), settled=True), run(spec, config, arguments))


@pytest.mark.parametrize("name", ["stage_one", "silu_gated", "skinny stage_one", "skinny gelu_gated"])
def test_a_row_depends_on_nothing_around_it(name):
    rows = 9000 if name in CASES else 50
    arguments = sample_arguments(*ALL_CASES[name], rows, "cuda")
    clean, (a, _) = run(*ALL_CASES[name], arguments), arguments.inputs[0]
    a[40], a[42] = torch.nan, torch.inf
    others = [row for row in range(rows) if row not in (40, 42)]
    spoiled = run(*ALL_CASES[name], arguments)
    assert_same([each[others] for each in spoiled], [each[others] for each in clean])
    assert all(each[40].isnan().all() for each in spoiled)


@pytest.mark.parametrize(("config", "rows"), [(GemmConfig(256), 5000), (GemmConfig(64, 4, 32), 29)])
def test_dependent_launches_in_a_graph_see_each_others_writes(config, rows):
    launch = OurGemm(GemmSpec(bf16, 1024, (1024,), copy(bf16)), config, weights_are_settled=True).launcher(HOPPER)
    shift = torch.eye(1024, dtype=bf16, device="cuda").roll(1, 0).T
    start = rand(rows, 1024, device="cuda")
    one, other = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            product(launch, one, shift, other)
            product(launch, other, shift, one)
    for _ in range(5):
        graph.replay()
    assert torch.equal(one, start.roll(100, 1))


def test_in_a_graph_a_weight_may_come_from_the_launch_before():
    launch = OurGemm(GemmSpec(bf16, 64, (64,), copy(bf16), k_major=False), GemmConfig(64, 1, 64)).launcher(HOPPER)
    shift, start = torch.eye(64, dtype=bf16, device="cuda").roll(1, 0), rand(64, 64, device="cuda")
    one, other = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            product(launch, shift, one, other)
            product(launch, shift, other, one)
    graph.replay()
    assert torch.equal(one, start.roll(20, 0))


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "by_columns",
        "stage_one_ragged",
        "fp32_stream",
        "gate_of_each_sample",
        "other_broadcasts",
        "qkv",
        "kept",
        "gelu_gated",
        "tanh_gated",
        "silu_gradient",
    ],
)
def test_with_an_unsplit_k_every_tiling_gives_the_same_bits(name):
    """`batch_invariant` rests on this. It never sums squares in a GEMM."""
    spec = CASES[name][0]
    spec = replace(spec, partials=0, epilogue=replace(spec.epilogue, stores=tuple(spec.epilogue.whole_stores)))

    def results(config):
        return run(spec, config, sample_arguments(spec, config, 13, "cuda"))

    first, *others = (replace(skinny_config(spec, rows), cluster=1) for rows in (16, 64))
    for config in (*others, *configs_for(spec, 8192)[:: 1 if name == "plain" else 3]):
        assert_same(results(config), results(first))


@pytest.mark.parametrize(("config", "rows"), [(GemmConfig(192), 300), (GemmConfig(64, 1, 32), 29)])
def test_a_store_into_a_cat_leaves_the_other_parts_alone(config, rows):
    dense = GemmSpec(bf16, 64, (200,), activation("gelu_tanh", bf16, False))
    (expected,) = run(dense, config, sample_arguments(dense, config, rows, "cuda"))
    spaced = replace(dense, output_stride=264)
    (whole,) = run(spaced, config, sample_arguments(spaced, config, rows, "cuda"))
    assert torch.equal(whole[:, :200], expected) and whole[:, 200:].isnan().all()


def test_more_than_two_billion_elements():
    spec, config = CASES["stage_one"]
    rows, tail = 2**21 + 300, slice(-1000, None)
    large = sample_arguments(spec, config, rows, "cuda")
    OurGemm(spec, config).launcher(HOPPER)(*large)
    inputs = [(tensor[tail] if len(tensor) == rows else tensor, *strides) for tensor, *strides in large.inputs]
    small = sample_arguments(spec, config, 1000, "cuda")._replace(inputs=inputs)
    assert_same([each[tail] for each in large.outputs], run(spec, config, small))


@pytest.mark.parametrize(("tiles", "eps_is_floor", "rows"), [(1, False, 1), (5, True, 1000), (43, False, 129)])
def test_the_final_reduce(tiles, eps_is_floor, rows):
    partials = torch.rand(rows, tiles, device="cuda")
    ours, theirs = torch.full((2, rows + 1, 1), torch.nan, device="cuda")
    FinalReduce(tiles, eps_is_floor).launcher(HOPPER)([(partials,)], [ours], rows, 1, (0.2, 0.5))
    FinalReduce(tiles, eps_is_floor).launcher(None)([(partials,)], [theirs], rows, 1, (0.2, 0.5))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_layer_norms_statistics_keep_their_digits_far_from_zero(config):
    spec = GemmSpec(bf16, 64, (776,), with_moments())
    arguments = sample_arguments(spec, config, 300, "cuda")
    (a, _), _, (residual, _) = arguments.inputs
    residual += torch.logspace(-1, 3, 300, device="cuda")[:, None]
    a[0], residual[0], residual[1, 0] = 0, 7, 1e4
    h, partials = run(spec, config, arguments)
    widths, statistics = config.tile_widths(spec), torch.empty(300, 2, device="cuda")
    FinalReduce(2 * len(widths), False, widths).launcher(HOPPER)([(partials,)], [statistics], 300, 1, (1 / 776, 1e-12))
    variance, mean = torch.var_mean(h.double(), 1, correction=0)
    rstd = (variance + 1e-12).rsqrt().masked_fill(variance == 0, 0)
    torch.testing.assert_close(statistics[:, 0].double(), rstd, rtol=1e-4, atol=0)
    torch.testing.assert_close(statistics[:, 1].double(), mean, rtol=1e-6, atol=1e-3)


@pytest.mark.parametrize("name", CENTERING)
@pytest.mark.parametrize("rows", [129, 40001])
def test_centering_against_the_reference(name, rows):
    check_against_the_reference(*CENTERING[name], rows)


@pytest.mark.parametrize("dtype", [bf16, torch.float16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_on_every_value(name, dtype):
    x = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(dtype).view(-1, 64)
    out = torch.empty_like(x)
    row_launcher(RowSpec(64, activation(name, dtype, False)), HOPPER.name)([(x, 64)], [out], len(x), 1, ())
    exact = ACTIVATIONS[name](x.double()).to(dtype)
    torch.testing.assert_close(out, exact, rtol=torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)


def shifting(config):
    """A launch with many more tiles than blocks, whose result shows any tile that is missed."""
    launch = OurGemm(GemmSpec(bf16, 512, (512,), copy(bf16)), config).launcher(HOPPER)
    return (
        partial(product, launch),
        torch.eye(512, dtype=bf16, device="cuda").roll(1, 0).T,
        rand(60001, 512, device="cuda"),
    )


@pytest.mark.parametrize("config", [CONFIGS[0], CONFIGS[2]], ids=["pairs of blocks", "single blocks"])
def test_launches_that_run_at_once_claim_their_own_tiles_in_a_graph_too(config):
    multiply, shift, start = shifting(config)
    buffers, graphs = [(start.clone(), torch.empty_like(start)) for _ in range(4)], []

    def there_and_back(one, other):
        for _ in range(3):
            multiply(one, shift, other)
            multiply(other, shift, one)

    for pair in buffers[:2]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            there_and_back(*pair)
        graphs.append(graph.replay)
    torch.cuda.synchronize()
    for stream, work in [
        (torch.cuda.Stream(), each) for each in (*graphs, *(partial(there_and_back, *pair) for pair in buffers[2:]))
    ] * 5:
        with torch.cuda.stream(stream):
            work()
    torch.cuda.synchronize()
    assert all(torch.equal(one, start.roll(30, 1)) for one, _ in buffers)


@pytest.mark.parametrize("carved_out", [7, 200])
def test_a_carve_out_is_read_and_changes_no_bit(carved_out, monkeypatch):
    (multiply, shift, start), read = shifting(CONFIGS[0]), mock.Mock(wraps=torch._C._get_sm_carveout_experimental)
    monkeypatch.setattr(torch._C, "_get_sm_carveout_experimental", read)
    torch._C._set_sm_carveout_experimental(carved_out)
    try:
        multiply(start, shift, out := torch.empty_like(start))
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert read.called and torch.equal(out, start.roll(1, 1))


def test_without_a_counter_tiles_are_dealt_in_advance(monkeypatch):
    monkeypatch.setattr(counters, "COUNTERS", 0)
    multiply, shift, start = shifting(CONFIGS[0])
    multiply(start, shift, out := torch.empty_like(start))
    assert torch.equal(out, start.roll(1, 1))
