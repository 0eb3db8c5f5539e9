"""What only a GPU can show of the GEMM rules, under default settings."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_contract,
    block_inputs,
    compile_and_run,
    decoder,
    in_float64,
    kernels_run_by,
    mlp_block,
    rms,
    tokens,
)

import fused_norm

SIZES = dict(depth=1024, width=1024, hidden=2048, device="cuda")


def ours_among(names):
    kinds = "gemm", "skinny", "row", "rope"
    return [kind for name in names for kind in kinds if name.startswith(f"fused_norm_{kind}")]


def test_a_large_block_is_two_launches():
    compiled, args = torch.compile(mlp_block, backend="fused_norm"), block_inputs(4, 2048, **SIZES)
    assert_contract(compiled(*args), mlp_block(*args), mlp_block(*in_float64(args)))
    names = kernels_run_by(lambda: compiled(*args))
    assert len(names) == 2 and ours_among(names) == ["gemm", "gemm"]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_one_dynamic_graph_picks_a_route_at_each_launch(mode):
    compiled = torch.compile(mlp_block, backend="fused_norm", dynamic=True, mode=mode)
    with fused_norm.record() as report:
        for rows, kind in [(5, "skinny"), (8192, "gemm"), (40, "skinny"), (70, "skinny"), (264, "row")]:
            args = block_inputs(rows, **SIZES)
            for _ in range(3):
                assert_contract(compiled(*args), mlp_block(*args), mlp_block(*in_float64(args)))
            assert ours_among(kernels_run_by(lambda args=args: compiled(*args))) == [kind] * 2
    assert len(report.sites) == 1


def test_a_decoding_layer_is_four_gemms_and_rope():
    model, ids = decoder("qwen3", num_hidden_layers=3).cuda(), tokens(4, 2, device="cuda")
    compiled = torch.compile(model, backend="fused_norm")
    assert_contract(compiled(ids), model(ids), in_float64(model)(ids))
    layer = ["skinny", "rope", *["skinny"] * 3]
    assert ours_among(kernels_run_by(lambda: compiled(ids))) == ["row", *layer * 3, "row"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_batch_invariance_a_row_has_the_same_bits_in_any_batch(dynamic):
    a, w, residual, *others = block_inputs(3000, **SIZES)
    compiled = torch.compile(mlp_block, backend="fused_norm", dynamic=dynamic)
    with fused_norm.config.patch(batch_invariant=True):
        whole = compiled(a, w, residual, *others)
        for rows in (1, 20, 100):
            some = compiled(a[-rows:].clone(), w, residual[-rows:].clone(), *others)
            assert all(torch.equal(ours, theirs[-rows:]) for ours, theirs in zip(some, whole, strict=True))


def test_a_users_triton_kernel_reads_normalised_values():
    from triton_copy import copy

    def fn(a, w_out, residual, gamma, w_next, _):
        y = rms(F.linear(a, w_out) + 256 * residual, gamma)
        copy[(y.numel() // 1024,)](y, out := torch.empty_like(y))
        return F.linear(y, w_next), out

    args = block_inputs(4, 2048, **SIZES)
    run = compile_and_run(fn, *args, fullgraph=True)
    assert_contract(run.output, fn(*args), fn(*in_float64(args)))
    assert "more than GEMMs read it" in run.site.reason
