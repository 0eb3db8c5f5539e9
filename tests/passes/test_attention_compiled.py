"""Decode steps through all of Inductor."""

import pytest
import torch
from decoders import interleaved, language_model, merged_block, merged_inputs, steps
from helpers import DEVICE, HAS_GPU, assert_contract, in_float64, kernels_run_by, some, tokens
from torch._inductor.utils import run_and_get_code

import fused_norm

pytestmark = pytest.mark.slow
WHOLE = {"rope", "cache", "attention"}
STEPS = {
    "static": ("qwen3", {}, {}, {}),
    "several tokens": ("llama", {}, {"tokens": 5}, {}),
    "tuned": ("llama", {}, {"batch": 1}, {"options": {"coordinate_descent_tuning": True}}),
    "dynamic": ("qwen2", {}, {"is_static": False}, {}),
    "in CUDA graphs": ("llama", {}, {}, {"mode": "reduce-overhead"}),
    "soft cap": ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 2.0, "head_dim": 256}, {}, {}),
    "dynamic window": ("mistral", {"sliding_window": 13}, {"is_static": False}, {"dynamic": True}),
}


@pytest.mark.parametrize("name", some(STEPS))
def test_steps_of_a_model(name):
    family, sizes, options, compile_options = STEPS[name]
    model, options = language_model(family, **sizes), dict(options)
    ids, wide = tokens(options.pop("batch", 3), 12 + 4 * options.get("tokens", 1), device=DEVICE), in_float64(model)
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        ours = steps(model, torch.compile(model, backend="fused_norm", **compile_options), ids, 12, **options)
    assert_contract(ours, steps(model, model, ids, 12, **options), steps(wide, wide, ids, 12, **options))
    assert {frozenset(site.absorbed) for site in report.sites if site.kind == "attention"} == {frozenset(WHOLE)}
    assert sum("next_gemm" in site.absorbed for site in report.sites) >= 4


@pytest.mark.parametrize("count", [2, 20], ids=["attention", "rope"])
def test_the_cache_is_written_in_place(count):
    block, inputs = merged_block(interleaved), merged_inputs(count, device=DEVICE)
    others = [each.clone() for each in inputs]
    with fused_norm.config.patch(emulate="sm_90"):
        out, (code,) = run_and_get_code(torch.compile(block, backend="fused_norm"), *inputs)
    torch.testing.assert_close((out, inputs), (block(*others), others), atol=0.05, rtol=0.05)
    assert not [line for line in code.splitlines() if "empty_strided" in line and "(3, 2, 50, 64)" in line]


@pytest.mark.skipif(not HAS_GPU, reason="counts launches on a GPU")
def test_a_layer_is_five_launches():
    counts, ids = [], tokens(2, 14, device=DEVICE)
    for layers in (2, 4):
        model, calls = language_model("qwen3", num_hidden_layers=layers), []
        compiled = torch.compile(model, backend="fused_norm", dynamic=False)

        def counted(compiled=compiled, calls=calls, **inputs):
            results = []
            calls.append(kernels_run_by(lambda: results.append(compiled(**inputs))))
            return results[0]

        steps(model, counted, ids, 12)
        counts.append(len(calls[-1]))
    assert counts[1] - counts[0] == 2 * 5
