"""Generates text with an unedited pretrained model through fused-norm, beside transformers' own loop."""

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from no_gpu import why_no_gpu
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_norm


def tokens_a_second(generate: Callable[[], Tensor], count: int) -> float:
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        generate().cpu()
        seconds.append(time.perf_counter() - start)
    return count / statistics.median(seconds)


def distance(logits: Tensor, reference: Tensor) -> float:
    return ((logits.double() - reference).norm() / reference.norm()).item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="the most to generate, at least 2")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error("--tokens must be at least 2")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        fused_norm.config.emulate = "sm_90"
        print(f"{why_no_gpu()}: emulating sm_90 on the CPU. The kernels' references run, so nothing is timed.")

    for noisy in "torchao", "torch.utils._pytree":  # transformers imports torchao, which this does not use
        logging.getLogger(noisy).setLevel(logging.ERROR)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(device).eval()
    chat = [{"role": "user", "content": args.prompt}]
    text = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        if tokenizer.chat_template
        else args.prompt
    )
    prompt = tokenizer(text, return_tensors="pt").input_ids.to(device)
    theirs = partial(model.generate, prompt, max_new_tokens=args.tokens, do_sample=False, use_cache=True)
    ours = partial(theirs, custom_generate=fused_norm.generate)

    print("Compiling; the first time takes a minute or two.", flush=True)
    logits: list[Tensor] = []

    def keep(_: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores)
        return scores

    with fused_norm.record() as report:
        tokens = ours(logits_processor=[keep])
    answer = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
    print(f"\n{report}\n\n> {args.prompt}\n{answer}\n", flush=True)

    eager, exact = (each(tokens[:, :-1]).logits[0, -len(logits) :] for each in (model, copy.deepcopy(model).double()))
    errors = distance(torch.cat(logits), exact), distance(eager, exact)
    print("The logits' distance from float64: {:.4f}, and eager's {:.4f}.".format(*errors))
    if device == "cuda":
        speeds = (tokens_a_second(partial(each, min_new_tokens=args.tokens), args.tokens) for each in (ours, theirs))
        print("Tokens a second, the prompt included: {:.0f}, and uncompiled {:.0f}.".format(*speeds))


if __name__ == "__main__":
    main()
