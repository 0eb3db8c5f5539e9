"""The autotuner and its table. Without a GPU the references run, and the clock is made up."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import (
    DEVICE,
    HAS_GPU,
    add_rms,
    assert_contract,
    block_inputs,
    checked,
    compile_and_run,
    in_float64,
    mlp_block,
    row_inputs,
    trace,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import backward_spec, spec
from test_rope_rules import attention_inputs, half_split, inputs

from fused_norm import compat
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.rows.backward_config import BackwardConfig
from fused_norm.kernels.rows.config import RowConfig
from fused_norm.kernels.units import WARP
from fused_norm.ops import definition
from fused_norm.ops.rows import rows as rows_op
from fused_norm.tuning import spaces, stock, table
from fused_norm.tuning.table import Entry, Table
from fused_norm.tuning.tuned_costs import measuring

VERSION_1 = """{"format_version": 1, "gpu": "emulated sm_80, 108 SMs", "entries": [
 {"site": "RowSpec(width=512, x=bfloat16, y=bfloat16, residual=bfloat16, h=bfloat16, weight=bfloat16)", "rows": 64,
  "config": [8, 32, 4, 1, 0, 0], "microseconds": 3.5, "stock_microseconds": 4.25},
 {"site": "RowSpec(width=8)", "rows": 1, "config": null, "microseconds": null, "stock_microseconds": 2.0}]}"""


@pytest.fixture(autouse=True)
def own_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "folder", lambda: tmp_path)


@pytest.fixture
def tuning():
    steps = []
    with measuring(lambda *step: steps.append(step)):
        yield steps


def made_up_clock(monkeypatch, stock_time, *ours):
    times = iter(ours)
    monkeypatch.setattr(compat, "microseconds", lambda *_: next(times, 10.0))
    monkeypatch.setattr(stock, "microseconds", lambda *_: stock_time)


def config_in(run):
    return next(tuple(node.kwargs.get("config", ())) for node in run.graphs[0].nodes if node.target is rows_op)


CONFIGS = [each.to_numbers() for each in spaces.row_configs(spec(512), CHIPS["sm_80"])]


def test_a_tuned_config_holds_for_nearby_row_counts(monkeypatch):
    args = row_inputs(64, 512)
    made_up_clock(monkeypatch, 9.0, 10.0, 8.0, 9.5)
    with measuring(lambda *_: None):
        assert config_in(checked(add_rms, *args, emulate="sm_80")) == CONFIGS[1]
    assert config_in(checked(add_rms, *row_inputs(100, 512), emulate="sm_80")) == CONFIGS[1]
    assert config_in(trace(add_rms, *row_inputs(4000, 512), emulate="sm_80")) == ()


def test_deterministic_mode_is_not_swayed_by_timings(monkeypatch):
    args = row_inputs(64, 512)
    made_up_clock(monkeypatch, 1.0)
    with measuring(lambda *_: None):
        trace(add_rms, *args)
    assert "it measured" in trace(add_rms, *args).site.reason
    assert trace(add_rms, *args, inductor={"deterministic": True}).site.fused
    assert "deterministic mode" in trace(add_rms, *args, inductor={"deterministic": True}, emulate="sm_80").site.reason


def test_stock_can_win(monkeypatch, tuning):
    made_up_clock(monkeypatch, 5.0)
    assert "10.0 against Inductor's 5.0" in trace(add_rms, *row_inputs(64, 512), plain_norm=False).site.reason
    assert [done for _, done, _ in tuning] == list(range(tuning[0][2] + 1))


def test_a_wrong_result_is_rejected_however_fast(monkeypatch, tuning, caplog):
    def spoiled(op, call, chip, in_place=(), run=definition.run):
        outputs = run(op, call, chip, in_place)
        outputs["out0"][-1, -1] += tuple(call.config) == CONFIGS[0]
        return outputs

    monkeypatch.setattr(definition, "run", spoiled)
    made_up_clock(monkeypatch, 20.0)
    assert config_in(trace(add_rms, *row_inputs(64, 512), emulate="sm_80")) == CONFIGS[1]
    assert "gives a wrong result" in caplog.text


@pytest.mark.parametrize("stock_time", [1.0, 100.0])
def test_gemms_follow_their_timings(monkeypatch, tuning, stock_time):
    made_up_clock(monkeypatch, stock_time)
    site = checked(mlp_block, *block_inputs(100)).site
    assert site.absorbed == ({"gemm", "add", "next_gemm", "activation"} if stock_time > 10 else set())


def test_a_table_of_version_1_opens_whole_and_keeps_the_entries_of_kernels_that_are_gone(tmp_path, monkeypatch):
    (tmp_path / "emulated-sm-80-108-sms.json").write_text(VERSION_1)
    before = list(Table("emulated sm_80, 108 SMs").entries.values())
    assert len(before) == 2 and config_in(trace(add_rms, *row_inputs(64, 512), emulate="sm_80")) == ()
    made_up_clock(monkeypatch, 20.0)
    with measuring(lambda *_: None):
        assert trace(add_rms, *row_inputs(64, 512), emulate="sm_80").site.fused
    after = list(Table("emulated sm_80, 108 SMs").entries.values())
    assert len(after) == 3 and all(entry in after for entry in before)


@pytest.mark.parametrize("text", ["", "[]", VERSION_1.replace('": 1,', '": 2,', 1), VERSION_1.replace("64,", "0,")])
def test_a_table_that_cannot_be_read_is_ignored_and_left_as_it_is(tmp_path, text, caplog):
    (path := tmp_path / "gpu.json").write_text(text)
    Table("gpu").add(Entry("site", 1, (), 1.0, 2.0))
    assert path.read_text() == text and "is ignored" in caplog.text


def test_a_folder_that_cannot_be_entered_holds_no_table(tmp_path, monkeypatch):
    empty = table.digest()
    monkeypatch.setattr(table, "folder", lambda: tmp_path / ("x" * 300))  # permission bits would not stop root
    assert table.digest() == empty and not Table("gpu").entries
    assert trace(add_rms, *row_inputs(64, 512)).site.fused


@pytest.mark.parametrize(
    "config", ["8, 33, 4, 1", "8, 24, 4, 1", "16, 32, 4, 1", "8, 32, 4, 2", "8, 32, 0, 1", "8, 1, 32, 1", "8"]
)
def test_a_config_that_the_kernel_does_not_have_is_not_launched(monkeypatch, config):
    made_up_clock(monkeypatch, 20.0)
    with measuring(lambda *_: None):
        assert trace(add_rms, *row_inputs(64, 512), emulate="sm_80").site.fused
    stored = Table("emulated sm_80, 108 SMs")
    (entry,) = stored.entries.values()
    stored.add(replace(entry, config=(*map(int, config.split(",")), 0, 0)))
    assert config_in(trace(add_rms, *row_inputs(64, 512), emulate="sm_80")) == ()


def test_processes_keep_each_others_entries():
    one, other, entry, before = Table("gpu"), Table("gpu"), Entry("site", 1, (1, 2), 1.0, 2.0), table.digest()
    one.add(entry)
    other.add(replace(entry, rows=8))
    assert list(Table("gpu").entries.values()) == [entry, replace(entry, rows=8)]
    assert json.loads(one.path.read_text())["format_version"] == 1 and table.digest() != before


@settings(max_examples=500)
@given(chip=st.sampled_from(list(CHIPS.values())), width=st.integers(1, 2500).map(lambda n: 8 * n))
def test_every_candidate_can_launch(chip, width):
    backward = [each.row for each in spaces.backward_configs(backward_spec(width), chip)]
    for config in (*spaces.row_configs(spec(width), chip), *backward):
        assert config.threads % WARP == 0 and config.threads <= 1024 and 1 <= config.cluster <= chip.max_cluster
        assert config.threads_per_row % WARP == 0 or (WARP % config.threads_per_row == 0 and config.cluster == 1)


@pytest.mark.parametrize(
    ("chip", "width", "has_tma"), [("sm_90", 4096, True), ("sm_90", 576, False), ("sm_80", 4096, False)]
)
def test_tma_is_a_candidate_where_it_fits_and_survives_the_table(chip, width, has_tma):
    configs = spaces.backward_configs(backward_spec(width), CHIPS[chip])
    assert any(each.uses_tma for each in configs) == has_tma
    assert [BackwardConfig.from_numbers(each.to_numbers()) for each in configs] == configs


def test_a_backward_config_of_version_1_keeps_its_meaning():
    config = BackwardConfig.from_numbers(stored := (3, 8, 512, 1, 1, 0, 0))
    assert config == BackwardConfig(RowConfig(8, 512), stages=3) and config.to_numbers() == stored


@pytest.mark.parametrize(
    ("fn", "make_inputs", "entries"),
    [
        (add_rms, lambda: row_inputs(600, 5120, device=DEVICE), 1),
        (add_rms, lambda: [each.requires_grad_() for each in row_inputs(600, 1024, device=DEVICE)], 2),
        (attention_inputs(half_split), lambda: inputs(length=200, device=DEVICE), 1),
        (mlp_block, lambda: block_inputs(8, depth=1024, width=512, device=DEVICE), 2),
        pytest.param(
            mlp_block,
            lambda: block_inputs(8192, depth=1024, width=1024, hidden=2048, device=DEVICE),
            2,
            marks=pytest.mark.skipif(not HAS_GPU, reason="slow"),
        ),
    ],
    ids=["rows", "training", "rope", "few rows", "many rows"],
)
def test_max_autotune_through_all_of_inductor(fn, make_inputs, entries, monkeypatch, request, tmp_path, caplog):
    if not HAS_GPU:
        monkeypatch.setattr(compat, "microseconds", lambda fn, device: (fn(), 10.0)[1])
        request.getfixturevalue("tuning")
    args, options = (
        make_inputs(),
        {"max_autotune": HAS_GPU, "max_autotune_gemm_backends": "ATEN", "fx_graph_cache": False},
    )
    with torch.enable_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        assert_contract(compile_and_run(fn, *args, options=options).output, fn(*args), fn(*in_float64(args)))
    (path,) = tmp_path.glob("*.json")
    stored = json.loads(path.read_text())["entries"]
    assert len(stored) >= entries and all(1 < each["microseconds"] < 1000 for each in stored)
    assert "wrong result" not in caplog.text


@pytest.mark.parametrize("config", ["[8, 33, 4, 1, 0, 0]", "null"])
def test_tuning_measures_a_stale_or_failed_entry_again(tmp_path, monkeypatch, tuning, config):
    (tmp_path / "emulated-sm-80-108-sms.json").write_text(VERSION_1.replace("[8, 32, 4, 1, 0, 0]", config))
    made_up_clock(monkeypatch, 20.0)
    assert config_in(trace(add_rms, *row_inputs(64, 512), emulate="sm_80")) == CONFIGS[0]


def test_a_distant_entry_does_not_decide_a_dynamic_graph(monkeypatch):
    made_up_clock(monkeypatch, 1.0)
    with measuring(lambda *_: None):
        assert not trace(add_rms, *row_inputs(2, 512)).site.fused
    assert trace(add_rms, *row_inputs(300, 512), dynamic=True).site.absorbed == {"add"}


def test_without_memory_to_tune_the_heuristic_decides(monkeypatch, tuning, tmp_path):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(compat, "microseconds", full)
    assert trace(add_rms, *row_inputs(64, 512)).site.fused and not list(tmp_path.glob("*.json"))
