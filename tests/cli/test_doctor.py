"""`fused-norm doctor`."""

import importlib.metadata
import runpy
import sys
import tomllib
from unittest import mock

import pytest
import torch
from cli_cases import assert_one_line
from helpers import ROOT, interpreting_backend

import fused_norm
from fused_norm.cli import doctor, hardware


class TestDoctor:
    def test_without_a_gpu_it_still_builds(self, cli, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        result = cli("doctor")
        assert_one_line(result, "these checks failed: GPU\n")
        assert result.out.splitlines()[-1].split()[:3] == ["ok", "trial", "build"]

    def test_a_broken_dsl(self, cli, monkeypatch):
        monkeypatch.setitem(sys.modules, "cutlass", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        result = cli("doctor")
        assert "reinstall nvidia-cutlass-dsl" in result.out and "trial" not in result.out

    def test_its_versions_are_the_projects(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        declared = {each.split(";")[0] for each in project["dependencies"] + project["optional-dependencies"]["cli"]}
        ranges = (f"{name}>={low}" + (f",<{high}" if high else "") for name, (low, high) in doctor.VERSIONS.items())
        assert set(ranges) <= declared

    @pytest.mark.parametrize(
        ("name", "version", "state"),
        [("torch", "2.9.1+cu128", "FAIL"), ("torch", "2.11.0a0+git1", "ok"), ("nvidia-cutlass-dsl", "5.0.0", "FAIL"), ("transformers", "4.57.1", "note")],
    )  # fmt: skip
    def test_packages(self, monkeypatch, name, version, state):
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
        finding = doctor.check_package(name)
        assert (finding.state, "pip install" in finding.text) == (state, state != "ok")

    @pytest.mark.parametrize(("dsl", "driver", "state"), [("13.1", "12.8", "FAIL"), ("12.9", "12.4", "ok"), ("12.9", "13.0", "ok")])  # fmt: skip
    def test_the_dsl_against_the_driver(self, dsl, driver, state):
        assert doctor.check_dsl_cuda(dsl, driver).state == state

    @pytest.mark.parametrize(
        ("built_for", "driver", "chip", "text"),
        [
            (None, "13.0", None, "install a CUDA build"),
            ("13.0", None, None, "no NVIDIA driver"),
            ("13.0", "12.4", None, "the driver is for 12.4"),
            ("12.8", "13.0", None, "CUDA_VISIBLE_DEVICES"),
            ("12.8", "13.0", (7, 0), "is sm_70 and keeps Inductor's code"),
            ("12.8", "13.0", (9, 0), "card, sm_90"),
        ],
    )
    def test_gpus(self, monkeypatch, built_for, driver, chip, text):
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: chip is not None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: chip)
        finding = doctor.check_gpu(driver)
        assert text in finding.text and (finding.state == "ok") == (chip == (9, 0))

    @pytest.mark.parametrize(("emulate", "state", "text"), [("sm_80", "ok", "agrees"), (None, "FAIL", "on CPU")])
    def test_the_trial_run(self, monkeypatch, emulate, state, text):
        monkeypatch.setattr(fused_norm, "fused_norm_backend", interpreting_backend([]))
        with fused_norm.config.patch(emulate=emulate):
            finding = doctor.check_run("cpu")
        assert finding.state == state and text in finding.text


class TestAnOldDriver:
    @pytest.fixture(autouse=True)
    def torch_for_a_newer_cuda(self, monkeypatch):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def test_the_commands_name_it(self, cli, model, monkeypatch):
        monkeypatch.setattr(hardware, "driver_cuda", lambda: "12.4")
        assert doctor.check_gpu("12.4").text.startswith("the NVIDIA driver is too old")
        assert_one_line(cli("bench", model()), "the NVIDIA driver is too old")

    @pytest.mark.parametrize(
        ("error", "text"),
        [
            (RuntimeError("The NVIDIA driver on your system is too old (found version 12040)."), "driver is too old"),
            (RuntimeError("Found no NVIDIA driver on your system."), "No GPU"),
            (AssertionError("Torch not compiled with CUDA enabled"), "No GPU"),
        ],
    )
    @pytest.mark.parametrize("example", ["demo", "finetune", "quantize"])
    def test_the_examples_tell_it_from_no_gpu(self, monkeypatch, capsys, example, error, text):
        pytest.importorskip("torchao")
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [example])
        main = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))["main"]
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=error))
        monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", mock.Mock(side_effect=InterruptedError))
        with fused_norm.config.patch(emulate=None, force=False), pytest.raises(InterruptedError):
            main()
        assert text in capsys.readouterr().out
