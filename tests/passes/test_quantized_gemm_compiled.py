"""Quantized products through all of Inductor."""

import pytest
import torch
from helpers import DEVICE, HAS_GPU, assert_contract, compile_and_run, rand, some
from quantized_linears import FORMS, block, linear

import fused_norm
from fused_norm import compat
from fused_norm.tuning import table, tuned_costs


def check(fn, run, rows):
    inputs = [rand(*shape, device=DEVICE) for shape in ((rows, 128), (rows, 256), (256,))]
    assert_contract(run(*inputs), fn(*inputs), fn(*(each.double() for each in inputs)))


@pytest.mark.parametrize("form", some(FORMS))
def test_one_dynamic_graph_serves_all_row_counts(form):
    fn = block(form, merged=True, device=DEVICE)
    compiled = torch.compile(fn, backend=fused_norm.fused_norm_backend)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for rows in (17 if form == "int8" else 2), 24:  # eager's `_int_mm` takes no fewer
            check(fn, compiled, rows)
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (100, 300, 20000) if HAS_GPU else (100, 300):
                check(fn, compiled, rows)
    assert [{"gemm", "add", "next_gemm"} <= site.absorbed for site in report.sites if site.kind != "gemm"] == [True] * 2


def test_one_scale_for_many_rows_comes_from_the_gemms_partials():
    fn = block("fp8 per tensor", device=DEVICE)
    check(fn, lambda *inputs: compile_and_run(fn, *inputs, force=True).output, rows=600)


@pytest.mark.parametrize("form", some(["int8 weights", "fp8 per row", "int4 weights"]))
def test_the_autotuner_times_stock_on_the_original_steps(form, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(compat, "microseconds", lambda launch, _: (launch(), 1.0)[1])
    layer, x = linear(form, 128, 128, device=DEVICE), rand(20, 128, device=DEVICE)
    with tuned_costs.measuring(lambda *_: None):
        run = compile_and_run(layer, x)
    assert_contract(run.output, layer(x), layer(x.double()))
    (stored,) = table.folder().glob("*.json")
    assert "Quantization(" in stored.read_text()
