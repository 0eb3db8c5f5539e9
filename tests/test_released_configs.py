"""A table may hold any config that a release timed, so a change of heuristic must leave each one usable."""

import json
from dataclasses import astuple
from pathlib import Path

import pytest
from kernel_cases import BF16, backward_spec, spec

from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm_config import GemmSpec
from fused_norm.tuning import spaces

RELEASED = json.loads(Path(__file__).with_name("released_configs.json").read_text())


def cases(kernel):
    return [pytest.param(*each, id="-".join(map(str, each[:-1]))) for each in RELEASED[kernel]]


@pytest.mark.parametrize(("chip", "width", "configs"), cases("row"))
def test_row_configs(chip, width, configs):
    assert [each for each in configs if not spaces.is_row_config(each, spec(width), CHIPS[chip])] == []


@pytest.mark.parametrize(("chip", "width", "configs"), cases("backward"))
def test_backward_configs(chip, width, configs):
    usable = {each.to_numbers() for each in spaces.backward_configs(backward_spec(width), CHIPS[chip])}
    assert set(map(tuple, configs)) <= usable


@pytest.mark.parametrize(("rows", "depth", "width", "gated", "configs"), cases("gemm"))
def test_gemm_configs(rows, depth, width, gated, configs):
    gemm = GemmSpec(BF16, depth, (width,), gated=gated, activation="silu" if gated else None)
    assert set(map(tuple, configs)) <= set(map(astuple, spaces.gemm_configs(gemm, rows)))
