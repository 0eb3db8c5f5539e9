"""Training steps in two real gloo processes, emulated, against one process's loss and gradients."""

import os
import sys
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import pytest
import torch
from filelock import FileLock
from helpers import assert_contract, error, finish, in_float64, start_python

from fused_norm.report import Report

if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
    pytest.skip("needs gloo", allow_module_level=True)

from distributed_worker import CASES, DATA_PARALLEL, DROPPED, RANKS, problem, step

TIMEOUT_SECONDS = 400
NORMS = ["0.norm1", "0.norm2", "1.norm1", "1.norm2", "2.norm", "3.norm"]


def run_ranks(folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        start_python(
            f"import distributed_worker; distributed_worker.main({rank}, {str(folder)!r})",
            GLOO_SOCKET_IFNAME=loopback,
            TORCHINDUCTOR_FX_GRAPH_CACHE=0,  # or one rank might load the other's decisions
            TORCHINDUCTOR_AUTOGRAD_CACHE=0,
        )
        for rank in range(RANKS)
    ]
    with ThreadPoolExecutor(RANKS) as pool:
        try:
            done, running = wait([pool.submit(finish, each) for each in processes], TIMEOUT_SECONDS, FIRST_EXCEPTION)
        finally:
            for process in processes:
                process.kill()
    for future in done:
        future.result()
    assert not running, f"a rank was still running after {TIMEOUT_SECONDS} s"
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results, by case. One pair of processes serves all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    saved = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "ranks.pt"
    with FileLock(saved.with_suffix(".lock")):
        if not saved.exists():
            torch.save(run_ranks(tmp_path_factory.mktemp("ranks")), saved)
    return torch.load(saved)


def sites(results, case):
    return Report.from_json(results[case]["report"]).sites


def norms(results, case):
    return [site for site in sites(results, case) if site.kind not in ("gemm", "loss")]


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_are_those_of_one_process(ranks, case):
    mask = torch.cat([results[case]["mask"] for results in ranks]) if case in DATA_PARALLEL else None
    true_loss, *truth = step(*map(in_float64, problem(case, mask)))
    for results in ranks:
        (our_loss, *ours), (eager_loss, *eager) = results[case]["ours"], results[case]["eager"]
        # Eager's error in a single number may be small by luck, so the loss has a bound of its own.
        assert error(our_loss, true_loss) < 3e-4 and error(eager_loss, true_loss) < 3e-4
        # Collectives round too, so the yardstick is eager under the same parallelism, once it is seen to be right.
        assert max(map(error, eager, truth)) < 0.02
        assert_contract(ours, eager, truth)


@pytest.mark.parametrize("case", CASES)
def test_ranks_make_the_same_decisions(ranks, case):
    first, second = (sites(results, case) for results in ranks)
    assert first and first == second


@pytest.mark.parametrize(
    ("case", "modules"),
    [
        pytest.param("ddp", [f"module.{name}" for name in NORMS], id="ddp"),
        pytest.param("fsdp2", ["norm1", "norm2", "norm", "norm"], id="fsdp2"),  # equal blocks share one graph
        pytest.param("tensor_parallel", [*NORMS[:2], "1.norm"], id="tensor_parallel"),
        pytest.param("sequence_parallel", [*NORMS[:2], "1.norm"], id="sequence_parallel"),
        pytest.param("sharded_width", ["0.norm", "1.norm"], id="sharded_width"),
    ],
)
def test_norms_over_local_rows_fuse_with_their_backward(ranks, case, modules):
    assert [site.module for site in norms(ranks[0], case) if site.fused and "backward" in site.absorbed] == modules


@pytest.mark.parametrize(
    ("case", "modules"),
    [
        pytest.param("ddp", [f"module.{name}" for name in NORMS[1:]], id="ddp"),
        pytest.param("fsdp2", ["norm2"], id="fsdp2"),  # the others start their graphs
    ],
)
def test_a_gemm_whose_output_is_whole_is_absorbed(ranks, case, modules):
    assert [site.module for site in norms(ranks[0], case) if {"gemm", "add"} <= site.absorbed] == modules


@pytest.mark.parametrize("case", ["tensor_parallel", "sequence_parallel"])
def test_a_partial_sum_is_not_absorbed_across_its_collective(ranks, case):
    _, *after_gemms = norms(ranks[0], case)
    assert [site.absorbed & {"gemm", "add"} for site in after_gemms] == [{"add"}] * 2


def test_the_next_gemm_is_absorbed_unless_its_rows_are_gathered_first(ranks):
    assert ["next_gemm" in site.absorbed for site in norms(ranks[0], "tensor_parallel")] == [True, True, False]
    assert ["next_gemm" in site.absorbed for site in norms(ranks[0], "sequence_parallel")] == [False] * 3


def test_a_norm_over_a_sharded_width_falls_back_with_a_reason(ranks):
    (site,) = [site for site in norms(ranks[0], "sharded_width") if site.module == "0.inner_norm"]
    assert not site.fused and not site.absorbed and "sharded" in site.reason


@pytest.mark.parametrize("case", [*DATA_PARALLEL, "sharded_width"])
def test_a_whole_head_fuses_with_its_loss_and_their_backward(ranks, case):
    (site,) = [site for site in sites(ranks[0], case) if site.kind == "loss"]
    assert site.fused and {"gemm", "loss", "backward"} <= site.absorbed


@pytest.mark.parametrize("case", ["tensor_parallel", "sequence_parallel"], ids=["gathered", "loss_parallel"])
def test_a_head_sharded_by_vocabulary_is_not_fused_across_its_collective(ranks, case):
    assert not any("loss" in site.absorbed for site in sites(ranks[0], case))


@pytest.mark.parametrize("case", DATA_PARALLEL)
def test_adapters_join_their_gemms(ranks, case):
    assert [results[case]["adapted_gemms"] for results in ranks] == [
        3
    ] * RANKS  # two of the forward, one of the backward


@pytest.mark.parametrize("case", DATA_PARALLEL)
def test_each_rank_draws_a_mask_of_its_own_with_our_kernel(ranks, case):
    assert [results[case]["mask_kernels"] for results in ranks] == [1] * RANKS
    first, second = (results[case]["mask"] for results in ranks)
    assert abs((first & second).float().mean() - (1 - DROPPED) ** 2) < 0.01
