"""LoRA's thin products within the wide ones."""

import pytest
import torch
import torch.nn.functional as F
from helpers import decoder, rand, rms, tokens, trace, weight
from torch.utils.checkpoint import checkpoint
from training_cases import calls, checked

from fused_norm.ops.definition import from_nodes
from fused_norm.ops.gemm.call import GemmCall, gemm
from fused_norm.ops.gemm.tilings import Tiling, to_numbers
from fused_norm.ops.norm_rope import norm_rope


def adapted(x, w, down, up):
    """As PEFT has it."""
    return (F.linear(x, w) + F.linear(F.linear(x.to(down.dtype), down), up) * 0.7).to(x.dtype)


def layer(k, n, rank, dtype=torch.bfloat16):
    return weight(n, k), weight(rank, k, dtype=dtype), weight(n, rank, dtype=dtype)


def block(a, r, gamma, *weights):
    out, gate, up, down = (weights[at : at + 3] for at in range(0, 12, 3))
    y = rms(h := r + adapted(a, *out), gamma)
    return h + adapted(F.silu(adapted(y, *gate)) * adapted(y, *up), *down)


def block_inputs(*options):
    layers = (layer(k, n, *options) for k, n in ((128, 128), (128, 192), (128, 192), (192, 128)))
    return rand(2, 50, 128), rand(2, 50, 128), rand(128), *(each for weights in layers for each in weights)


def forward_calls(run):
    return [from_nodes(GemmCall, node.args, node.kwargs) for node in calls(run.graphs[:1], gemm)]


@pytest.mark.parametrize(("rank", "dynamic"), [(16, False), (4, False), (16, True)])
@pytest.mark.every_case
def test_every_adapter_joins_its_gemm(rank, dynamic):
    run, _ = checked(block, *block_inputs(rank), force=True, dynamic=dynamic)
    found = [(call.products, call.problem().rank) for call in forward_calls(run) if call.adapters]
    assert found == [(1, max(rank, 8)), (2, max(rank, 8)), (1, max(rank, 8))]
    assert run.count("gemm", "add", "next_gemm", "activation", "backward") == 1


def test_adapters_in_fp32_keep_their_digits():
    """They outweigh the base here, so that rounding their factors to 16 bits would show."""
    w, down, up = layer(128, 256, 16, torch.float32)
    run, _ = checked(adapted, x := rand(100, 128), w / 64, down, up, force=True)
    exact = adapted(*(each.double() for each in (x, w / 64, down, up))).bfloat16()
    assert (run.output != exact).float().mean() < 0.05 and forward_calls(run)[0].problem().rank == 48


def test_queries_keys_and_values_share_a_launch():
    def fn(h, gamma, *weights):
        return [adapted(y, *weights[at : at + 3]) for y in [rms(h, gamma)] for at in (0, 3, 6)]

    weights = (each for n in (128, 64, 64) for each in layer(128, n, 8))
    run, _ = checked(fn, rand(100, 128), rand(128), *weights, force=True)
    assert [len(call.adapters) for call in forward_calls(run) if call.adapters] == [6]


def test_under_a_checkpoint():
    run, _ = checked(lambda *args: checkpoint(block, *args, use_reentrant=False), *block_inputs(16), force=True)
    assert (
        sum(bool(node.kwargs["adapters"]) for node in calls(run.graphs[1:], gemm)) == 3
    )  # two recomputed, and one of the backward


def test_the_route_of_cublas_adds_them_too():
    (w, down, up), x = layer(128, 256, 16), rand(100, 128)
    run, _ = checked(adapted, x, w, down, up, force=True)
    (call,) = forward_calls(run)
    call = call._replace(
        a=x, weights=[w.T], adapters=[F.linear(x, down), 0.7 * up.T], tilings=to_numbers((Tiling(0, None),))
    )
    torch.testing.assert_close(gemm(*call)[0], adapted(x, w, down, up), rtol=0.02, atol=0.02)


def test_inference_leaves_them_to_the_epilogue():
    run = trace(block, *block_inputs(16), force=True)
    assert run.count("gemm", "add") and not any(call.adapters for call in forward_calls(run))


def test_a_scale_moves_to_the_thin_gradients():
    run, _ = checked(
        lambda x, gamma, *weights: adapted(rms(x, gamma), *weights), rand(400, 128), rand(128), *layer(128, 512, 8)
    )
    products = calls(run.graphs[1:], torch.ops.aten.mul.Tensor)
    assert sorted(node.meta["val"].numel() for node in products) == [400 * 8, 512 * 8]


def test_peft_with_its_dropout_under_autocast():
    import peft

    config = peft.LoraConfig(r=8, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(decoder("llama"), config).train()

    def fn(ids):
        with torch.autocast("cpu", torch.bfloat16):
            return model(ids).last_hidden_state

    with torch.enable_grad():
        run = trace(fn, tokens(2, 40), force=True)
        run.output.float().square().mean().backward()
    assert sum(len(call.adapters) for call in forward_calls(run)) == 2 * 2 * 7
    assert run.count("gemm", "add", "backward") == 4 and len(calls(run.graphs, norm_rope)) == 2 + 4
    assert len(calls(run.graphs[1:], gemm)) == 2
    assert all(each.grad.abs().sum() > 0 for each in model.parameters() if each.requires_grad)
