"""Decisions under default settings, at sizes that are only traced."""

import pytest
import torch
import torch.nn.functional as F
from gemm_cases import stage_one
from helpers import add_rms, block_inputs, mlp_block, padded_block, rms
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fused_norm
from fused_norm.kernels.gemm.spec import MOST_ROWS, GemmSpec
from fused_norm.ops.gemm.tilings import from_numbers, to_numbers
from fused_norm.planning.costs import Costs, Stage, choose
from fused_norm.program.library import copy

bf16 = torch.bfloat16


def site_of(fn, rows, depth=2048, width=2048, hidden=8192):
    (site,) = fused_norm.explain(fn, *block_inputs(rows, depth=depth, width=width, hidden=hidden, device="meta")).sites
    return site


@pytest.mark.parametrize(
    ("rows", "absorbed", "reason"),
    [
        (8192, {"gemm", "add", "next_gemm", "activation"}, ""),
        (700, {"add", "next_gemm", "activation"}, "storing its output is quicker"),
        (100, {"gemm", "add", "next_gemm", "activation"}, ""),
        (16, {"gemm", "add", "next_gemm", "activation"}, ""),
    ],
)
def test_each_side_is_taken_where_it_pays(rows, absorbed, reason):
    site = site_of(mlp_block, rows)
    assert site.absorbed == absorbed and reason in (site.reason or "")


def test_an_activation_that_inductor_fuses_onwards_is_left_to_it():
    def scaled(*args):
        out, h = mlp_block(*args)
        return out / out.abs().amax(-1, keepdim=True), h

    assert site_of(scaled, 8192).absorbed == {"gemm", "add", "next_gemm"}


def test_a_norm_that_shares_its_kernel_keeps_its_gemm_and_gives_up_its_activation():
    def squashed(a, w, r, gamma, w_gate, w_up):
        return F.gelu(F.linear(rms(F.linear(a, w).sin(), gamma), w_gate))

    site = site_of(squashed, 8192, depth=1024, width=1024, hidden=4096)
    assert (site.fused, site.absorbed) == (False, {"next_gemm", "activation"}) and "its input" in site.reason
    assert "only next_gemm+activation" in str(fused_norm.Report([site]))


def test_a_residual_that_inductor_would_not_store_is_not_stored_for_us():
    site = site_of(lambda a, w, r, gamma, *_: add_rms(F.linear(a, w), r.sin(), gamma), 8192)
    assert not site.fused and "sin" in site.reason


def test_rows_that_inductor_padded_stay_fusible():
    args = block_inputs(8191, depth=2048, width=2048, hidden=8192, device="meta")
    assert fused_norm.explain(padded_block, *args).sites[0].reason is None


def test_an_activation_stays_fusible_where_inductor_padded_the_gemm_after_it():
    def block(*args):
        out, h = mlp_block(*args)
        return F.linear(F.pad(out, (0, 0, 0, 6)), args[-1].T)[:-6], h

    assert "activation" in site_of(block, 2).absorbed


@pytest.mark.parametrize(
    ("invariant", "tile_m"),
    [(False, [16, 16, 32, 64, 64, None, 128, None]), (True, [16, 16, 32, 64, 64, 128, 128, None])],
)
def test_a_dynamic_graph_picks_its_main_loop_from_the_rows(invariant, tile_m):
    spec = GemmSpec(bf16, 2048, (2048,), stage_one())
    stage, rows = Stage(spec, (2048,), stock_pass=8 * 2048), ShapeEnv().create_unbacked_symint()
    (tilings,) = choose([stage], rows, Costs(), forced=invariant, batch_invariant=invariant).tilings
    taken = [
        [each for each in tilings if each.first_row_count <= m][-1].config
        for m in (1, 16, 17, 64, 65, 512, 10**6, MOST_ROWS)
    ]
    assert [config and config.tile_m for config in taken] == tile_m
    assert taken[0].cluster == (1 if invariant else 3)
    assert from_numbers(to_numbers(tilings)) == tilings


@pytest.mark.parametrize(("rows", "width", "tile"), [(8192, 4096, 256), (16384, 576, 192), (1024, 2048, 128)])
def test_the_tile_fits_the_shape(rows, width, tile):
    assert Costs().fastest(GemmSpec(bf16, 2048, (width,), copy(bf16)), rows).tile_n == tile


@pytest.mark.parametrize(("rows", "fused"), [(8192, True), (100, False)])
def test_a_vector_that_needs_a_launch_of_its_own_is_weighed_against_the_gemms_gain(rows, fused):
    def block(a, w, r, gamma, *_):
        return add_rms(F.linear(a, w) * gamma.sin(), r, gamma)

    site = site_of(block, rows, depth=1024, width=1024)
    assert (site.fused, "gemm" in site.absorbed) == (fused, fused)
