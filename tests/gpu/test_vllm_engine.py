"""The guide's examples in a real engine, where a vLLM for this PyTorch is installed."""

import importlib.util
import json

import pytest
import tokenizers
import torch
import transformers
from helpers import error, examples_in, run_python

PASSES, PROVIDER = (each for each in examples_in("docs/guides/deployment.md") if "LLM(" in each)
ENGINE = """
import json, vllm, fused_norm

small = dict(kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.02, max_num_seqs=40)
LLM = vllm.LLM = lambda _, start=vllm.LLM, **settings: start(".", **small, **settings)
model = None
with fused_norm.record() as report:
    exec(EXAMPLE)
print(report, "kernels:", fused_norm.kernels.cache.counters.loaded)

prompts = [{"prompt_token_ids": list(range(1 + row, 4 + 10 * row))} for row in range(33)]
sampling = vllm.SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0, seed=0, detokenize=False)
rows = [(each.prompt_token_ids, each.outputs[0]) for batch in (prompts[:1], prompts) for each in llm.generate(batch, sampling)]
rows = [([*ids, *new.token_ids], [odds[token].logprob for token, odds in zip(new.token_ids, new.logprobs)]) for ids, new in rows]
json.dump(rows, open("answers.json", "w"))
"""


def save_checkpoint(folder):
    sizes = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=8, num_hidden_layers=3, vocab_size=512)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{each}": each for each in range(512)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def log_probabilities(model, ids, count):
    ids = torch.tensor(ids, device="cuda")
    logits = model(ids[None, :-1]).logits[0, -count:].double()
    return logits.log_softmax(1).gather(1, ids[-count:, None])[:, 0]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize("example", [PASSES, PROVIDER], ids=["passes", "provider"])
def test_an_engine_is_as_accurate_as_eager_when_it_compiles_and_when_it_loads_its_cache(example, tmp_path):
    save_checkpoint(tmp_path)
    load = transformers.LlamaForCausalLM.from_pretrained
    models = [load(tmp_path, dtype=each).cuda() for each in ("auto", "float64")]
    settings = dict(VLLM_NO_USAGE_STATS=1, VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING=0)
    for loads in False, True:
        code = ENGINE.replace("EXAMPLE", repr(example))
        printed, _ = run_python(code, cwd=tmp_path, VLLM_CACHE_ROOT=tmp_path / "vllm", **settings)
        assert ("Directly load" in printed) == loads and "kernels: 0" not in printed
        assert loads or ("gemm+add+norm+next_gemm+activation" in printed) == (example is PASSES)
        rows = json.loads((tmp_path / "answers.json").read_text())
        ours = torch.tensor([odds for _, odds in rows], device="cuda")
        eager, exact = (torch.stack([log_probabilities(model, ids, 12) for ids, _ in rows]) for model in models)
        assert error(ours, exact) <= 1.25 * error(eager, exact)
