"""`fused-norm tune`."""

import json

import pytest
import torch
from cli_cases import workload
from helpers import HAS_GPU

import fused_norm
from fused_norm import compat
from fused_norm.cli import tune
from fused_norm.cli.errors import CommandError
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.target import Target
from fused_norm.tuning import stock
from fused_norm.tuning.table import Table


def test_tune_refuses_to_measure_what_it_cannot_store(model, monkeypatch):
    job, target = workload(model()), Target(CHIPS["sm_80"], torch.device("cpu"))
    (path := Table(target.gpu).path).parent.mkdir()
    path.write_text("{")
    with fused_norm.config.patch(emulate="sm_80"), pytest.raises(CommandError, match=r"\.json: remove it"):
        tune.tune(job, "cpu")
    monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(path / "cache"))
    with pytest.raises(CommandError, match="set FUSED_NORM_CACHE_DIR"):
        tune.tune(job, "cpu")


def test_tune_shows_its_progress_and_fills_the_table(cli, model, monkeypatch, tmp_path):
    if not HAS_GPU:
        monkeypatch.setattr(tune.hardware, "require_gpu", lambda: "no GPU")
        monkeypatch.setattr(tune, "tune", lambda workload, _, own=tune.tune: own(workload, "cpu"))
        monkeypatch.setattr(compat, "microseconds", lambda *_: 5.0)
        monkeypatch.setattr(stock, "microseconds", lambda *_: 20.0)
    with fused_norm.config.patch(emulate="sm_90"):
        result = cli("tune", model(), "--batch", "2", "--tokens", "4")
    assert result.status == 0, result.err
    assert "site 2: " in result.err and "[not-measured]" not in result.out
    assert ("of 3 norms" if HAS_GPU else "3 of 3 norms fused") in result.out  # real timings may favour Inductor
    (path,) = (tmp_path / "tuning").glob("*.json")
    assert len(json.loads(path.read_text())["entries"]) >= 2
