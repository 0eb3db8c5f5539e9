"""The code paths of other chips, built for a Hopper under their limits. `make sanitize` runs this file too."""

import itertools

import pytest
import torch
from attention_cases import ATTENTION_SPECS
from helpers import error
from other_chips import OTHERS, gemm_cases, on_hopper
from test_attention_kernel import check as check_attention

from fused_norm.kernels.attention.config import exceeded_attention_limit
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.gemm.samples import sample_arguments


def in_turn(cases_for):
    """Every case for sm_89, which has the least room, and every fourth for each of the others."""
    return [
        (name, case)
        for number, (name, chip) in enumerate(OTHERS.items())
        for case in list(cases_for(chip))[slice(None) if name == "sm_89" else slice(number % 4, None, 4)]
    ]


@pytest.mark.parametrize(("chip", "name"), in_turn(gemm_cases))
def test_a_gemm_against_its_reference(chip, name):
    spec, config = gemm_cases(OTHERS[chip])[name]
    gemm = OurGemm(spec, config, weights_are_settled=True)
    for rows in 1, config.tile_m // 2 + 1, config.tile_m:
        ours, expected = (sample_arguments(spec, config, rows, "cuda") for _ in range(2))
        gemm.launcher(on_hopper(OTHERS[chip]))(*ours)
        gemm.launcher(None)(*expected)
        for mine, theirs in zip(ours.outputs, expected.outputs, strict=True):
            assert error(mine, theirs.double()) < (5e-3 if spec.quantization else 1e-3)
            torch.testing.assert_close(mine.float(), theirs.float(), rtol=0.03, atol=0.2)


@pytest.mark.parametrize("chip", ["sm_80", "sm_120"])
def test_blocks_meet_with_the_same_bits_whatever_their_memory_held_in_a_graph_too(chip):
    spec, config = gemm_cases(OTHERS[chip])["skinny plain"]
    launch, arguments = (
        OurGemm(spec, config).launcher(on_hopper(OTHERS[chip])),
        sample_arguments(spec, config, 5, "cuda"),
    )
    launch(*arguments)
    (out,), results = arguments.outputs, []
    expected = out.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for filling in itertools.islice(itertools.cycle([0, -1, config.cluster - 1]), 12):
            torch.full((sum(config.column_tiles(spec)) * config.meeting_bytes // 8,), filling, device="cuda")
            out.zero_()
            launch(*arguments)
            results.append(out.clone())
    for _ in range(20):
        graph.replay()
        assert all(torch.equal(each, expected) for each in results)


def attention_cases(chip):
    return (name for name, spec in ATTENTION_SPECS.items() if not exceeded_attention_limit(spec, chip))


@pytest.mark.parametrize(("chip", "name"), in_turn(attention_cases))
def test_attention_against_its_reference(chip, name, monkeypatch):
    monkeypatch.setitem(CHIPS, "sm_90", on_hopper(OTHERS[chip]))
    for sizes in (1, 9), (1, 1000), (70, 300):
        check_attention(ATTENTION_SPECS[name], *sizes)
