"""Counts work, since clocks in CI are too noisy to show a trend."""

import cProfile
import pstats

import pytest
from helpers import ROOT, add_rms, rand, row_inputs, trace

from fused_norm.passes.fusion import FusionPass


def calls_in_the_pass(monkeypatch, layer, layers):
    def stack(x, r, w, projection):
        for _ in range(layers):
            x, r = layer(x @ projection, r, w)
        return x, r

    profile, original = cProfile.Profile(), FusionPass.__call__
    with monkeypatch.context() as patch:
        patch.setattr(FusionPass, "__call__", lambda *args: profile.runcall(original, *args))
        assert trace(stack, *row_inputs(8, 64), rand(64, 64)).count() == layers
    # Only our own functions: from Python 3.12 the profiler also counts what other threads call.
    package = str(ROOT / "fused_norm")
    return sum(calls for (path, *_), (_, calls, *_) in pstats.Stats(profile).stats.items() if path.startswith(package))


def repeated_views(x, r, w):
    return x.view(2, 4, 64).mul((x.view(2, 4, 64).pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).view(8, 64), r


@pytest.mark.parametrize("layer", [add_rms, repeated_views])
def test_the_pass_is_linear_in_the_layers(monkeypatch, layer):
    few, many = (calls_in_the_pass(monkeypatch, layer, layers) for layers in (8, 80))
    assert many < 11 * few
