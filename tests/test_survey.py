"""The survey's own count, and its way of pairing norms with sites."""

import pytest

from benchmarks import survey, survey_models
from benchmarks.survey_count import count_norms
from benchmarks.survey_summary import found, summary


def site(module, kind="rms_norm", fused=True, reason=None):
    return {"module": module, "kind": kind, "fused": fused, "absorbed": [], "reason": reason}


@pytest.mark.parametrize(
    ("family", "norms"),
    [
        pytest.param("qwen3", 2 * 4 + 1, id="two layers"),
        pytest.param("gemma3_text", 6 * 6 + 1, id="up to the first global layer"),
        pytest.param("roberta-prelayernorm", 2 * 2 + 3, id="a misleading class name"),
        pytest.param("jetmoe", 2 * 2 + 1, id="a model that reads values"),
        pytest.param("mamba", 2 + 1, id="layer types that cannot be set"),
    ],
)
def test_the_count(family, norms):
    assert count_norms(survey_models.build(family)).total() == norms


def test_a_site_too_many_does_not_hide_a_miss():
    ran = {"model.layers.0.norm:RMSNorm": 2, "model.final_norm:RMSNorm": 1, "model.q_norm:RMSNorm": 1}
    sites = [site("layers.0.norm")] * 3 + [site("model.attention"), site("norm"), site("model.q_norm", "near_miss")]
    assert found(ran, {"sites": sites}) == sites[:2]


def test_layers_that_share_a_graph_are_each_found():
    sites = [site("layers.0.norm"), site("layers.*.norm")]
    assert found({"layers.0.norm:RMSNorm": 1, "layers.1.norm:RMSNorm": 1}, {"sites": sites}) == sites


def test_failures_are_listed_and_their_norms_count_as_missed():
    crashed = {"sites": [], "error": "KeyError"}
    text = summary(
        [
            {"family": "a", "ran": {"norm:RMSNorm": 1}, "explained": {"sites": [site("norm")]}},
            {"family": "b", "ran": {"norm:RMSNorm": 3}, "explained": crashed, "stock_on_zeros": {"sites": []}},
            {"family": "c", "stage": "build", "error": "ImportError"},
        ]
    )
    for line in ["2 of 3 families run, with 4 norms", "1  found (25.0%)", "b: a crash that stock does not have"]:
        assert line in text
    assert "c: failed at the stage 'build': ImportError" in text


def test_a_family_from_end_to_end():
    result = {key: value for finding in survey.findings("gpt2") for key, value in finding.items()}
    assert [each["fused"] for each in found(result["ran"], result["explained"])].count(True) == 5
    assert sum(result["ran"].values()) == 5 and "on_zeros" not in result
