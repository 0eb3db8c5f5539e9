"""Tokens a second from vLLM engines with its default settings, with our passes and with our provider."""

import importlib.metadata
import importlib.util
import os
import statistics
import time
from typing import Any

import torch

from benchmarks import card
from benchmarks.jobs.decoders import ARCHITECTURES, FIELDS

BATCHES = 1, 32
_PROMPT, _NEW, _ROUNDS = 128, 256, 3
_PROVIDER = {"rms_norm": ["fused_norm"], "fused_add_rms_norm": ["fused_norm"]}
SETTINGS: dict[str, dict[str, Any]] = {
    "stock": {},
    "ours": {"compilation_config": {"inductor_compile_config": {"fused_norm": True}}},
    "provider": {"kernel_config": {"ir_op_priority": _PROVIDER}},
}


def beside_stock(checkpoint: str, architecture: str = "") -> dict:
    if not importlib.util.find_spec("vllm"):  # it pins its own PyTorch, so `make bench` leaves it out
        return {"skipped": "vLLM is not installed"}
    engines = {name: engine(checkpoint, architecture, name) for name in SETTINGS}
    with card.exclusive():
        rates = {
            f"{name}, batch {batch}": tokens_a_second(engines[name], batch) for batch in BATCHES for name in engines
        }
    return rates | {"vllm": importlib.metadata.version("vllm")}


def engine(checkpoint: str, architecture: str, setting: str) -> Any:
    """With an `architecture`, the checkpoint lends only its config to 16 layers of seeded weights."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
    from vllm import LLM

    # A small cache lets the engines share the GPU.
    options = {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.05, "enable_prefix_caching": False}
    if architecture:
        sizes = dict(zip(FIELDS, ARCHITECTURES[architecture][1:], strict=True))
        options |= {"hf_overrides": sizes | {"num_hidden_layers": 16, "vocab_size": 128256}, "load_format": "dummy"}
    return LLM(checkpoint, skip_tokenizer_init=True, **options, **SETTINGS[setting])


def tokens_a_second(llm: Any, batch: int) -> int:
    """New tokens by the wall clock, the prompts' time included."""
    from vllm import SamplingParams

    ids = torch.randint(1, 40000, (batch, _PROMPT), generator=torch.Generator().manual_seed(0))
    prompts = [{"prompt_token_ids": each} for each in ids.tolist()]
    greedy = SamplingParams(temperature=0, max_tokens=_NEW, ignore_eos=True, detokenize=False)

    def seconds() -> float:
        start = time.perf_counter()
        llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    seconds()
    return round(batch * _NEW / statistics.median(seconds() for _ in range(_ROUNDS)))
