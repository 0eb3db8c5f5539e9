"""Inductor's other modes and its cache, and the packages that we must install beside."""

import pytest
import torch
from helpers import (
    DEVICE,
    add_rms,
    assert_contract,
    block_inputs,
    checked,
    compile_and_run,
    in_float64,
    mlp_block,
    rms,
    row_inputs,
)
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode

import fused_norm
from fused_norm.kernels import cache


@pytest.fixture
def emulating():
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        yield report


def test_eps_and_our_source_are_in_inductors_cache_key(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, _, w = row_inputs(8, 64, device=DEVICE)

    def hits(eps):
        before = counters["inductor"]["fxgraph_cache_hit"]
        assert checked(rms, x, w, eps, runner=compile_and_run, dynamic=False).site.fused
        return counters["inductor"]["fxgraph_cache_hit"] > before

    assert [hits(0.5), hits(0.5), hits(2.0)] == [False, True, False]
    digest = cache.source_digest
    monkeypatch.setattr(cache, "source_digest", lambda folder: digest(folder)[::-1])
    assert not hits(0.5)


def test_a_compiled_call_is_one_launch_with_no_dispatcher_and_no_copy(emulating):
    _, (code,) = run_and_get_code(torch.compile(add_rms, backend="fused_norm"), *row_inputs(8, 64, device=DEVICE))
    call = code[code.index("def call(") : code.index("return (", code.index("def call("))]
    steps = [line.strip() for line in call.splitlines() if "buf" in line and not line.strip().startswith("#")]
    assert len(steps) == 3 and all("empty_strided" in step for step in steps[:2]), call
    assert steps[2].startswith("fused_norm_")


def test_one_tensor_may_later_be_both_input_and_residual(emulating):
    x, r, w = row_inputs(8, 64, device=DEVICE)
    compiled, before = torch.compile(add_rms, backend="fused_norm"), x.clone()
    for residual in (r, x.view_as(x), x):
        assert_contract(compiled(x, residual, w), add_rms(x, residual, w), add_rms(*in_float64((x, residual, w))))
    assert torch.equal(x, before)
    assert emulating.sites and all(site.absorbed == {"add"} for site in emulating.sites)


@pytest.mark.parametrize("coordinate_descent", [False, True])
def test_a_product_of_one_row_that_max_autotune_turns_into_a_sum(coordinate_descent, monkeypatch):
    """Inductor does this on CUDA alone, so emulation never shows it."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr("fused_norm.ops.target.multiprocessors", lambda index: 132)
    shapes = [each.shape for each in block_inputs(1)]
    with FakeTensorMode():
        args = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    with torch._inductor.config.patch(use_joint_graph_passes=False, coordinate_descent_tuning=coordinate_descent):
        (site,) = fused_norm.explain(mlp_block, *args).sites
    assert site.absorbed == {"gemm", "add", "next_gemm", "activation"}
