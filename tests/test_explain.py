"""`explain` says what a compile would."""

import threading

import pytest
import torch
from helpers import add_rms, decoder, rand, rms, row_inputs, tokens, trace

import fused_norm


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.slow
def test_it_matches_a_real_compile(device):
    model, ids = decoder("qwen3"), tokens(2, 8)
    expected = trace(model, ids).sites
    assert fused_norm.explain(model.to(device), ids.to(device)).sites == expected


def test_with_gradients_on():
    with torch.enable_grad():
        report = fused_norm.explain(decoder("llama"), input_ids=tokens(2, 8))
    assert sum(site.fused for site in report.sites) == 4


def test_nothing_is_computed_or_changed():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.last = None

        def forward(self, x, w):
            self.calls += 1
            self.last = rms(x.expand(2**40, 64), w)  # far too large to compute
            return self.last

    model = Counting()
    assert len(fused_norm.explain(model, rand(64), rand(64)).sites) == 1
    assert (model.calls.item(), model.last) == (0, None)


@pytest.mark.parametrize("route", ["module", "method", "closure", "compiled", "compiled forward"])
def test_a_kv_cache_is_left_as_it_was(route):
    model, ids = decoder("llama", use_cache=True, num_hidden_layers=1), tokens(2, 8)
    with torch.enable_grad():
        kv = model(ids).past_key_values
    model.lock = threading.Lock()
    if route == "compiled forward":
        model.forward = torch.compile(model.forward)
    if route == "closure":
        report = fused_norm.explain(lambda ids: model(ids, past_key_values=kv), ids[:, :1])
    else:
        fn = {"method": model.forward, "compiled": torch.compile(model)}.get(route, model)
        report = fused_norm.explain(fn, ids[:, :1], past_key_values=kv)
    assert [site.module for site in report.sites if site.fused] == ["layers.0.post_attention_layernorm", "norm"]
    assert (type(kv.layers[0].keys), kv.get_seq_length()) == (torch.Tensor, 8)


def test_it_follows_graph_breaks_as_often_as_it_is_called():
    def broken(x, r, w):
        y, h = add_rms(x, r, w)
        torch._dynamo.graph_break()
        return add_rms(y, h, w)

    for _ in range(torch._dynamo.config.recompile_limit + 1):
        assert [site.absorbed for site in fused_norm.explain(broken, *row_inputs(8, 64)).sites] == [{"add"}] * 2


def test_it_stops_with_a_warning_where_values_decide():
    def branching(x, r, w):
        y, h = add_rms(x, r, w)
        return add_rms(y, h, w) if y.sum() > 0 else y

    with pytest.warns(UserWarning, match="needs real values"):
        assert len(fused_norm.explain(branching, *row_inputs(8, 64)).sites) == 1


def test_it_stops_with_a_warning_where_a_module_casts_itself():
    class Casting(torch.nn.RMSNorm):
        def forward(self, x):
            y = super().forward(x)
            torch._dynamo.graph_break()
            return y * self.bfloat16().weight

    with pytest.warns(UserWarning, match="needs real values"):
        assert len(fused_norm.explain(Casting(64), torch.randn(8, 64)).sites) == 1


def test_the_models_own_error_is_raised():
    def failing(x):
        raise RuntimeError("its own")

    with pytest.raises(RuntimeError, match="its own"):
        fused_norm.explain(failing, torch.randn(8, 64))
