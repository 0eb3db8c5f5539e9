"""The attention kernel against its reference. `make sanitize` runs this file too."""

import math

import pytest
import torch
from attention_cases import ATTENTION_SPECS, SCALARS, operands_for
from helpers import error

from fused_norm.ops import attention_launcher as launching
from fused_norm.ops.attention_launcher import attention_launcher


def run(spec, chip, *sizes, scalars=SCALARS, change=lambda operands: operands, **options):
    torch.manual_seed(1)
    operands = change(operands_for(spec, *sizes, **options))
    attention_launcher(spec, chip)(*operands, *scalars)
    return operands.out, *operands.updated


def check(spec, *sizes, **options):
    (out, *updated), (expected, *caches) = (run(spec, chip, *sizes, **options) for chip in ("sm_90", None))
    ulp = torch.finfo(spec.dtype).eps
    for ours, theirs in zip(updated, caches, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=ulp, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(out, expected, rtol=4 * ulp, atol=8 * ulp, equal_nan=True)
    assert error(out.nan_to_num(), expected.nan_to_num().double()) < ulp / 4
    return out


@pytest.mark.parametrize("sizes", [(1, 9), (1, 1000), (3, 64), (5, 4099), (2, 33000), (70, 300)], ids=str)
@pytest.mark.parametrize("name", ATTENTION_SPECS)
def test_against_the_reference(name, sizes):
    check(ATTENTION_SPECS[name], *sizes, scalars=SCALARS._replace(is_settled=sizes[0] % 2 == 1))


@pytest.mark.parametrize("splits", [(1, 1), (1, 2), (1, 4), (1, 8), (16, 1), (16, 2), (16, 8)], ids=str)
@pytest.mark.parametrize("name", ["llama", "three chunks", "appends", "only reads"])
def test_any_split_gives_the_same_bits_each_time(name, splits, monkeypatch):
    monkeypatch.setattr(launching, "choose_splits", lambda *_: splits)
    assert torch.equal(check(ATTENTION_SPECS[name], 2, 700), run(ATTENTION_SPECS[name], "sm_90", 2, 700)[0])


@pytest.mark.parametrize("start", [0, 29, -8])
def test_positions_count_on_from_a_counter(start):
    def counted(operands):
        return operands._replace(positions=torch.tensor([start], device="cuda"))

    check(ATTENTION_SPECS["gpt-fast"], 2, 40, scalars=SCALARS._replace(position_step=1), change=counted)


@pytest.mark.parametrize("is_nan", [False, True])
def test_a_query_that_may_attend_to_nothing(is_nan):
    def emptied(operands):
        operands.mask[0][1] = -math.inf
        return operands

    out = check(ATTENTION_SPECS["llama"], 3, 100, scalars=SCALARS._replace(empty_is_nan=is_nan), change=emptied)
    assert (out[1].isnan() if is_nan else out[1] == 0).all()


def test_the_lowest_finite_bias_everywhere_gives_the_mean_of_the_values():
    def lowest(operands):
        bias, first, end = operands.mask
        return operands._replace(mask=[bias.fill_(torch.finfo(bias.dtype).min), first.zero_(), end.fill_(333)])

    check(ATTENTION_SPECS["llama"], 2, 333, change=lowest)


def test_what_the_new_token_overwrites_and_what_lies_outside_the_span_count_for_nothing():
    def spoiled(operands):
        places, (_, first, end) = torch.arange(200, device="cuda"), operands.mask
        is_unread = (places < first[:, None]) | (places >= end[:, None]) | (places == operands.positions)
        for cache in operands.cache:
            cache.masked_fill_(is_unread[:, None, :, None], math.nan)
        return operands

    spec = ATTENTION_SPECS["qwen3"]
    assert torch.equal(run(spec, "sm_90", 9, 200, change=spoiled)[0], run(spec, "sm_90", 9, 200)[0])


@pytest.mark.parametrize("name", ["qwen3", "appends"])
def test_misaligned_operands(name):
    check(ATTENTION_SPECS[name], 2, 50, offset=1)


def test_a_cache_of_more_than_two_billion_elements():
    spec = ATTENTION_SPECS["only reads"]
    small = operands_for(spec, 1, 30000)
    q, out, *cache = (each.repeat(460, 1, 1, 1) for each in (small.q, small.out, *small.cache))
    attention_launcher(spec, "sm_90")(*small._replace(q=q, out=out, cache=cache), *SCALARS)
    assert out.isfinite().all() and torch.equal(out[0], out[-1])


def test_in_a_graph_each_launch_sees_the_write_of_the_one_before():
    spec, results = ATTENTION_SPECS["llama"], []
    for is_captured in (False, True):
        torch.manual_seed(1)
        operands, launch = operands_for(spec, 2, 24), attention_launcher(spec, "sm_90")
        places, graph = torch.arange(24, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph) if is_captured else torch.no_grad():
            for place in places.split(1):
                launch(*operands._replace(positions=place), *SCALARS)
                is_captured or torch.cuda.synchronize()
        is_captured and graph.replay()
        results.append((operands.out, *operands.cache))
    assert all(map(torch.equal, *results))
