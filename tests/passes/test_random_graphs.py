"""Seeded graphs of norms and near misses keep the numerical contract, and exactly their norms are found.

`FUSED_NORM_SEEDS=500`, or a shard such as `100:200`, runs those seeds through all of Inductor, on the GPU if there is
one. Without it a few seeds are interpreted.
"""

import os
from collections import Counter

import pytest
import torch
from helpers import DEVICE, assert_contract, error, in_float64, interpreting_backend
from random_graphs import RandomGraph

import fused_norm

AT_LENGTH = os.environ.get("FUSED_NORM_SEEDS")
SEEDS = range(*map(int, AT_LENGTH.split(":"))) if AT_LENGTH else range(24)
NORMS = "rms_norm", "layer_norm"
ENOUGH_ROWS = 32  # with fewer, the luck of a few roundings decides which error is larger


def pooled(function, calls):
    """Each output, over all the calls."""
    return [
        torch.cat([each.flatten() for each in output])
        for output in zip(*(function(*args) for args in calls), strict=True)
    ]


def check(seed, backend, stock_backend, device):
    graph = RandomGraph(seed)
    print(graph)
    torch.manual_seed(seed)
    counts = [rows for rows in graph.row_counts for _ in range(-(-ENOUGH_ROWS // graph.rows_in_all(rows)))]
    calls = [graph.draw(rows, device) for rows in counts]
    eager, truth = pooled(graph.function, calls), pooled(graph.function, in_float64(calls))

    compiled = torch.compile(graph.function, backend=backend, dynamic=graph.dynamic, fullgraph=True)
    with fused_norm.config.patch(emulate="sm_90", force=graph.force):
        with fused_norm.record() as report:
            shapes = [each.shape for each in compiled(*calls[0])]
        print(report)
        ours = pooled(compiled, calls)

    norms = [site for site in report.sites if site.kind in NORMS]
    assert Counter(site.kind for site in norms) == Counter(kind for kind in graph.kinds if kind in NORMS)
    assert all(site.fused or site.reason for site in report.sites)
    if graph.force and graph.has_plain_rows:
        assert all(site.fused for site in norms)
    assert shapes == [each.shape for each in graph.function(*calls[0])]
    assert all(map(torch.equal, eager, pooled(graph.function, calls))), "an input was overwritten"
    try:
        assert_contract(ours, eager, truth)
    except AssertionError:  # the bound is the larger of eager's and stock's errors, and stock is slow to compile
        torch._dynamo.reset()
        stock = pooled(torch.compile(graph.function, backend=stock_backend, dynamic=graph.dynamic), calls)
        worse = [
            max(pair, key=lambda each: error(each, exact)) for *pair, exact in zip(eager, stock, truth, strict=True)
        ]
        assert_contract(ours, worse, truth)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    if AT_LENGTH:
        check(seed, fused_norm.fused_norm_backend, "inductor", DEVICE)
    else:
        check(seed, interpreting_backend([]), interpreting_backend([]), "cpu")  # with no emulation, nothing fuses
