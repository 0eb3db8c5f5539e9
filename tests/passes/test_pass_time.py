"""Counts work, since clocks in CI are too noisy to show a trend."""

import cProfile
import pstats

import pytest
import torch
from helpers import ROOT, add_rms, rand, rms, trace

from fused_norm.passes.fusion import FusionPass
from fused_norm.passes.training import JointPass


def calls_in_the_pass(monkeypatch, layer, layers, trains):
    def stack(x, r, weights, projection):
        for w in weights:
            x, r = layer(x @ projection, r, w)
        return x, r

    graph_pass = JointPass if trains else FusionPass
    profile, original = cProfile.Profile(), graph_pass.__call__
    weights = [rand(64).requires_grad_(trains) for _ in range(layers)]
    with monkeypatch.context() as patch, torch.set_grad_enabled(trains):
        patch.setattr(graph_pass, "__call__", lambda *args: profile.runcall(original, *args))
        run = trace(stack, rand(8, 64), rand(8, 64).requires_grad_(trains), weights, rand(64, 64), force=trains)
    assert run.count(*["backward"] * trains) == layers
    # Only our own functions: from Python 3.12 the profiler also counts what other threads call.
    package = str(ROOT / "fused_norm")
    return sum(calls for (path, *_), (_, calls, *_) in pstats.Stats(profile).stats.items() if path.startswith(package))


def repeated_views(x, r, w):
    return x.view(2, 4, 64).mul((x.view(2, 4, 64).pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).view(8, 64), r


def add_after_the_norm(x, r, w):
    h = r + rms(x, w)
    return h, h


def in_a_batch(x, r, w):
    y, h = add_rms(x.view(2, 4, 64), r.view(2, 4, 64), w)
    return y.view(8, 64), h


LAYERS = add_rms, repeated_views, add_after_the_norm, in_a_batch


@pytest.mark.parametrize(("layer", "trains"), [*((layer, False) for layer in LAYERS), (add_rms, True)])
def test_the_pass_is_linear_in_the_layers(monkeypatch, layer, trains):
    """From the eighth layer on, since the first ones have less behind them to look at."""
    eight, ten, sixteen = (calls_in_the_pass(monkeypatch, layer, layers, trains) for layers in (8, 10, 16))
    assert (sixteen - ten) / 6 < 1.004 * (ten - eight) / 2
