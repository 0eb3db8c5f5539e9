"""On a GPU that the cost rule was not fitted to, the first compile checks and times each plan that it picks."""

from dataclasses import replace

import pytest
import torch
from decoders import language_model, steps
from helpers import (
    DEVICE,
    HAS_GPU,
    add_rms,
    assert_contract,
    block_inputs,
    checked,
    in_float64,
    interpreting_backend,
    mlp_block,
    row_inputs,
    tokens,
    trace,
)
from other_chips import OTHERS, on_hopper

import fused_norm
from fused_norm import compat
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops import definition
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.passes import fusion
from fused_norm.tuning import stock
from fused_norm.tuning.checked_costs import CheckedCosts

CHAIN = {"gemm", "add", "next_gemm", "activation"}


class Clock:
    """Ours always takes 10 microseconds. It notes the nodes of each timing of stock."""

    def __init__(self):
        self.stock_time, self.timed = lambda names: 100.0, []

    def time_stock(self, nodes, device):
        section, inputs = stock.extract(nodes)
        section(*inputs)
        self.timed.append(" ".join(str(node.target) for node in nodes))
        return self.stock_time(self.timed[-1])


@pytest.fixture
def clock(monkeypatch):
    """Emulation then checks as a GPU does."""
    clock = Clock()
    monkeypatch.setattr(fusion, "CheckedCosts", lambda target, measures, _: CheckedCosts(target, measures, True))
    monkeypatch.setattr(compat, "microseconds", lambda launch, _: (launch(), 10.0)[1])
    monkeypatch.setattr(stock, "microseconds", clock.time_stock)
    return clock


def site_of(fn, *args, **settings):
    return checked(fn, *args, **{"emulate": "sm_80"} | settings).site


def test_each_plan_that_is_picked_is_timed_once_with_a_line_for_the_user(clock, capsys):
    for _ in range(2):
        assert site_of(mlp_block, *block_inputs(8)).absorbed == CHAIN
    lines = capsys.readouterr().err.splitlines()
    assert len(clock.timed) == len(lines) == 2
    assert lines[0].endswith("108 SMs: timing a GEMM of 8 x 64 x 128: 10.0 microseconds, and stock 100.0")


def test_a_slower_plan_gives_way_to_the_next(clock):
    clock.stock_time = lambda names: 1.0 if "mm" in names else 100.0
    site = site_of(mlp_block, *block_inputs(8))
    assert site.absorbed == {"add"} and "it measured" in site.reason
    clock.stock_time = lambda names: 1.0
    assert not site_of(add_rms, *row_inputs(8, 256)).fused


@pytest.mark.parametrize("fault", ["wrong", "refused"])
def test_a_gemm_that_is_wrong_or_does_not_launch_is_dropped(clock, monkeypatch, fault):
    made = []

    def launcher(gemm, chip, real=OurGemm.launcher):
        made.append(gemm)

        def faulty(inputs, outputs, *others):
            if fault == "refused":
                raise RuntimeError("too many resources requested for launch")
            real(gemm, chip)(inputs, outputs, *others)
            outputs[0][-1, -1] += 4

        return faulty if made.count(gemm) == 1 else real(gemm, chip)  # the second is its reference

    monkeypatch.setattr(OurGemm, "launcher", launcher)
    site = site_of(mlp_block, *block_inputs(8))
    assert site.absorbed == {"add"} and "gave the right result" in site.reason


def test_the_row_kernel_after_a_gemm_is_checked_with_it(clock, monkeypatch):
    def spoiled(op, call, chip, in_place=None, run=definition.run):
        outputs = run(op, call, chip, in_place or ())
        if in_place is not None and len(call.inputs) == 2:  # the sum and the weight
            outputs["out0"] += 1
        return outputs

    def fn(a, w, residual, gamma, *_):
        return add_rms(a @ w.T, residual, gamma)

    with monkeypatch.context() as patch:
        patch.setattr(definition, "run", spoiled)
        assert site_of(fn, *block_inputs(8)).absorbed == {"add"}
    assert site_of(fn, *block_inputs(9)).absorbed == {"gemm", "add"}


def test_a_hopper_with_other_sms_is_checked_too_and_a_fitted_one_is_not(clock, monkeypatch):
    assert site_of(mlp_block, *block_inputs(8), emulate="sm_90").absorbed == CHAIN and not clock.timed
    monkeypatch.setitem(CHIPS, "sm_90", replace(CHIPS["sm_90"], multiprocessors=78))
    assert site_of(mlp_block, *block_inputs(100), emulate="sm_90").absorbed == CHAIN and clock.timed
    assert "static row count" in site_of(mlp_block, *block_inputs(100), emulate="sm_90", dynamic=True).reason


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [(65, {}, "up to 64 rows"), (8, {"dynamic": True}, "static count"), (8, {"batch_invariant": True}, "static count")],
)
def test_without_wgmma_our_gemm_takes_few_rows(rows, settings, reason):
    site = site_of(mlp_block, *block_inputs(rows), **settings)
    assert site.absorbed == {"add"} and reason in site.reason and site.code == "device"


def test_deterministic_mode_times_nothing(clock):
    site = trace(mlp_block, *block_inputs(8), emulate="sm_80", inductor={"deterministic": True}).site
    assert not site.fused and "deterministic mode" in site.reason and not clock.timed


def decoded(model, backend, device="cpu"):
    ids = tokens(2, 15, device=device)
    with fused_norm.config.patch(emulate="sm_80"), fused_norm.record() as report:
        ours = steps(model, torch.compile(model, backend=backend, dynamic=False), ids, 12)
    wide = in_float64(model)
    assert_contract(ours, steps(model, model, ids, 12), steps(wide, wide, ids, 12))
    return report.sites


@pytest.mark.parametrize("stock_time", [1.0, 100.0])
def test_attention_is_timed_against_stocks_without_a_copy_of_the_cache(clock, stock_time):
    clock.stock_time = lambda names: stock_time
    sites = decoded(language_model("qwen3", device="cpu"), interpreting_backend([]))
    assert [site.fused for site in sites if site.kind == "attention"] == [stock_time > 10] * 2
    attentions = [each for each in clock.timed if "attention" in each]
    assert attentions and not any("index_put" in each for each in attentions[:1])


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_model_decodes_through_the_paths_of_sm_80(monkeypatch, capsys, caplog):
    monkeypatch.setitem(CHIPS, "sm_90", on_hopper(OTHERS["sm_80"]))
    monkeypatch.setattr(stock, "microseconds", lambda *args, real=stock.microseconds: 9 * real(*args))
    sites = decoded(language_model("llama"), "fused_norm", DEVICE)
    assert all(site.fused for site in sites) and {"attention", "gemm"} <= set().union(
        *(site.absorbed for site in sites)
    )
    assert "timing attention" in capsys.readouterr().err and "wrong result" not in caplog.text
