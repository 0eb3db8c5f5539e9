"""A training step as people run it: forward, loss and backward of an unedited model with seeded weights."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fused_norm
from benchmarks import card
from benchmarks.jobs import forward, steps
from benchmarks.jobs.decoders import prepare
from benchmarks.kernels.rows import both_backends

HELD = 8, 16  # SMs
_ROUNDS = 9


def with_adapters(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))


def language(architecture: str, layers: int, batch: int, length: int, recipe: str, variant: str = "") -> dict:
    """`autocast` has fp32 weights, `lora` adapts every linear, and `loss` returns no logits."""
    prepare("llama-1b" if architecture == "gpt2" else architecture)
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # for transformers' hub kernels
    with card.exclusive():
        if architecture == "gpt2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, vocab_size=50304)).cuda()
            model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks the graph
        else:
            model = steps.language_model(architecture, layers, tied=True)
        model.to(torch.float32 if recipe == "autocast" else torch.bfloat16).train()
        model, ids = with_adapters(model) if recipe == "lora" else model, steps.tokens(batch, length)
        if variant == "checkpointed":
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # a hook that breaks the graph, and that this form does not need

        def step(compiled: Callable[..., Any]) -> None:
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(input_ids=ids, labels=ids, use_cache=False)["loss"]
            torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

        return _beside_stock(step, (lambda **inputs: {"loss": model(**inputs).loss}) if recipe == "loss" else model)


def vision(name: str) -> dict:
    with card.exclusive():
        with torch.device("cuda"):
            model, inputs = forward.JOBS[name]()

        def step(compiled: Callable[..., Any]) -> None:
            output = compiled(**inputs)
            torch.autograd.grad(output, list(model.parameters()), output.detach())

        return _beside_stock(step, model.bfloat16().train())


def _beside_stock(step: Callable[[Any], None], model: Any) -> dict:
    from benchmarks.neighbour import holding

    contenders = {name: partial(step, compiled) for name, compiled in both_backends(model).items()}
    with fused_norm.record() as report:
        for run in contenders.values():
            run()
    results: dict[str, Any] = {f"{name} MiB": _added_bytes(run) >> 20 for name, run in contenders.items()}
    for held in 0, *HELD:
        with holding(held):
            times = _microseconds(contenders)
        ratio = round(times["inductor"] / times["ours"], 3)
        results |= {f"with {held} SMs held": ratio} if held else times | {"speed-up": ratio}
    return results | {"fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}"}


def _microseconds(contenders: dict[str, Callable[[], None]]) -> dict[str, int]:
    """Without a CUDA graph, so the host's time counts."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(1000 * start.elapsed_time(end))
    return {name: round(statistics.median(times)) for name, times in samples.items()}


def _added_bytes(run: Callable[[], None]) -> int:
    """At its peak, beyond the weights."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
