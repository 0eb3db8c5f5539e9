"""Runs suites of benchmarks, one process a case, and prints a Markdown table for each."""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the cases are forked, so nothing may start CUDA before them
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the cases already fill the cores

import torch

from benchmarks import plot
from benchmarks.jobs import (
    compile_time,
    decoders,
    deployment,
    families,
    finetune,
    forward,
    generation,
    perplexity,
    recipes,
    serving,
    start,
    steps,
    training,
)
from benchmarks.kernels import attention, backward, chains, eager, host, other_norms, quant, quantized_gemm, rows
from benchmarks.worker import measure

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_SHAPES = [
    (1, 4096), (64, 4096), (16384, 2880), (16384, 4096), (8192, 8192), (4096, 16384), (1024, 65536), (262144, 128),
]  # fmt: skip
BACKWARD_SHAPES = [(16384, 4096), (8192, 8192), (262144, 128), (8192, 1024), (2048, 576), (64, 4096), (1024, 32768)]
OVERRIDE_SHAPES = [(2048, 4096), (8192, 4096), (16384, 4096), (32768, 1024), (262144, 128), (2048, 32768)]
MODEL_STEPS = {
    "training": ["llama-1b", "qwen3-0.6b", "gemma3-1b"],
    "checkpointed-training": ["llama-1b", "qwen3-0.6b", "gemma3-1b"],
    "prefill": ["llama-1b", "llama-8b", "qwen3-0.6b", "gemma3-1b"],
}
# Layers, batch, filled positions and the cache's length.
DECODING = [
    ("llama-1b", 16, 1, 512, 1024), ("llama-8b", 8, 1, 512, 1024), ("qwen3-0.6b", 14, 1, 512, 1024),
    ("llama-1b", 16, 32, 512, 1024), ("llama-1b", 8, 128, 512, 1024), ("llama-1b", 8, 1, 32760, 32768),
    ("llama-1b", 8, 1, 512, 32768), ("llama-1b", 4, 1, 512, 1024, "tuned"),
]  # fmt: skip
# Stock's `_int_mm` refuses up to 16 rows.
QUANTIZED_STEPS = [*((32 if each == "int8" else 1, each) for each in recipes.NAMES), (32, "fp8"), (16, "int4-weights")]
QUANTIZED_PROMPTS = [("llama-8b", 2, 4, 2048, "fp8"), *(("llama-1b", 4, 4, 2048, recipe) for recipe in recipes.NAMES)]
# The short texts take the main loops for few rows.
QUANTIZED_TEXTS = [(CHECKPOINT, *shape, recipe) for recipe in recipes.NAMES for shape in ((4, 2048), (1, 64))]
TRAINING = [
    ("llama-1b", 16, 2, 2048, "autocast"), ("qwen3-0.6b", 14, 2, 2048, "bf16"), ("llama-1b", 8, 2, 2048, "lora"),
    ("gpt2", 12, 16, 1024, "autocast"), ("llama-1b", 4, 4, 2048, "loss"),
    ("llama-1b", 4, 4, 2048, "autocast", "checkpointed"), ("qwen3-0.6b", 4, 4, 2048, "bf16", "checkpointed"),
    ("llama-1b", 4, 4, 2048, "lora", "checkpointed"),
]  # fmt: skip
FINETUNING = [(CHECKPOINT, "full"), (CHECKPOINT, "lora"), *((CHECKPOINT, "full", seed) for seed in (1, 2, 3))]
# Query heads, key heads, their width, batch, filled positions and the cache's length.
ATTENTION = [
    *[(32, 8, 64, batch, 513, 1024) for batch in (1, 8, 32, 128)],
    *[(32, 8, 128, batch, 513, 1024) for batch in (1, 8, 32, 128)],
    (32, 8, 128, 1, 4096, 4096), (32, 8, 128, 20, 4096, 4096),
    *[(*heads, 1, 32768, 32768) for heads in ((32, 8, 64), (32, 8, 128), (4, 1, 256))],
]  # fmt: skip
SWEEP = [
    *[("add_rms", "bfloat16", width) for width in (16, 64, 100, 576, 1023, 1152, 5120, 7168, 28672, 131072, 262144)],
    *[("add_rms", "float32", width) for width in (768, 4096)],
    *[("add_layer", "float16", width) for width in (96, 768, 4096, 32768)],
    *[("rms", "bfloat16", width) for width in (72, 128, 264, 520, 2048, 8192)],
    *[(form, "bfloat16", width) for form in ("add_layer", "rms") for width in (3, 8, 14, 30, 31, 513, 4095)],
]
LARGE_CHAINS = [(8192, 2048, 1024, 6144), (8192, 2048, 2048, 16384), (8192, 8192, 2048, 3072), (8192, 4096, 4096, 6144)]
# The cost rule was fitted on none of these.
CHAIN_SWEEP = [
    ("qkv", 8192, 8192, 8192), ("plain", 5120, 5120, 1280), ("gated", 3584, 3584, 4736), ("qkv", 8192, 3072, 3072),
    ("plain", 2560, 2560, 7680), ("gated", 1024, 1152, 6912), ("qkv", 4864, 896, 896), ("gated", 576, 576, 2048),
    ("norm", 1280, 1280, 0), ("plain", 640, 640, 1920),
]  # fmt: skip
SUITES: dict[str, tuple[Callable[..., dict], list[tuple]]] = {
    "compile": (compile_time.pass_share, [(80, 8192), (80, 128), (8, 8192), (8, 128)]),
    "start": (start.beside_stock, [("prompt",), ("dynamic prompt",), ("training step",)]),
    "models": (decoders.whole_model, [(name, step) for step, names in MODEL_STEPS.items() for name in names]),
    "jobs": (forward.beside_stock, [(name,) for name in forward.JOBS]),
    "training": (training.language, TRAINING),
    "vision-training": (training.vision, [("vit",)]),
    "finetune": (finetune.losses, FINETUNING),
    "families": (families.beside_stock, [(place,) for place in range(families.COUNT)]),
    "decode": (steps.decode, DECODING),
    "prompts": (steps.prompt, [("llama-1b", 8, 1, 256), ("llama-1b", 4, 4, 2048)]),
    "other-gpus": (deployment.posing, [("sm_80", "step"), ("sm_90", "step"), ("sm_90", "prompt")]),
    "packages": (deployment.packaged, [("step",), ("prompt",)]),
    "generate": (generation.beside_stock, [("llama-1b", 16), ("qwen3-0.6b", 28)]),
    "serving": (serving.beside_stock, [(CHECKPOINT,), (CHECKPOINT, "llama-1b")]),
    "long-answer": (generation.error_over_eagers, [(CHECKPOINT, 512)]),
    "attention": (attention.beside_peers, ATTENTION),
    "invariance": (decoders.invariance_cost, [("llama-1b", "decode"), ("llama-1b", "prefill")]),
    "perplexity": (perplexity.beside_stock, [(CHECKPOINT, 4, 2048), *QUANTIZED_TEXTS]),
    "quantized-decode": (
        steps.decode,
        [("llama-8b", 8, batch, 512, 1024, recipe) for batch, recipe in QUANTIZED_STEPS],
    ),
    "quantized-prompts": (steps.prompt, QUANTIZED_PROMPTS),
    "quantized-gemm": (quantized_gemm.beside_peers, [(name,) for name in quantized_gemm.FORMATS]),
    "chains": (chains.beside_quack, [*LARGE_CHAINS, (16, 4096, 4096, 6144)]),
    "chain-sweep": (chains.sweep, [(*chain, shapes) for shapes in ("static", "dynamic") for chain in CHAIN_SWEEP]),
    "peers": (rows.beside_peers, PEER_SHAPES),
    "other-norms": (other_norms.beside_stock, [(name,) for name in other_norms.FORMS]),
    "quant": (quant.beside_stock, [(name,) for name in quant.FORMATS]),
    "activation": (quant.after_activation, [(name,) for name in quant.AFTER_ACTIVATION]),
    "backward": (backward.beside_peers, BACKWARD_SHAPES),
    "sweep": (rows.beside_stock, SWEEP),
    "override": (eager.override, OVERRIDE_SHAPES),
    "eager-host": (eager.host_time, [(8, 4096)]),
    "host": (host.eight_sites, [(8, 4096)]),
}
# They time the host, which needs the cores to itself.
ALONE = "start", "generate", "serving", "override", "eager-host", "host"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    parser.add_argument("--json", type=Path, help="also append each result to this file as it arrives")
    parser.add_argument("--plot", type=Path, help="draw the speed-ups of `models` and `jobs` into this SVG file")
    parser.add_argument("--plot-losses", type=Path, help="draw the curves of `finetune` into this SVG file")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases that compile at once")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for one case")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if not torch.cuda.device_count():
        parser.error("the benchmarks need an NVIDIA GPU")

    def run(case: tuple[str, tuple]) -> dict:
        suite, arguments = case
        result = {"suite": suite, "case": _name(arguments)} | _in_own_process(*case, args.timeout)
        if args.json:
            with args.json.open("a") as file:
                print(json.dumps(result), file=file)
        return result

    cases = [(suite, each) for suite in SUITES if suite in (args.suites or SUITES) for each in SUITES[suite][1]]
    cases = [(suite, each) for suite, each in cases if args.only in _name(each)]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(run, [case for case in cases if case[0] not in ALONE]))
    results += [run(case) for case in cases if case[0] in ALONE]
    for suite in SUITES:
        _print_table(suite, [result for result in results if result["suite"] == suite])
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"\n{machine}")
    if args.plot:
        args.plot.write_text(plot.speed_ups(results, machine))
    if args.plot_losses:
        args.plot_losses.write_text(plot.loss_curves(results, machine))
    return any("error" in result for result in results)


def _name(arguments: tuple) -> str:
    return " ".join(map(str, arguments))


def _in_own_process(suite: str, arguments: tuple, timeout: int) -> dict:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.kernels.rows"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(SUITES[suite][0], arguments, timeout, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return {"error": "timed out or crashed"}
    finally:
        process.join()


def _print_table(suite: str, results: list[dict]) -> None:
    columns = list(dict.fromkeys(key for result in results for key in result if key not in ("suite", "curves")))
    if columns:
        lines = [columns, ["---"] * len(columns), *([str(each.get(key, "")) for key in columns] for each in results)]
        print(f"\n## {suite}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


if __name__ == "__main__":
    sys.exit(main())
