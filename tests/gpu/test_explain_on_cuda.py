"""`explain` in a process that has used CUDA, and autograd's thread for it."""

import pytest
import torch
from helpers import add_rms, compile_and_run, decoder, row_inputs, tokens
from torch import nn

import fused_norm


@pytest.mark.parametrize("fused", [False, True])
def test_a_training_step_is_not_taken(fused):
    model, x = (
        nn.Sequential(nn.Linear(256, 256), nn.RMSNorm(256), nn.Dropout()).cuda(),
        torch.randn(8, 256, device="cuda"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)

    @torch.enable_grad()
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def state():
        moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
        return [tensor.clone() for tensor in (*model.parameters(), *moments, torch.cuda.get_rng_state())]

    step()
    before = state()
    assert fused_norm.explain(step).sites
    assert all(map(torch.equal, state(), before))
    assert all(parameter.grad is None for parameter in model.parameters())
    step()
    assert not torch.equal(state()[0], before[0])


def test_a_kv_cache_is_left_as_it_was():
    model, ids = decoder("llama", use_cache=True, num_hidden_layers=1).cuda(), tokens(2, 8, device="cuda")
    kv = model(ids).past_key_values
    assert len(fused_norm.explain(lambda: model(ids[:, :1], past_key_values=kv)).sites) == 4
    assert kv.get_seq_length() == 8
    assert model(ids[:, :1], past_key_values=kv).last_hidden_state.isfinite().all()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_it_says_what_a_compile_does(mode):
    args = row_inputs(8, 256, device="cuda")
    compiled = torch.compile(add_rms, backend=fused_norm.fused_norm_backend, mode=mode)
    assert fused_norm.explain(compiled, *args).sites == compile_and_run(add_rms, *args, mode=mode).sites


def test_a_cuda_graph_is_not_replayed():
    count, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count += 1
    with pytest.warns(UserWarning, match="CUDAGraph"):
        fused_norm.explain(lambda: graph.replay())
    assert count.item() == 0
