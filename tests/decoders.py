"""Decode steps over a cache: transformers' models, and a block in gpt-fast's spelling."""

import torch
import torch.nn.functional as F
import transformers
from helpers import DEVICE, rand, rms


def language_model(family, dtype=torch.bfloat16, device=DEVICE, **overrides):
    sizes = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    sizes |= dict(num_hidden_layers=2, vocab_size=128, pad_token_id=0, bos_token_id=1, eos_token_id=None)
    config = transformers.AutoConfig.for_model(family, **sizes | {"initializer_range": 0.08} | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.detach().add_(0.2 * torch.randn_like(vector))
    return model.to(device).eval()


def steps(model, step, ids, prompt, is_static=True, tokens=1):
    """The logits after the prompt, then the cache. All sequences but the last are padded on the left."""
    config, mask = model.config, torch.ones(len(ids), 40 if is_static else ids.shape[1], device=ids.device).long()
    mask[:-1, :3] = config._attn_implementation == "eager"  # whose float64 gives NaN for a padded prompt
    cache = (
        transformers.StaticCache(config, max_cache_len=40) if is_static else transformers.DynamicCache(config=config)
    )
    positions, logits = (mask.cumsum(1) - 1).clamp(min=0), []
    for start, end in [(0, prompt), *((start, start + tokens) for start in range(prompt, ids.shape[1], tokens))]:
        inputs = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
        inputs["attention_mask"] = mask if is_static else mask[:, :end]
        inputs = {name: each.clone(memory_format=torch.contiguous_format) for name, each in inputs.items()}
        logits.append((step if start else model)(**inputs, past_key_values=cache).logits.clone())
    return torch.cat(logits[1:], 1), [(layer.keys[-1], layer.values[-1]) for layer in cache.layers]


def interleaved(x, table):
    pairs, table = x.to(table.dtype).unflatten(-1, (-1, 2)), table.view(1, x.shape[1], 1, -1, 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


def in_complex_numbers(x, table):
    pairs = torch.view_as_complex(x.to(table.dtype).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(table)[:, None]).flatten(3).type_as(x)


def merged_block(rotate, attend=F.scaled_dot_product_attention):
    """One projection for queries, keys and values, and a cache that is written by index."""

    def run(x, gamma, weight, keys, values, tables, causal, positions):
        heads = F.linear(rms(x, gamma), weight).split([256, 128, 128], -1)
        q, k, v = (each.view(*x.shape[:2], -1, 64) for each in heads)
        table = tables[positions]
        q, k, v = (each.transpose(1, 2) for each in (rotate(q, table), rotate(k, table), v))
        keys[:, :, positions], values[:, :, positions] = k, v
        repeated = (each.repeat_interleave(2, dim=1) for each in (keys, values))
        return attend(q, *repeated, causal[None, None, positions]).transpose(1, 2).contiguous().flatten(2)

    return run


def merged_inputs(tokens, batch=3, device="cpu"):
    x, gamma, weight = rand(batch, tokens, 128), rand(128), rand(512, 128) / 11
    caches, tables = (rand(batch, 2, 50, 64) for _ in range(2)), torch.randn(50, 32, 2) * 0.7
    inputs = x, gamma, weight, *caches, tables, torch.ones(50, 50).bool().tril(), 20 + torch.arange(tokens).int()
    return [each.to(device) for each in inputs]
