"""Unedited transformers architectures with seeded weights and no LM head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import fused_norm
from benchmarks import card
from benchmarks.kernels.rows import both_backends
from fused_norm.cli.timing import microseconds, peak_bytes

FIELDS = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
ARCHITECTURES = {
    "llama-1b": ("llama", 2048, 8192, 32, 8, 64),
    "llama-8b": ("llama", 4096, 14336, 32, 8, 128),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 16, 8, 128),
    "gemma3-1b": ("gemma3_text", 1152, 6912, 4, 1, 256),
    "smollm2-135m": ("llama", 576, 1536, 9, 3, 64),
}
# Layers, and the shape of the tokens. Decode has enough layers that no weight stays in L2.
STEPS = {
    "prefill": (4, (4, 2048)),
    "training": (4, (4, 2048)),
    "checkpointed-training": (4, (4, 2048)),
    "decode": (12, (8, 1)),
}
VOCABULARY = 4096


def build(architecture: str, layers: int, device: str) -> torch.nn.Module:
    family, *sizes = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(
        family,
        **dict(zip(FIELDS, sizes, strict=True)),
        num_hidden_layers=layers,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16)


def prepare(architecture: str) -> None:
    """What takes long and needs no GPU, to be done before taking it."""
    build(architecture, 1, "meta")
    torch._inductor.config.compile_threads = 4


def whole_model(architecture: str, step: str) -> dict:
    prepare(architecture)
    layers, shape = STEPS[step]
    trains = step.endswith("training")

    with card.exclusive(), fused_norm.record() as report:
        model = build(architecture, layers, "cuda")
        if step == "checkpointed-training":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        tokens = torch.randint(VOCABULARY, shape, device="cuda")

        def run(compiled: Callable[..., Any]) -> Any:
            with torch.set_grad_enabled(trains):
                hidden = compiled(tokens).last_hidden_state
                if not trains:
                    return hidden
                return torch.autograd.grad(hidden, list(model.parameters()), hidden.detach())

        contenders = {name: partial(run, compiled) for name, compiled in both_backends(model).items()}
        for fn in contenders.values():
            fn()
        peaks = {name: peak_bytes(fn) >> 20 for name, fn in contenders.items()}
        times = microseconds(contenders, [()], calls=2, rounds=41)
    return times | {
        "speed-up": round(times["inductor"] / times["ours"], 3),
        "inductor MiB": peaks["inductor"],
        "ours MiB": peaks["ours"],
        "fused": f"{sum(site.fused for site in report.sites)}/{len(report.sites)}",
        "backward": sum("backward" in site.absorbed for site in report.sites),
        "with our GEMM": sum(bool(site.absorbed & {"gemm", "next_gemm"}) for site in report.sites),
    }


@torch.no_grad()
def invariance_cost(architecture: str, step: str) -> dict:
    prepare(architecture)
    layers, shape = STEPS[step]
    with card.exclusive():
        model, tokens = build(architecture, layers, "cuda"), torch.randint(VOCABULARY, shape, device="cuda")
        invariant = both_backends(lambda ids: model(ids))["ours"]  # another function, or Dynamo would share the graph
        contenders = both_backends(model) | {"invariant": fused_norm.config.patch(batch_invariant=True)(invariant)}
        times = microseconds(contenders, [(tokens,)], calls=20 if step == "decode" else 2, rounds=21)
    return times | {f"{name} speed-up": round(times["inductor"] / times[name], 3) for name in ("invariant", "ours")}
