"""The `fused-norm` command, and models that are folders with a config and nothing else."""

import json
from types import SimpleNamespace

import pytest
import torch
from cli_cases import LLAMA
from helpers import block_inputs, mlp_block

from fused_norm.cli.main import main


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def model(tmp_path):
    def with_config(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return str(tmp_path)

    return with_config


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


class Block(torch.nn.Module):
    """Far quicker to trace than a decoder."""

    def __init__(self):
        super().__init__()
        _, w_out, _, *others = block_inputs(1, depth=128, hidden=128)
        self.table, self.weights = torch.nn.Embedding(128, 128), torch.nn.ParameterList([w_out, *others])

    def forward(self, input_ids):
        x, (w_out, *others) = self.table(input_ids), self.weights
        return (mlp_block(x, w_out, x, *others)[0] @ w_out,)


@pytest.fixture
def block(monkeypatch):
    monkeypatch.setattr("fused_norm.cli.workload.build_model", lambda config, dtype, device: Block().to(device, dtype))
