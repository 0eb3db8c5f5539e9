"""Fine-tunes a pretrained model with fused-norm, stock Inductor and eager, and compares their losses.

It also starts under `torchrun --nproc-per-node N`, where each rank takes its share of every batch.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from no_gpu import why_no_gpu
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fused_norm

COLOURS = {"eager": "#999999", "inductor": "#d95f02", "fused_norm": "#1b6ec2"}  # by backend


def train(backend: str, args: argparse.Namespace, device: torch.device) -> tuple[list[float], float]:
    """Each step's loss, and the median milliseconds of a step. Parameters are fp32, under bf16 autocast."""
    text = "\n".join(topics[name] for name in sorted(topics))  # Python's language reference
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if dist.is_initialized():
        model = DistributedDataParallel(model)
    if backend != "eager":
        model = torch.compile(model, backend=backend)  # the one line that a training script needs

    order, losses, times = torch.Generator().manual_seed(args.seed), [], []
    for _ in range(args.steps):
        starts = torch.randint(len(tokens) - args.length, (ranks, args.batch, 1), generator=order)[rank]
        batch, start = tokens[starts + torch.arange(args.length)].to(device), time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(1000 * (time.perf_counter() - start))
    return losses, statistics.median(times)


def plot(curves: dict[str, list[float]]) -> str:
    top, steps = max(map(max, curves.values())), len(curves["eager"])
    parts = ['<rect width="720" height="320" fill="white"/>', '<path d="M50 20V280H700" fill="none" stroke="black"/>']
    parts += [f'<text x="30" y="{284 - 260 * loss / top:.0f}">{loss}</text>' for loss in range(int(top) + 1)]
    parts += [f'<text x="330" y="305">loss over {steps} steps</text>']
    for index, (backend, losses) in enumerate(curves.items()):
        points = " ".join(f"{50 + 650 * i / steps:.1f},{280 - 260 * loss / top:.1f}" for i, loss in enumerate(losses))
        colour = COLOURS[backend]
        parts += [f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{5 - 2 * index}"/>']
        parts += [f'<text x="600" y="{30 + 18 * index}" fill="{colour}">{backend}</text>']
    header = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 320" font-family="sans-serif" font-size="13">'
    return "\n".join([header, *parts, "</svg>\n"])


def summarise(runs: dict[str, tuple[list[float], float]]) -> None:
    print(f"{'':12}{'first loss':>12}{'last loss':>12}{'mean distance from inductor':>30}{'ms a step':>12}")
    for backend, (losses, milliseconds) in runs.items():
        distance = statistics.fmean(abs(a - b) for a, b in zip(losses, runs["inductor"][0], strict=True))
        print(f"{backend:12}{losses[0]:12.4f}{losses[-1]:12.4f}{distance:30.5f}{milliseconds:12.1f}")


def parse_arguments() -> argparse.Namespace:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder")
    parser.add_argument("--steps", type=int, default=200 if has_gpu else 5)
    parser.add_argument("--batch", type=int, default=16 if has_gpu else 2, help="sequences a rank")
    parser.add_argument("--length", type=int, default=1024 if has_gpu else 64, help="tokens a sequence")
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0, help="picks the batches")
    parser.add_argument("--plot", type=Path, help="draw the three curves into this SVG file")
    return parser.parse_args()


def main() -> None:
    args, device = parse_arguments(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    else:
        fused_norm.config.emulate = "sm_90"
        print(f"{why_no_gpu()}: emulating sm_90 on the CPU. The kernels' references run, so the times are no GPU's.")
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    with fused_norm.record() as report:
        runs = {backend: train(backend, args, device) for backend in COLOURS}
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"\n{report}\n")
        summarise(runs)
        if args.plot:
            args.plot.write_text(plot({backend: losses for backend, (losses, _) in runs.items()}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
