"""Generates text with an unedited pretrained model through fused-norm, beside eager and stock Inductor."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import fused_norm
from fused_norm import fused_norm_backend


class Decoder:
    """Greedy decoding. The prompt runs eagerly; every later token goes through `step`."""

    def __init__(self, model: Any, step: Callable[..., Any], prompt: Tensor, count: int) -> None:
        self.model, self.step, self.prompt, self.count = model, step, prompt, count
        self.cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + count)
        self.step_milliseconds = 0.0

    def run(self, follow: Tensor | None = None) -> Tensor:
        """Each token's logits. With `follow`, those tokens are fed in place of the model's own choices."""
        self.cache.reset()
        logits = [self.model(self.prompt, past_key_values=self.cache).logits[0, -1]]
        start = now()
        for index in range(self.count - 1):
            token = logits[-1].argmax() if follow is None else follow[index].clone()
            logits.append(self.step(token.view(1, 1), past_key_values=self.cache).logits[0, -1].clone())
        self.step_milliseconds = 1000 * (now() - start) / (self.count - 1)
        return torch.stack(logits)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def distance(logits: Tensor, reference: Tensor) -> float:
    return ((logits.double() - reference.double()).norm() / reference.double().norm()).item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate, at least 2")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")

    if torch.cuda.is_available():
        device, mode, rounds = "cuda", "reduce-overhead", 9
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        device, mode, rounds = "cpu", None, 1
        fused_norm.config.emulate = "sm_90"
        print("No GPU: emulating sm_90 on the CPU. The kernels' references run, so the times say nothing of a GPU.")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device).eval()
    chat = [{"role": "user", "content": args.prompt}]
    text = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template
        else args.prompt
    )
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)

    steps = {
        "fused-norm": torch.compile(model, backend=fused_norm_backend, mode=mode),
        "inductor": torch.compile(model, mode=mode),
        "eager": model,
    }
    decoders = {name: Decoder(model, step, prompt, args.tokens) for name, step in steps.items()}

    print("Compiling; the first time takes a few minutes.", flush=True)
    with fused_norm.record() as report:
        tokens = decoders["fused-norm"].run().argmax(-1)
    answer = tokenizer.decode(tokens).split(tokenizer.eos_token)[0]
    print(f"\n{report}\n\n> {args.prompt}\n{answer}\n", flush=True)

    exact_model = copy.deepcopy(model).double()
    exact = Decoder(exact_model, exact_model, prompt, args.tokens).run(tokens)
    logits = {name: decoder.run(tokens) for name, decoder in decoders.items()}
    times: dict[str, list[float]] = {name: [] for name in decoders}
    for _ in range(rounds):
        for name, decoder in decoders.items():
            decoder.run(tokens)
            times[name].append(decoder.step_milliseconds)

    print(f"{'':12}{'ms a token':>12}{'logits from eager':>20}{'from float64':>15}")
    for name in decoders:
        from_eager, from_exact = distance(logits[name], logits["eager"]), distance(logits[name], exact)
        print(f"{name:12}{statistics.median(times[name]):12.3f}{from_eager:20.4f}{from_exact:15.4f}")


if __name__ == "__main__":
    main()
