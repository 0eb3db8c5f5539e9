"""The GEMM rules through all of Inductor: with real kernels on a GPU, emulated without one."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, add_rms, assert_contract, block_inputs, checked, compile_and_run, in_float64, mlp_block, rms
from torch._dynamo.utils import counters
from torch._inductor.fx_passes import pad_mm
from torch._inductor.utils import fresh_cache, run_and_get_code

import fused_norm
from fused_norm import compat
from fused_norm.passes import freezing
from fused_norm.planning import costs, editing
from fused_norm.planning.gemm.chain import GemmChain
from fused_norm.tuning.stock import extract

WHOLE = {"gemm", "add", "next_gemm", "activation"}


def merged_block(a, w, r, gamma, w_merged, _):
    y, h = add_rms(F.linear(a, w, gamma) * 0.5, r, gamma)
    gate, up = F.linear(y, w_merged).chunk(2, -1)
    return up * F.gelu(gate, approximate="tanh"), h


def projections(a, w, r, gamma, w_q, w_k):
    y = F.rms_norm(h := F.linear(a, w) + r, [128], eps=1e-6)
    return F.linear(y, w_q), F.linear(y, w_k[:64]), h


def norm_alone(a, w, r, gamma, *_):
    return rms(F.linear(a, w) * 3, gamma)


def statistic(a, w, r, *_):
    return torch.rsqrt((F.linear(a, w) + r).float().square().sum(-1) * 0.37 + 0.5)


@pytest.mark.parametrize("fn", [mlp_block, merged_block, projections, norm_alone, statistic])
def test_every_route_of_a_dynamic_graph(fn, monkeypatch):
    monkeypatch.setattr(costs, "_winning_rows", lambda *_: (300, 400))
    monkeypatch.setattr(costs.Costs, "stock", lambda *_: 1e6)
    monkeypatch.setattr(torch, "mm", counted(torch.mm, library_calls := []))
    monkeypatch.setattr(torch, "addmm", counted(torch.addmm, library_calls))
    compiled = torch.compile(fn, backend="fused_norm", dynamic=True, options={"fx_graph_cache": False})
    with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        for rows in (149, 33, 100, 150, 199, 200, 3, 9, 32):
            args = block_inputs(2, rows, device=DEVICE)
            library_calls.clear()
            assert_contract(compiled(*args), fn(*args), fn(*in_float64(args)))
            assert bool(library_calls) == (rows in (149, 200))
    (site,) = report.sites
    assert "gemm" in site.absorbed


def test_weights_stay_fusible_after_a_recompile_for_one_row():
    compiled = torch.compile(mlp_block, backend="fused_norm", dynamic=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        for rows in (1, 70, 90):
            compiled(*block_inputs(rows, device=DEVICE))
    assert [site.absorbed for site in report.sites] == [WHOLE, WHOLE]


def counted(fn, calls):
    return lambda *args, **kwargs: calls.append(fn) or fn(*args, **kwargs)


def test_a_data_dependent_row_count_that_may_be_zero():
    def selected(keep, a, w, r, *rest):
        rows = keep.nonzero()[:, 0]
        return mlp_block(a[rows], w, r[rows].cumsum(1), *rest)

    args, compiled = block_inputs(90, device=DEVICE), torch.compile(selected, backend="fused_norm", fullgraph=True)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        for count in (70, 0):
            keep = torch.arange(90, device=DEVICE) < count
            assert_contract(compiled(keep, *args), selected(keep, *args), selected(keep, *in_float64(args)))
    assert report.sites[0].absorbed == WHOLE


def test_an_output_that_nothing_reads():
    def only_sizes(*args):
        q, k, _ = projections(*args)
        return q * k.shape[0]

    checked(only_sizes, *block_inputs(70, device=DEVICE), runner=compile_and_run, force=True, dynamic=True)


class Block(torch.nn.Module):
    def __init__(self, dtype, gamma_scale=1.0):
        super().__init__()
        _, w, _, gamma, *weights = block_inputs(1, dtype=dtype, device=DEVICE)
        self.w, self.gamma, self.gate, self.up = map(torch.nn.Parameter, (w, gamma * gamma_scale, *weights))

    def forward(self, a, residual):
        return mlp_block(a, self.w, residual, self.gamma, self.gate, self.up)


def frozen(block):
    a, _, residual, *_ = block_inputs(2, 45, dtype=block.w.dtype, device=DEVICE)
    with torch._inductor.config.patch(freezing=True):
        return checked(block, a, residual, runner=compile_and_run, force=True)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def reads_the_sum(code):
    """Whether the next GEMM does, in place of a second tensor that has gamma applied."""
    return "Read(buffer='a_h'" in code


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_freezing_folds_gamma_and_drops_the_second_store(dtype):
    run, (code,) = run_and_get_code(frozen, Block(dtype))
    assert run.site.absorbed == WHOLE
    assert "'squares'" in code and reads_the_sum(code)


@pytest.mark.parametrize("folds", [True, False])
def test_freezing_sees_through_products_that_inductor_padded_and_joined(folds, monkeypatch):
    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    has_triton = "has_triton" if hasattr(pad_mm, "has_triton") else "has_triton_for_device"
    monkeypatch.setattr(pad_mm, has_triton, lambda *_: True)
    if not folds:
        monkeypatch.setattr(freezing, "_scaled", run_out_of_memory)
    with torch._inductor.config.patch({"force_shape_pad": True, "cpp.enable_concat_linear": True}):
        run, (code,) = run_and_get_code(frozen, Block(torch.bfloat16))
    assert "(128, 384)" in code  # the joined weight
    assert run.site.absorbed == WHOLE and reads_the_sum(code) == folds


def split_before_the_cut(kept):
    def block(a, w, r, gamma, w_merged, _):
        y, h = add_rms(F.linear(a, w), r, gamma)
        gate, up = F.linear(F.pad(y, (0, 0, 0, 3)), w_merged).chunk(2, -1)
        return F.silu(gate[:-3]) * up[kept], h

    return checked(block, *block_inputs(21), force=True, inductor={"freezing": True})


@pytest.mark.parametrize(("kept", "absorbed"), [(slice(-3), WHOLE), (slice(3, None), {"gemm", "add"})])
def test_freezing_moves_a_cut_only_if_every_part_drops_the_added_rows(kept, absorbed):
    assert split_before_the_cut(kept).site.absorbed == absorbed


@pytest.mark.plants_a_bug
def test_freezing_recovers_from_a_bug_while_it_moves_a_cut(monkeypatch, caplog):
    monkeypatch.setattr(editing, "take_view_of", None)
    assert split_before_the_cut(slice(-3)).site.absorbed == {"gemm", "add"}
    assert "a bug in fused-norm" in caplog.text


def test_freezing_folds_the_right_weights_on_a_cache_hit():
    with fresh_cache():
        frozen(Block(torch.bfloat16))
        hits = counters["inductor"]["fxgraph_cache_hit"]
        assert frozen(Block(torch.bfloat16)).site.absorbed == WHOLE
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_freezing_keeps_a_gamma_that_fp16_weights_cannot_hold():
    block = Block(torch.float16, gamma_scale=1e-2)
    block.gate.mul_(1e-3)
    assert "could overflow" in frozen(block).site.reason


def test_freezing_keeps_the_tiny_gamma_of_a_huge_channel():
    block = Block(torch.float16)
    block.gamma[7] = 1e-5
    a, _, residual, *_ = block_inputs(16, dtype=torch.float16, device=DEVICE)
    residual[:, 7] = 2e4
    with torch._inductor.config.patch(freezing=True):
        assert "could overflow" in checked(block, a / 10, residual, runner=compile_and_run, force=True).site.reason


def test_freezing_goes_on_without_folding_when_memory_runs_out(monkeypatch):
    monkeypatch.setattr(freezing, "_scaled", run_out_of_memory)
    run, (code,) = run_and_get_code(frozen, Block(torch.bfloat16))
    assert run.site.absorbed == WHOLE and not reads_the_sum(code)


def test_stock_compiles_a_section_from_within_the_pass(monkeypatch):
    shapes = []

    def check(chain, original=GemmChain.check):
        for stage in (chain.producer.gemm.stage(), chain.readers.launches[0].stage()):
            with compat.outside_of_compilation():
                section, inputs = extract(stage.replaced)
                outputs = compat.compile_with_stock(section, inputs)(*inputs)
            shapes.append([tuple(each.shape) for each in outputs])
        return original(chain)

    monkeypatch.setattr(GemmChain, "check", check)
    args = block_inputs(2, 45, device=DEVICE)
    run = checked(mlp_block, *args, runner=compile_and_run, force=True, options={"fx_graph_cache": False})
    assert shapes == [[(2, 45, 128), (2, 45, 128)], [(2, 45, 192)]] and run.site.absorbed == WHOLE


@pytest.mark.parametrize(
    ("prepare", "settled"),
    [
        (lambda a, w: (a, w), "False"),
        (lambda a, w: (a.tanh(), w), "True"),
        (lambda a, w: (a.clone(), w), "False"),  # Inductor drops the copy
        (lambda a, w: (a.tanh(), w * 2), "False"),
        (lambda a, w: (a.tanh(), w.mul_(2)), "False"),
    ],
)
def test_weights_load_early_only_if_a_kernel_of_this_graph_has_waited_for_them(prepare, settled):
    def site(a, w, r, gamma, *_):
        return add_rms(F.linear(*prepare(a, w)), r, gamma)

    with fused_norm.config.patch(emulate="sm_90", force=True):
        _, (code,) = run_and_get_code(torch.compile(site, backend="fused_norm"), *block_inputs(8, device=DEVICE))
    assert re.findall(r"weights_are_settled=(True|False)", code) == [settled]
