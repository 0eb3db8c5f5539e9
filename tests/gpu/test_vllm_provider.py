"""The provider's functions as Dynamo traces them in vLLM's compile modes 1 and 2. vLLM itself is not needed."""

import pytest
import torch
from helpers import assert_contract, in_float64, kernels_run_by, rms, row_inputs

from fused_norm.eager import rows, vllm_plugin


def layers(x, residual, weight):
    assert vllm_plugin.supports_fused_add_rms_norm(x, residual, weight, 1e-6)
    assert not vllm_plugin.supports_rms_norm(x.double(), weight, 1e-6)
    y, h = vllm_plugin.fused_add_rms_norm(x, residual, weight, 1e-6)
    assert vllm_plugin.supports_rms_norm(y, weight, 1e-6)
    return vllm_plugin.rms_norm(y, weight, 1e-6), h


def plainly(x, residual, weight):
    return rms(rms(x + residual, weight), weight), x + residual


@pytest.mark.parametrize("backend", ["inductor", "eager", "fused_norm"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_they_trace_into_one_graph_of_our_launches(backend, dynamic):
    rows._target.cache_clear()  # as in an engine whose first call is compiled
    compiled = torch.compile(layers, backend=backend, dynamic=dynamic, fullgraph=True)
    for shape in (33, 4096), (7, 4096), (7, 1024):
        args = row_inputs(*shape, device="cuda")
        assert_contract(compiled(*args), plainly(*args), plainly(*in_float64(args)))
    assert [name[:14] for name in kernels_run_by(lambda: compiled(*args))] == ["fused_norm_row"] * 2
