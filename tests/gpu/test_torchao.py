"""Models that torchao quantized, whose packing and kernels need a GPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_contract, compile_and_run, decoder, kernels_run_by, tokens
from quantized_linears import blockwise_fp8_gemm

import fused_norm

ao = pytest.importorskip("torchao.quantization")

RECIPES = {
    "fp8 per row": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "fp8 per tensor": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
    "fp8 per block": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
    ),
    "int8": ao.Int8DynamicActivationInt8WeightConfig,
    "fp8 weights": ao.Float8WeightOnlyConfig,
    "int8 weights": ao.Int8WeightOnlyConfig,
    "int4 weights": lambda: ao.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"),
}


def quantized(name):
    """With the model in float64 on the weights that the codes stand for."""
    model = decoder(
        "llama", hidden_size=512, intermediate_size=1408, num_attention_heads=8, num_key_value_heads=4
    ).cuda()
    wide, config = copy.deepcopy(model).double(), RECIPES[name]()
    config.set_inductor_config = False
    blockwise_fp8_gemm()  # without its tuning
    ao.quantize_(model, config)
    for exact, own in zip(wide.modules(), model.modules(), strict=True):
        if isinstance(own, torch.nn.Linear):
            eye = torch.eye(own.in_features, dtype=torch.bfloat16, device="cuda")
            exact.weight.copy_(F.linear(eye, own.weight).T if name == "int4 weights" else own.weight.dequantize())
    return model, wide


@pytest.mark.parametrize("shape", [(11, 3), (2, 512)], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_the_chains_are_kept(name, shape):
    (model, wide), ids = quantized(name), tokens(*shape, device="cuda")
    run = compile_and_run(lambda ids: model(ids).last_hidden_state, ids, force=True)
    assert_contract(run.output, model(ids).last_hidden_state, wide(ids).last_hidden_state)
    assert run.count("gemm", "add", "next_gemm") == 3


@pytest.mark.parametrize("name", RECIPES)
def test_a_step_is_five_launches_a_layer_and_copies_no_weight(name):
    """Under coordinate descent, which torchao turns on."""
    import transformers

    (model, _), token = quantized(name), tokens(1, 1, device="cuda")
    caches = [transformers.StaticCache(config=model.config, max_cache_len=32) for _ in range(2)]
    for cache, prompt in zip(caches, [tokens(1, 20, device="cuda")] * 2, strict=True):
        model(prompt, past_key_values=cache, use_cache=True)

    def step(cache):
        return model(token, past_key_values=cache, use_cache=True).last_hidden_state

    compiled = torch.compile(step, backend=fused_norm.fused_norm_backend, options={"coordinate_descent_tuning": True})
    assert F.cosine_similarity(compiled(caches[0]).float(), step(caches[1]).float(), dim=-1) > 0.99
    torch.cuda.reset_peak_memory_stats()
    before, kernels = torch.cuda.memory_allocated(), kernels_run_by(lambda: compiled(caches[0]))
    assert sum("fused_norm" in each for each in kernels) == 2 * 5 + 2  # and the first norm and the last
    assert torch.cuda.max_memory_allocated() - before < 256 * 512 // 2
