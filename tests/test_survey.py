"""The survey's own count, and its way of pairing norms with sites."""

import os
import time

import pytest
import torch

from benchmarks.survey import audio, processes, text, vision
from benchmarks.survey.count import count_norms
from benchmarks.survey.examine import findings
from benchmarks.survey.groups import Family, family_called
from benchmarks.survey.summary import found, summary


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
    assert count_norms(text, text.build(family)).total() == norms


@pytest.mark.parametrize(
    ("group", "family", "norms"),
    [
        pytest.param(vision, "swin", 4 * 2 * 2 + 3 + 2, id="every stage stays, with two layers"),
        pytest.param(vision, "poolformer", 0, id="GroupNorm"),
        pytest.param(audio, "hubert", 2 * 2 + 2, id="convolutions called NoLayerNorm"),
    ],
)
def test_the_count_in_encoders(group, family, norms):
    assert count_norms(group, group.build(family)).total() == norms


def test_a_backbone_that_was_cut_still_returns_features():
    model = vision.build("vitdet")
    assert len(model(**vision.inputs(model, 64, "meta")).feature_maps) == 1


def test_a_bare_name_is_in_the_first_group_that_has_it():
    assert family_called("whisper") == Family("text", "whisper")
    assert family_called("audio/whisper") == Family("audio", "whisper")
    with pytest.raises(LookupError, match="no group or family called vision/whisper"):
        family_called("vision/whisper")


def test_only_norms_pair():
    sites = [site("norm", "gemm"), site("norm", "activation"), site("norm", "statistic")]
    assert found({"norm:RMSNorm": 3}, {"sites": sites}) == sites[2:]


def test_a_site_too_many_does_not_hide_a_miss():
    ran = {"model.layers.0.norm:RMSNorm": 2, "model.final_norm:RMSNorm": 1, "model.q_norm:RMSNorm": 1}
    sites = [site("layers.0.norm")] * 3 + [site("model.attention"), site("norm"), site("model.q_norm", "near_miss")]
    assert found(ran, {"sites": sites}) == sites[:2]


def test_layers_that_share_a_graph_are_each_found():
    sites = [site("layers.0.norm"), site("layers.*.norm")]
    assert found({"layers.0.norm:RMSNorm": 1, "layers.1.norm:RMSNorm": 1}, {"sites": sites}) == sites


def test_failures_are_listed_and_their_norms_count_as_missed():
    crashed = {"explained": {"sites": [], "error": "KeyError"}, "stock_on_zeros": {"sites": []}}
    printed = summary(
        [
            {"group": "text", "family": "a", "ran": {"norm:RMSNorm": 1}, "explained": {"sites": [site("norm")]}},
            {"group": "audio", "family": "b", "ran": {"norm:RMSNorm": 3}, **crashed},
            {"group": "text", "family": "c", "stage": "build", "error": "ImportError"},
        ]
    )
    for line in [
        "text: 1 of 2 families run, with 1 norms",
        "audio: 1 of 1 families run, with 3 norms",
        "all: 2 of 3 families run, with 4 norms",
        "1  found (25.0%)",
        "audio/b: a crash that stock does not have",
        "text/c: failed at the stage 'build': ImportError",
    ]:
        assert line in printed


def test_a_hang_or_a_crash_costs_only_its_family(monkeypatch):
    def misbehave(family):
        yield {"stage": "count"}
        {"hangs": lambda: time.sleep(60), "dies": lambda: os._exit(3), "works": lambda: None}[family.name]()

    monkeypatch.setattr(processes, "findings", misbehave)
    monkeypatch.setattr(processes, "_warm_up", lambda families: None)
    results = processes.examine_all([Family("text", name) for name in ("hangs", "dies", "works")], 2, time_limit=3)
    assert {result["family"]: (result["stage"], result.get("error")) for result in results} == {
        "hangs": ("count", "not done in 3 s"),
        "dies": ("count", "the process ended with code 3"),
        "works": ("count", None),
    }


@torch.no_grad()
def examined(group, name):
    return {key: value for finding in findings(Family(group, name)) for key, value in finding.items()}


def test_a_family_from_end_to_end():
    result = examined("text", "gpt2")
    assert [each["fused"] for each in found(result["ran"], result["explained"])].count(True) == 5
    assert sum(result["ran"].values()) == 5 and "on_zeros" not in result


@pytest.mark.parametrize(("group", "name"), [("vision", "vit"), ("audio", "whisper"), ("diffusion", "Allegro")])
def test_every_norm_of_a_family_is_found(group, name):
    if group == "diffusion":
        pytest.importorskip("diffusers")
    result = examined(group, name)
    assert len(found(result["ran"], result["explained"])) == sum(result["ran"].values()) == 5
    assert "on_zeros" not in result and not result["explained"]["bugs"]
