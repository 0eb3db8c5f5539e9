"""`fused-norm explain`, and the files that it writes."""

import json

import pytest
from cli_cases import LLAMA, assert_one_line

from fused_norm import Report, Site
from fused_norm.cli.workload import Workload


class TestExplain:
    def test_it_prints_and_writes_one_report(self, cli, model, tmp_path):
        result = cli(
            "explain", model(), "--chip", "sm_90", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
        )
        report = Report.from_json((tmp_path / "r.json").read_text())
        assert result.status == 0
        assert result.out == f"{tmp_path}: inference, 4 x 512 tokens, bfloat16, sm_90\n{report}\n"
        assert [site.fused for site in report.sites] == [True] * 3
        assert "<h2>model.layers.0.post_attention_layernorm</h2>" in (tmp_path / "r.html").read_text()

    def test_the_flags_reach_the_graph(self, cli, model, tmp_path):
        flags = "--training", "--dtype=float32", "--batch=3", "--tokens=7", "--chip=sm_90", "--html"
        assert "+backward" in cli("explain", model(), *flags, tmp_path / "r.html").out
        assert ">3\N{MULTIPLICATION SIGN}7\N{MULTIPLICATION SIGN}128<" in (page := (tmp_path / "r.html").read_text())
        assert "bf16" not in page and "fused GEMM" not in page

    def test_the_chip_reaches_the_rules(self, cli, model, block):
        assert "sm_100 ours takes" in " ".join(cli("explain", model(), "--chip", "sm_100").out.split())

    @pytest.mark.parametrize(("is_terminal", "width"), [(True, 30), (False, 80)])
    def test_only_a_terminal_sets_the_width(self, cli, model, monkeypatch, is_terminal, width):
        report = Report([Site(kind="rms_norm", fused=True, absorbed=set(), reason=None, module="x" * 200, source="")])
        monkeypatch.setattr(Workload, "trace", lambda *args: report)
        monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
        monkeypatch.setenv("COLUMNS", "30")
        assert max(map(len, cli("explain", model()).out.splitlines()[1:])) == width

    def test_an_encoder_with_a_decoder(self, cli, tmp_path):
        config = dict(model_type="t5", d_model=64, d_ff=128, num_layers=1, num_heads=1)
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert "decoder.final_layer_norm" in cli("explain", tmp_path, "--tokens", 8).out


class TestDestinations:
    @pytest.fixture(autouse=True)
    def links(self, model, tmp_path, monkeypatch):
        model()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        (tmp_path / "here").symlink_to(".")
        (tmp_path / "soft").symlink_to("config.json")
        (tmp_path / "hard").hardlink_to("config.json")
        (tmp_path / "dangling").symlink_to("out")

    @pytest.mark.parametrize("flag", ["--json", "--html"])
    @pytest.mark.parametrize(
        ("name", "path"),
        [(".", "here/config.json"), (".", "soft"), ("config.json", "hard"), ("soft", "config.json"), ("~", "~/soft")],
    )
    def test_the_config_is_not_overwritten(self, cli, tmp_path, flag, name, path):
        assert_one_line(cli("explain", name, flag, path), "would overwrite the model's config")
        assert json.loads((tmp_path / "config.json").read_text()) == LLAMA

    def test_nor_is_one_from_the_hub(self, cli, tmp_path, monkeypatch):
        repository, commit = tmp_path / "models--some--model", "0" * 40
        for folder in "refs", f"snapshots/{commit}":
            (repository / folder).mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit / "config.json").symlink_to(tmp_path / "config.json")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        assert_one_line(cli("explain", "some/model", "--json", "config.json"), "would overwrite")

    @pytest.mark.parametrize("path", ["out", "here/out", "dangling", "~/out"])
    def test_the_two_are_not_one_file(self, cli, tmp_path, path):
        assert_one_line(cli("explain", ".", "--json", "out", "--html", path), "are the same file")
        assert not (tmp_path / "out").exists()

    def test_an_earlier_report_is_replaced(self, cli, block, tmp_path):
        (tmp_path / "out").write_text("earlier")
        assert cli("explain", "~", "--json=~/out").status == 0
        assert Report.from_json((tmp_path / "out").read_bytes()).sites
