"""Quantizes a pretrained model with torchao and compiles it with fused-norm, beside stock Inductor."""

import argparse
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from no_gpu import why_no_gpu
from torch import Tensor
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    Int8DynamicActivationInt8WeightConfig,
    PerRow,
    quantize_,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_norm


def perplexity(model: Callable[..., Any], tokens: Tensor) -> float:
    logits = model(tokens).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten()).exp().item()


def milliseconds(model: Callable[..., Any], tokens: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(tokens)
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    args = parser.parse_args()

    config: Any
    quick = {"set_inductor_config": False}  # torchao would turn on minutes of tuning
    if torch.cuda.is_available():
        device, shape, config = (
            "cuda",
            (8, 2048),
            Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), **quick),
        )
        print(f"FP8 with a scale for each token, on {torch.cuda.get_device_name()}.")
    else:
        device, shape, config = "cpu", (1, 128), Int8DynamicActivationInt8WeightConfig(**quick)
        fused_norm.config.emulate, fused_norm.config.force = "sm_90", True
        print(f"{why_no_gpu()}: INT8 on the CPU, as torchao's FP8 needs a GPU. Every fusion is forced and emulated.")

    text = "\n".join(topics[name] for name in sorted(topics))  # Python's language reference
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, : shape[0] * shape[1]].view(shape).to(device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device).eval()
    model.config.use_cache = False
    perplexities = {"bf16, eager": perplexity(model, tokens)}

    quantize_(model.base_model, config)  # the LM head stays in bf16
    compiled = {
        "fused-norm": torch.compile(model, backend=fused_norm.fused_norm_backend),
        "inductor": torch.compile(model),
    }
    print("Compiling; the first time takes a few minutes.", flush=True)
    with fused_norm.record() as report:
        perplexities |= {name: perplexity(each, tokens) for name, each in (compiled | {"eager": model}).items()}
    print(f"\n{report}\n\nPerplexity on {tokens.numel()} tokens:")
    for name, figure in perplexities.items():
        print(f"{name:12}{figure:10.3f}")

    if device == "cuda":
        rounds = [{name: milliseconds(each, tokens) for name, each in compiled.items()} for _ in range(15)]
        print("\nMilliseconds a forward pass:")
        for name in compiled:
            print(f"{name:12}{statistics.median(times[name] for times in rounds):10.2f}")


if __name__ == "__main__":
    main()
