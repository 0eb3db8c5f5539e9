"""A pretrained model's perplexity on real prose: the Python language reference, which ships with the interpreter."""

import copy
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import fused_norm
from benchmarks import card
from benchmarks.jobs import recipes
from benchmarks.kernels.rows import both_backends
from fused_norm.cli.timing import microseconds
from fused_norm.kernels.units import round_up

TOKENS = 32768
_BLOCK = 128
_GROUP = 3  # layers


def prose(checkpoint: str) -> torch.Tensor:
    text = " ".join(" ".join(topics.values()).split())
    return transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt").input_ids[0]


def _in_whole_blocks(model: Any) -> Any:
    """The same function with sizes that 128 divides. The stream gains zeros, and the first group of heads a copy."""
    old = model.config
    width, group = round_up(old.hidden_size, _BLOCK), old.num_attention_heads // old.num_key_value_heads
    sizes = {"hidden_size": width, "num_attention_heads": old.num_attention_heads + group}
    sizes |= {
        "num_key_value_heads": old.num_key_value_heads + 1,
        "rms_norm_eps": old.rms_norm_eps * old.hidden_size / width,
    }
    (config := copy.deepcopy(old)).update(sizes)
    wider = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype).to(model.device).eval()
    for new, (name, weight) in zip(wider.parameters(), model.named_parameters(), strict=True):
        if "o_proj" in name:
            halves = weight[:, : group * old.head_dim] / 2
            weight = torch.cat([halves, weight[:, group * old.head_dim :], halves], 1)
        elif "self_attn" in name:
            weight = torch.cat([weight, weight])[: len(new)]
        new.zero_()[tuple(map(slice, weight.shape))] = weight.float() * (old.hidden_size / width) ** (
            0.5 * ("norm" in name)
        )
    return wider


class _Group(torch.nn.ModuleList):
    def forward(self, hidden: torch.Tensor, **others: Any) -> torch.Tensor:
        for layer in self:
            hidden = layer(hidden, **others)
        return hidden


def _in_groups(model: Any) -> dict[str, Any]:
    """Compiled a few layers at a time, so that one short graph serves all."""
    layers, copies = model.model.layers, {}
    for name, backend in ("inductor", "inductor"), ("ours", fused_norm.fused_norm_backend):
        groups = (_Group(layers[start : start + _GROUP]) for start in range(0, len(layers), _GROUP))
        copies[name] = copy.deepcopy(model, {id(layers): layers})
        copies[name].model.layers = torch.nn.ModuleList(torch.compile(each, backend=backend) for each in groups)
    return copies


@torch.no_grad()
def beside_stock(checkpoint: str, batch: int, length: int, recipe: str = "") -> dict:
    torch._inductor.config.compile_threads = 4
    batches = prose(checkpoint)[:TOKENS].view(-1, batch, length).cuda()
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16).cuda().eval()
    if recipe == "fp8-block":
        model = _in_whole_blocks(model)
    if recipe:
        recipes.quantize(model.model.layers, recipe)
    contenders = {
        name: partial(each, use_cache=False) for name, each in (_in_groups if recipe else both_backends)(model).items()
    }

    def perplexity(run: partial) -> float:
        losses = [
            F.cross_entropy(run(ids).logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten()) for ids in batches
        ]
        return round(torch.stack(losses).mean().exp().item(), 4)

    with card.exclusive(), fused_norm.record() as report:
        results = {name: perplexity(run) for name, run in (contenders | {"eager": model}).items()}
        times = microseconds(contenders, [(batches[0],)], calls=1)
    return results | {
        "ours/inductor": round(results["ours"] / results["inductor"], 5),
        "speed-up": round(times["inductor"] / times["ours"], 3),
        "inside GEMMs": f"{sum({'gemm', 'next_gemm'} <= site.absorbed for site in report.sites)}/{len(report.sites)}",
    }
