"""`explain` says what a compile would."""

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, decoder, rand, rms, row_inputs, tokens, trace
from torch import nn

import fused_norm


@pytest.mark.slow
def test_it_matches_a_real_compile():
    model, ids = decoder("qwen3", num_hidden_layers=1), tokens(2, 8)
    expected = trace(model, ids).sites
    for device in "cpu", "meta":
        assert fused_norm.explain(model.to(device), ids.to(device)).sites == expected


def test_with_gradients_on():
    with torch.enable_grad():
        report = fused_norm.explain(decoder("llama", num_hidden_layers=1), input_ids=tokens(2, 8))
    assert sum(site.fused for site in report.sites) == 3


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


def test_quantized_weights_on_the_meta_device(monkeypatch):
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    # On CPUs with VNNI and no AMX, torchao shifts the codes to uint8, as it never does on a GPU.
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False)

    def sites_on(device):
        with torch.device(device):
            model = nn.Sequential(nn.RMSNorm(512), nn.Linear(512, 512)).bfloat16()
            quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
        return fused_norm.explain(model, rand(32, 512, device=device)).sites

    (site,) = sites_on("meta")
    assert "quant" in site.absorbed and [site] == sites_on("cpu")


def test_a_static_cache_on_the_meta_device():
    from transformers import StaticCache

    def sites_on(device):
        model = decoder("llama", use_cache=True, num_hidden_layers=1).to(device)
        kv = StaticCache(model.config, max_cache_len=16)
        kv.early_initialization(2, 2, 64, torch.bfloat16, torch.device(device))
        return fused_norm.explain(model, tokens(2, 1, device=device), past_key_values=kv).sites

    sites = sites_on("meta")
    assert len(sites) == 4 and sites == sites_on("cpu")


def test_it_may_be_called_where_meta_is_the_default_device():
    with torch.device("meta"):
        (site,) = fused_norm.explain(lambda x: rms(x + x, torch.ones(64)), torch.empty(8, 64)).sites
    assert site.fused


@pytest.mark.parametrize("backend", ["inductor", fused_norm.fused_norm_backend])
@pytest.mark.parametrize("route", ["module", "in place", "forward", "function", "method", "closure", "submodule"])
def test_it_follows_the_options_of_what_is_compiled(route, backend):
    arguments = dict(backend=backend, options={"emulate_precision_casts": True})

    class Model(nn.RMSNorm):
        @torch.compile(**arguments)
        def method(self, x):
            return self(x)

    model = Model(64)
    compiled = torch.compile(model, **arguments)
    if route == "in place":
        model.compile(**arguments)
    elif route == "forward":
        model.forward = torch.compile(model.forward, **arguments)
    fn = {
        "module": compiled,
        "function": torch.compile(lambda x: model(x), **arguments),
        "method": model.method,
        "closure": lambda x: compiled(x),
        "submodule": nn.Sequential(compiled),
    }.get(route, model)
    assert "emulate_precision_casts" in fused_norm.explain(fn, torch.randn(8, 64)).sites[0].reason


def test_options_of_what_is_not_called_do_not_count():
    model = nn.RMSNorm(64)
    model.for_decoding = torch.compile(model.__call__, options={"emulate_precision_casts": True})
    assert fused_norm.explain(model, torch.randn(8, 64)).sites[0].fused


@pytest.mark.parametrize("backend", ["inductor", fused_norm.fused_norm_backend])
def test_it_follows_mode_and_dynamic(backend):
    seen = []

    def look(graph, note=seen.append):
        note((torch._inductor.config.triton.cudagraphs, "Sym(" in graph.python_code("self", verbose=True).src))

    with torch._inductor.config.patch(post_grad_custom_post_pass=look):
        fused_norm.explain(
            torch.compile(add_rms, backend=backend, mode="reduce-overhead", dynamic=True), *row_inputs(8, 64)
        )
        fused_norm.explain(add_rms, *row_inputs(8, 64))
    assert seen == [(True, True), (False, False)]


def test_it_follows_fullgraph():
    def broken(x, w):
        torch._dynamo.graph_break()
        return rms(x, w)

    with pytest.raises(torch._dynamo.exc.Unsupported):
        fused_norm.explain(torch.compile(broken, fullgraph=True), rand(8, 64), rand(64))


def test_it_follows_freezing():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.second = nn.Linear(128, 128), nn.RMSNorm(128), nn.Linear(128, 128)

        def forward(self, x):
            return self.second(self.norm(self.first(x) + x))

    model, x = Block().bfloat16().eval(), rand(16, 128)
    with torch._inductor.config.patch(freezing=True):
        expected = trace(model, x).sites
    assert fused_norm.explain(torch.compile(model, options={"freezing": True}), x).sites == expected


def test_a_view_on_the_meta_device():
    x, table = torch.empty(64, 1024, device="meta"), torch.empty(2048, device="meta")[None, :1024]
    (site,) = fused_norm.explain(lambda x, table: F.layer_norm(x + table, (1024,)), x, table).sites
    assert site.fused
