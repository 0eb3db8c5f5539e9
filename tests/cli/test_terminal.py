"""No control character reaches the terminal."""

import json
import logging
import warnings

import pytest
from cli_cases import LLAMA

from fused_norm import Report
from fused_norm.cli import doctor, precompile, tune
from fused_norm.cli.errors import CommandError
from fused_norm.cli.workload import Workload
from fused_norm.progress import progress


class TestControlCharacters:
    RAW, SPELT = "a\x1b[2J\x07\r\x9b\u202e\udcffé", r"a\x1b[2J\x07\r\x9b\u202e\udcffé"

    def assert_spelt(self, text):
        assert self.SPELT in text and text.replace("\n", "").isprintable()

    @pytest.fixture
    def folder(self, tmp_path):
        (folder := tmp_path / self.RAW).mkdir()
        (folder / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "fp8"}}))
        return folder

    def test_in_a_run(self, cli, block, folder):
        result = cli("explain", folder, "--html", folder / "page")
        for text in result.out, result.err, (folder / "page").read_text():
            self.assert_spelt(text)

    def test_in_a_quantization_config(self, cli, block, model):
        folder = model(quantization_config={"quant_method": self.RAW})
        result = cli("explain", folder)
        for text in result.out, result.err, cli("precompile", folder).err:
            self.assert_spelt(text)

    def test_in_errors(self, cli, folder):
        self.assert_spelt(cli("explain", folder / "absent").err)
        self.assert_spelt(cli("doctor", self.RAW).err)

    def test_in_what_libraries_say(self, cli, model, monkeypatch, caplog):
        def trace(*args):
            warnings.warn(self.RAW, stacklevel=1)
            logging.getLogger("library").warning("%s", self.RAW)
            raise CommandError("it failed") from ValueError(self.RAW)

        monkeypatch.setattr(Workload, "trace", trace)
        caplog.set_level(logging.DEBUG, "fused_norm.cli.main")
        self.assert_spelt(cli("explain", model()).err)
        warning, traceback = map(logging.Formatter().format, caplog.records)
        self.assert_spelt(warning)
        self.assert_spelt(traceback)

    def test_in_the_cache_folder(self, cli, model, folder, monkeypatch):
        monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(folder))
        monkeypatch.setattr(precompile, "kernels_of", lambda *args: [])
        self.assert_spelt(cli("precompile", model()).out)
        monkeypatch.setattr(doctor, "dsl_problem", lambda: "no trial is needed")
        self.assert_spelt(cli("doctor").out)
        monkeypatch.setattr(tune.hardware, "require_gpu", lambda: "no GPU")
        monkeypatch.setattr(tune, "tune", lambda *args: Report())
        monkeypatch.setattr(tune.table, "folder", lambda: folder)
        self.assert_spelt(cli("tune", model()).out)

    def test_in_progress(self, capsys):
        with progress(1) as advance:
            advance(self.RAW)
        self.assert_spelt(capsys.readouterr().err)
