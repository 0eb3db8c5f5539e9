"""Fine-tunes a pretrained model on real prose, from the same weights and batches, in eager, stock Inductor and ours."""

import copy
from typing import Any

import torch
import transformers

import fused_norm
from benchmarks import card
from benchmarks.jobs.perplexity import prose
from benchmarks.jobs.training import with_adapters

STEPS = 200
_ORDERS = {"full": 3, "lora": 2}  # of the data. Runs drift apart by chance, so one says little
_BATCH = 8, 512
_RATES = {"full": 2e-5, "lora": 3e-4}


def losses(checkpoint: str, recipe: str, seed: int = 0) -> dict:
    """Under autocast, with weights in fp32 or with adapters on weights in bf16. It times nothing, and plots seed 0."""
    dtype, tokens = torch.float32 if recipe == "full" else torch.bfloat16, prose(checkpoint).cuda()
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).cuda()
    model = with_adapters(model).get_base_model() if recipe == "lora" else model
    starts = torch.randint(len(tokens) - _BATCH[1], (_ORDERS[recipe], STEPS, _BATCH[0], 1), device="cuda")
    orders = tokens[starts + torch.arange(_BATCH[1], device="cuda")]
    with card.exclusive(), fused_norm.record() as report:
        curves = {
            name: torch.stack([_train(copy.deepcopy(model), name, batches, _RATES[recipe]) for batches in orders])
            for name in ("eager", "inductor", "fused_norm")
        }
    gaps = {name: (curves[name] - curves["inductor"]).abs().mean(1) for name in ("eager", "fused_norm")}
    return {
        **{name: round(curve[:, -10:].mean().item(), 4) for name, curve in curves.items()},
        **{f"|{name} - inductor|": gap.round(decimals=5).tolist() for name, gap in gaps.items()},
        "fused": sorted({part for site in report.sites for part in site.absorbed}),
    } | ({} if seed else {"curves": {name: curve[0].round(decimals=4).tolist() for name, curve in curves.items()}})


def _train(model: Any, backend: str, batches: torch.Tensor, rate: float) -> torch.Tensor:
    """One graph serves all layers, and another the head and the loss."""

    def loss_of(hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return model.loss_function(model.lm_head(hidden), ids, model.config.vocab_size)

    if backend != "eager":
        loss_of = torch.compile(loss_of, backend=backend)
        for layer in model.model.layers:
            layer.compile(backend=backend)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], rate, fused=True)
    curve = []
    for ids in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model.train().model(ids, use_cache=False).last_hidden_state, ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.detach())
    return torch.stack(curve).double()
