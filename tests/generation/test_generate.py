"""Our loop against transformers' own. In float32 and uncompiled, they give the same tokens."""

import gc
import logging
import threading

import pytest
import torch
import transformers
from decoders import language_model
from helpers import DEVICE, in_float64, some, tokens

import fused_norm
from fused_norm.generation import decoder, pickers


class Counting:
    """A backend that compiles nothing."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, gm, inputs):
        self.graphs += 1
        return gm.forward


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return language_model("llama", torch.float32, num_hidden_layers=1, initializer_range=0.2)


def prompt(batch=3, length=7):
    ids = tokens(batch, length, device=DEVICE)
    ids[0, :2] = 0
    return {"inputs": ids, "attention_mask": (ids != 0).long()}


def both(model, inputs, **options):
    results, draws, backend = [], [], Counting()
    for loop in ({"custom_generate": fused_norm.generate, "backend": backend}, {}):
        torch.manual_seed(3)
        results.append(model.generate(**inputs, **{"max_new_tokens": 12} | options | loop))
        draws.append(torch.rand(1, device=DEVICE).item())
    assert draws[0] == draws[1]
    return *results, backend.graphs


class EndsEarly(transformers.StoppingCriteria):
    max_length = 1  # of its own meaning

    def __call__(self, ids, scores, **_):
        return ids.shape[1] > 9 + 2 * torch.arange(len(ids), device=ids.device)


MANY_ENDS = list(range(1, 128, 4))
OPTIONS = {
    "greedy": {},
    "ends": {"eos_token_id": MANY_ENDS, "max_new_tokens": 40},
    "least length": {"eos_token_id": MANY_ENDS, "min_new_tokens": 5, "repetition_penalty": 1.7, "max_new_tokens": 30},
    "ends at once": {"eos_token_id": list(range(128))},
    "least length within the prompt": {"eos_token_id": MANY_ENDS, "min_length": 3},
    "sampled": {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.8, "num_return_sequences": 2},
    "sampled to its end": {"do_sample": True, "eos_token_id": MANY_ENDS, "max_new_tokens": 10**9},
    "prompt in pieces": {"prefill_chunk_size": 3},
    "other processors": {"do_sample": True, "min_p": 0.1, "no_repeat_ngram_size": 1, "eos_token_id": MANY_ENDS},
    "other criteria": {"stopping_criteria": [EndsEarly()], "eos_token_id": 5},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_it_gives_the_tokens_of_transformers(model, name):
    ours, theirs, graphs = both(model, prompt(), **OPTIONS[name])
    assert torch.equal(ours, theirs) and graphs == 1


def test_one_token_compiles_nothing(model):
    ours, theirs, graphs = both(model, prompt(), max_new_tokens=1)
    assert torch.equal(ours, theirs) and graphs == 0


WINDOWS = {
    "mistral": {"sliding_window": 9},
    "gemma3_text": {"sliding_window": 9},
    "llama4_text": {"attention_chunk_size": 6, "num_local_experts": 2, "intermediate_size_mlp": 128},
}


@pytest.mark.parametrize("family", WINDOWS)
def test_a_window_that_slides(family):
    ours, theirs, graphs = both(language_model(family, torch.float32, **WINDOWS[family]), prompt(), max_new_tokens=20)
    assert torch.equal(ours, theirs) and graphs == 1


@pytest.mark.parametrize(("window", "options"), [(9, {}), (9, {"prefill_chunk_size": 4}), (25, {}), (26, {})])
def test_a_window_that_only_the_cache_applies(window, options):
    ours, theirs, graphs = both(language_model("llama", torch.float32, sliding_window=window), prompt(3, 14), **options)
    assert torch.equal(ours, theirs) and graphs == (window >= ours.shape[1])


def test_the_cache_and_the_tokens_grow(model, monkeypatch):
    for module, name in [(decoder, "_CACHE_STEP"), (decoder, "_FIRST_ROOM"), (pickers, "_ROOM")]:
        monkeypatch.setattr(module, name, 4)
    ours, theirs, graphs = both(model, prompt(), max_new_tokens=40, repetition_penalty=1.3)
    assert torch.equal(ours, theirs) and graphs == 2


def test_an_end_at_the_models_last_position_looks_up_no_further():
    model, inputs = language_model("gpt2", torch.float32, max_position_embeddings=8), prompt(1)
    inputs["attention_mask"].fill_(1)
    last = model.generate(**inputs, max_new_tokens=2, repetition_penalty=9.0)[0, -1].item()
    ours, theirs, _ = both(model, inputs, eos_token_id=last, repetition_penalty=9.0)
    assert torch.equal(ours, theirs) and ours.shape[1] == 9


def test_a_call_leaves_no_cache_behind(model):
    def caches():
        return sum(type(each) is transformers.cache_utils.StaticLayer for each in gc.get_objects())

    options = {"max_new_tokens": 4, "custom_generate": fused_norm.generate, "backend": Counting()}
    model.generate(**prompt(), **options)
    gc.collect()
    before = caches()
    model.generate(**prompt(), **options)
    assert caches() == before


def test_a_hook_that_is_added_later_runs(model):
    inputs, options = prompt(), {"max_new_tokens": 6, "custom_generate": fused_norm.generate, "backend": Counting()}
    model.generate(**inputs, **options)
    with model.lm_head.register_forward_hook(lambda module, args, logits: -logits):
        assert torch.equal(model.generate(**inputs, **options), model.generate(**inputs, max_new_tokens=6))


@pytest.mark.parametrize("dtype", some([torch.float32, torch.bfloat16]))
def test_a_mixture_of_experts(dtype):
    model = language_model("qwen3_moe", dtype, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    ours, theirs, _ = both(model, prompt(), max_new_tokens=5)
    assert (ours == theirs).float().mean() >= (1 if dtype == torch.float32 else 0.8)  # near ties may go either way


def test_a_streamer_gets_each_token_and_the_end(model):
    class Listing(list):
        def put(self, ids):
            self.append(ids.tolist())

        def end(self):
            self.append("end")

    both(model, prompt(1), streamer=(heard := Listing()), eos_token_id=MANY_ENDS)
    assert heard[-1] == "end" and heard[: len(heard) // 2] == heard[len(heard) // 2 :]


def test_new_prompts_and_options_do_not_compile_each_time(model):
    backend = Counting()
    for length, new in [(5, 4), (9, 6), (3, 3), (300, 3), (600, 3), (900, 3), (1200, 3)]:
        options = {"max_new_tokens": new, "do_sample": length > 5, "backend": backend}
        model.generate(**prompt(2, length), **options, custom_generate=fused_norm.generate)
        assert backend.graphs <= 1 + (length > 256)


def test_a_later_call_sees_new_weights():
    model, inputs = language_model("llama", torch.float32, num_hidden_layers=1), prompt()
    both(model, inputs)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    assert torch.equal(*both(model, inputs)[:2])


def test_threads_may_generate_at_once(model):
    inputs, results = prompt(), []
    options = {"max_new_tokens": 20, "custom_generate": fused_norm.generate, "backend": Counting()}
    expected = model.generate(**inputs, **options)
    threads = [threading.Thread(target=lambda: results.append(model.generate(**inputs, **options))) for _ in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert [torch.equal(each, expected) for each in results] == [True] * 3


def test_what_needs_more_than_its_step_goes_to_transformers_own_loop(model, caplog):
    with caplog.at_level(logging.WARNING, "fused_norm"):
        ours, theirs, graphs = both(model, prompt(), return_dict_in_generate=True, output_scores=True)
    assert torch.equal(ours.sequences, theirs.sequences) and len(ours.scores) == 12 and graphs == 0
    assert "return_dict_in_generate" in caplog.text


def test_a_step_that_is_not_one_graph_runs_uncompiled(caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = language_model("llama", torch.float32, rope_parameters=rope, max_position_embeddings=10)
    assert torch.equal(*both(model, prompt())[:2]) and "uncompiled" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"), [({"num_beams": 2}, "beam search"), ({"prompt_lookup_num_tokens": 2}, "assisted")]
)
def test_other_searches_are_refused_in_a_line(model, options, words):
    with pytest.raises(ValueError, match=f"^[^\n]*not {words}[^\n]*$"):
        model.generate(**prompt(1), max_new_tokens=3, **options, custom_generate=fused_norm.generate)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "batches"), some([("qwen3", [2]), ("llama", [1, 3, 70]), ("mistral", [2])], 2))
def test_through_our_kernels_it_picks_the_likeliest_tokens(family, batches):
    model = language_model(family, **WINDOWS.get(family, {}))
    for batch in batches:
        ids = tokens(batch, 9, device=DEVICE)
        with fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
            out = model.generate(ids, max_new_tokens=40, custom_generate=fused_norm.generate)
        logits = in_float64(model)(out[:, :-1]).logits[:, 8:]
        assert (logits.amax(-1, keepdim=True) - logits.gather(2, out[:, 9:, None])).max() < 0.1 * logits.std()
        assert sum(site.absorbed == {"rope", "cache", "attention"} for site in report.sites) == 2 or batch == 70
