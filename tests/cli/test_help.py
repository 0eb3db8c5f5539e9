"""`--help` and `--version`."""

import pytest
from helpers import run_python

from fused_norm.cli.main import COMMANDS
from fused_norm.cli.parser import CHIP_NAMES
from fused_norm.kernels.chips import CHIPS


@pytest.mark.parametrize("flag", ["--help", "--version"])
@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_script_answers_without_torch(cli, monkeypatch, command, flag):
    monkeypatch.setenv("COLUMNS", "100")
    arguments = f"{command} {flag}".split()
    answer, _ = run_python(f"""
        import sys, _fused_norm_script
        sys.modules["torch"], sys.argv[1:] = None, {arguments}
        sys.exit(_fused_norm_script.main())
    """)
    assert answer.startswith(f"usage: fused-norm {command}" if flag == "--help" else "fused-norm ")
    assert answer == cli(*arguments).out.strip()


def test_the_parser_knows_every_chip():
    assert tuple(CHIPS) == CHIP_NAMES
