"""A real engine, where a vLLM for this PyTorch is installed."""

import importlib.util
import json

import pytest
import torch
import transformers
from helpers import error, run_python

ENGINE = """
    import json
    import fused_norm
    from vllm import LLM, SamplingParams

    with fused_norm.record() as report:
        llm = LLM(".", skip_tokenizer_init=True, kv_cache_memory_bytes=2**28, gpu_memory_utilization=0.02, max_num_seqs=40)
    print(report)
    prompts = [{"prompt_token_ids": list(range(1 + row, 4 + 10 * row))} for row in range(33)]
    sampling = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0, seed=0, detokenize=False)
    answers = [each for batch in (prompts[:1], prompts) for each in llm.generate(batch, sampling)]
    rows = [(each.prompt_token_ids, each.outputs[0]) for each in answers]
    rows = [([*ids, *new.token_ids], [odds[token].logprob for token, odds in zip(new.token_ids, new.logprobs)]) for ids, new in rows]
    json.dump(rows, open("answers.json", "w"))
"""


def log_probabilities(model, ids, count):
    ids = torch.tensor(ids, device="cuda")
    logits = model(ids[None, :-1]).logits[0, -count:].double()
    return logits.log_softmax(1).gather(1, ids[-count:, None])[:, 0]


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_an_engine_is_as_accurate_as_eager_when_it_compiles_and_when_it_loads_its_cache(tmp_path):
    sizes = dict(hidden_size=512, intermediate_size=1024, num_attention_heads=8, num_hidden_layers=3, vocab_size=512)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(tmp_path)
    models = [
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=each).cuda() for each in ("auto", "float64")
    ]
    settings = dict(TORCHINDUCTOR_FUSED_NORM=1, VLLM_NO_USAGE_STATS=1, VLLM_HOST_IP="127.0.0.1")
    settings |= dict(VLLM_ENABLE_V1_MULTIPROCESSING=0, VLLM_CACHE_ROOT=tmp_path / "vllm")
    for loads in False, True:
        printed, _ = run_python(ENGINE, cwd=tmp_path, **settings)
        assert ("Directly load" in printed) == loads
        assert loads or "gemm+add+norm+next_gemm+activation" in printed
        rows = json.loads((tmp_path / "answers.json").read_text())
        ours = torch.tensor([odds for _, odds in rows], device="cuda")
        eager, exact = (torch.stack([log_probabilities(model, ids, 12) for ids, _ in rows]) for model in models)
        assert error(ours, exact) <= 1.25 * error(eager, exact)
