"""The provider's functions under `torch.compile`, which needs no vLLM."""

import pytest
import torch
from helpers import DEVICE, assert_contract, rand, rms
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode

import fused_norm
from fused_norm import fingerprint
from fused_norm.eager import rows, vllm_plugin
from fused_norm.ops.rows import rows as rows_op


def dispatch(x):
    return vllm_plugin.rms_norm(x, None, 1e-6) if vllm_plugin.supports_rms_norm(x, None, 1e-6) else x


@pytest.mark.parametrize(("capability", "launches"), [((9, 0), 1), ((7, 0), 0)])
def test_dynamo_traces_them_on_cuda(capability, launches, monkeypatch, request):
    """Only there is the driver asked, and the DSL imported."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    request.addfinalizer(rows._target.cache_clear)
    rows._target.cache_clear()
    graphs = []
    with FakeTensorMode():
        x = torch.empty(8, 64, device="cuda")
        torch.compile(lambda x: dispatch(x) + 1, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)(x)
    assert len(graphs[0].graph.find_nodes(op="call_function", target=rows_op)) == launches


@fused_norm.config.patch(emulate="sm_90")
def test_a_graph_with_dynamic_sizes_serves_only_its_own_width():
    compiled = torch.compile(dispatch, dynamic=True, fullgraph=True)
    before = counters["stats"]["unique_graphs"]
    for shape in (8, 64), (5, 64), (5, 128):
        x = rand(*shape, device=DEVICE)
        assert_contract(compiled(x), rms(x, 1), rms(x.double(), 1))
    assert counters["stats"]["unique_graphs"] == before + 2


@fused_norm.config.patch(emulate="sm_90")
def test_stock_inductor_does_not_reload_the_launch_of_another_release(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def hits():
        torch._dynamo.reset()
        before = counters["inductor"]["fxgraph_cache_hit"]
        torch.compile(dispatch, fullgraph=True)(rand(8, 64, device=DEVICE))
        return counters["inductor"]["fxgraph_cache_hit"] > before

    assert [hits(), hits()] == [False, True]
    monkeypatch.setattr(fingerprint, "of_source", lambda: "the next release")
    assert not hits()
