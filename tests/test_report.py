"""`record`, the dumps and the logs."""

import inspect
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from expecttest import assert_expected_inline
from helpers import DEVICE, add_rms, compile_and_run, decoder, rand, row_inputs, run_python, tokens, trace
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import fused_norm
from fused_norm import Report, Site
from fused_norm.reasons import Cause


def test_the_table_groups_repeated_layers():
    table = str(Report(trace(decoder("llama", num_hidden_layers=3), tokens(2, 8)).sites))
    assert_expected_inline(
        re.sub(r"py:\d\d", "py:NN", table),
        """\
fused-norm: 7 of 7 norms fused
1 x layers.0.input_layernorm (rms_norm, modeling_llama.py:NN)
    fused: norm+rope+next_gemm
3 x layers.*.post_attention_layernorm (rms_norm, modeling_llama.py:NN)
    fused: gemm+add+norm+next_gemm+activation
2 x layers.*.input_layernorm (rms_norm, modeling_llama.py:NN)
    fused: gemm+add+norm+rope+next_gemm
1 x norm (rms_norm, modeling_llama.py:NN)
    fused: gemm+add+norm""",
    )
    assert str(Report()) == "fused-norm: no norms in the graphs that were compiled"


def test_a_norm_with_nothing_to_add_is_simply_fused():
    reason = Cause.NOTHING_TO_ADD("no residual add feeds it")
    site = Site(kind="rms_norm", fused=True, absorbed=set(), reason=reason, module="norm", source="model.py:7")
    assert str(Report([site])).endswith("    fused: norm")


def test_each_outcome_has_its_own_words_and_fits_the_width(monkeypatch):
    reason = Cause.NOT_FASTER("the GEMM after it would take longer than cuBLAS does")
    outcomes = (True, {"add"}), (False, {"next_gemm"}), (False, set())
    place = dict(kind="rms_norm", reason=reason, module="norm", source="/src/model.py:7")
    report = Report([Site(fused=fused, absorbed=absorbed, **place) for fused, absorbed in outcomes])
    assert_expected_inline(
        report.render(75),
        """\
fused-norm: 1 of 3 norms fused
1 x norm (rms_norm, model.py:7)
    fused: add+norm
    why no more: the GEMM after it would take longer than cuBLAS does
      [not-faster]
1 x norm (rms_norm, model.py:7)
    partly fused: only next_gemm
    why not the rest: the GEMM after it would take longer than cuBLAS does
      [not-faster]
1 x norm (rms_norm, model.py:7)
    not fused: the GEMM after it would take longer than cuBLAS does
      [not-faster]""",
    )
    report.sites[0].module = "long." * 40
    assert [max(map(len, report.render(width).splitlines())) for width in (20, 80, 120)] == [20, 80, 120]
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert str(report) == report.render(80)


def test_an_empty_report_says_whether_a_graph_was_compiled():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, bos_token_id=0, eos_token_id=0)
    compiled = torch.compile(transformers.GPT2LMHeadModel(config), backend=fused_norm.fused_norm_backend)
    with fused_norm.record() as report:
        compiled.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=1)
        assert str(report).startswith("fused-norm: no graph was compiled\n")
        assert "custom_generate=fused_norm.generate" in str(report)
        assert json.loads(report.to_json()) == {"format_version": 1, "sites": []}
        trace(lambda x: x + 1, torch.ones(2))
    assert str(report) == "fused-norm: no norms in the graphs that were compiled"


def test_a_site_names_its_module_and_the_users_line():
    model = decoder("qwen3", num_hidden_layers=1)
    sites = trace(model, tokens(2, 8)).sites
    assert sorted(site.module for site in sites) == sorted(
        name for name, _ in model.named_modules() if name.endswith("norm")
    )
    path, line = trace(add_rms, *row_inputs(8, 64)).site.source.split(":")
    assert "rsqrt" in Path(path).read_text().splitlines()[int(line) - 1]


def test_a_cache_hit_reports_the_model_in_hand():
    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.RMSNorm(64, device=DEVICE)

        def forward(self, x):
            return self.first(x + x)

    class Second(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.second = torch.nn.RMSNorm(64, device=DEVICE)

        def forward(self, x):
            return self.second(x + x)

    with fresh_cache():
        before = counters["inductor"]["fxgraph_cache_hit"]
        sites = [
            compile_and_run(cls(), rand(8, 64, dtype=torch.float32, device=DEVICE)).site
            for cls in (First, First, Second)
        ]
    assert counters["inductor"]["fxgraph_cache_hit"] == before + 2
    assert sites[0] == sites[1]
    assert (sites[2].module, sites[2].absorbed) == ("second", {"add"})
    assert sites[2].source == f"{__file__}:{inspect.getsourcelines(Second.forward)[1] + 1}"
    assert not any("fused_norm" in key for key in counters["inductor"])


def test_records_nest_and_end():
    with fused_norm.record() as outer:
        trace(add_rms, *row_inputs(8, 64))
        with fused_norm.record() as inner:
            trace(add_rms, *row_inputs(8, 64))
    trace(add_rms, *row_inputs(8, 64))
    assert (len(outer.sites), len(inner.sites)) == (2, 1)


def test_a_stored_report_opens_whole():
    text = (Path(__file__).parent / "data" / "report_v1.json").read_text()
    report = Report.from_json(text)
    expected = Site(
        kind="rms_norm",
        fused=True,
        absorbed={"add"},
        reason=None,
        module="layers.0.post_attention_layernorm",
        source="model.py:66",
    )
    assert report.sites[0] == expected
    assert json.loads(report.to_json()) == json.loads(text)
    with pytest.raises(ValueError, match="not 2"):
        Report.from_json('{"format_version": 2}')


def assert_dump(folder):
    assert "rsqrt" in (folder / "before.py").read_text()
    assert "aten.rsqrt" not in (folder / "after.py").read_text()
    assert re.search(r"^\+.*_rows", (folder / "changes.diff").read_text(), re.M)
    assert Report.from_json((folder / "report.json").read_text()).sites[0].absorbed == {"add"}


def test_a_graph_that_is_in_the_cache_is_dumped_too(tmp_path):
    args = row_inputs(8, 64, device=DEVICE)
    compile_and_run(add_rms, *args)
    with fused_norm.config.patch(dump_dir=tmp_path / "dumps"):
        compile_and_run(add_rms, *args)
        compile_and_run(add_rms, *args)
    assert_dump(tmp_path / "dumps" / "graph_0")
    assert_dump(tmp_path / "dumps" / "graph_1")


def test_a_dump_folder_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert trace(add_rms, *row_inputs(8, 64), dump_dir=tmp_path / "file" / "dumps").site.fused
    assert "cannot write the graph dump" in caplog.text


@pytest.mark.slow
def test_the_environment_variables(tmp_path):
    code = "from helpers import *; compile_and_run(add_rms, *row_inputs(8, 64, device=DEVICE))"
    _, log = run_python(
        code, cwd=tmp_path, FUSED_NORM_DUMP="dumps", TORCH_LOGS="+fused_norm", TORCH_COMPILE_DEBUG=1, TORCH_TRACE=tmp_path / "trace"
    )  # fmt: skip
    assert "RowFusion at rsqrt: saves 0.0 µs" in log
    assert "fused, absorbing ['add']" in log
    assert_dump(tmp_path / "dumps" / "graph_0")
    assert_dump(next((tmp_path / "torch_compile_debug").rglob("fused_norm/graph_0")))
    assert "config.fused_norm" not in next((tmp_path / "torch_compile_debug").rglob("fx_graph_runnable.py")).read_text()
    traced = "".join(path.read_text() for path in (tmp_path / "trace").iterdir())
    assert all(f'"fused_norm_{name}"' in traced for name in ("before", "after", "changes", "report"))


def test_every_code_is_explained():
    table = (Path(__file__).parents[1] / "docs" / "troubleshooting.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)` \|", table, re.MULTILINE)) == {cause.value for cause in Cause}


def test_a_site_gives_the_first_code_in_its_reason():
    def site(reason):
        return fused_norm.Site(kind="rms_norm", fused=False, absorbed=set(), reason=reason, module="", source="")

    joined = f"{Cause.LAYOUT('it reduces over axes [1]')}; in its backward, {Cause.DTYPE('float64')}"
    assert [site(each).code for each in (joined, "from an earlier release", None)] == ["layout", None, None]
