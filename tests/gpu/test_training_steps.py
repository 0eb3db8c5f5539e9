"""Whole steps of unedited models, at sizes where the default settings fuse."""

import pytest
import torch
import transformers
from helpers import Run, error, in_float64

import fused_norm

SIZES = dict(hidden_size=1024, intermediate_size=3072, num_attention_heads=8, num_key_value_heads=4, head_dim=128)
NO_DROPOUT = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)


def language_model(family, recipe):
    sizes = NO_DROPOUT if family == "gpt2" else SIZES
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=2, vocab_size=50304, tie_word_embeddings=True, **sizes
    )
    with torch.device("cuda"):
        dtype = torch.float32 if recipe == "autocast" else torch.bfloat16
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if recipe == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe != "lora":
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))


def step(run, model, ids):
    with torch.autocast("cuda", torch.bfloat16):
        loss = run(input_ids=ids, labels=ids, use_cache=False)["loss"]
    return loss, torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("llama", "autocast"), ("llama", "lora"), ("llama", "loss"), ("qwen3", "bf16"), ("qwen3", "checkpointed"), ("gpt2", "autocast")],
)  # fmt: skip
@torch.enable_grad()
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_a_step_is_as_accurate_as_eagers(family, recipe):
    model, ids = language_model(family, recipe), torch.randint(50000, (6, 1024), device="cuda")
    wide = in_float64(model)
    (eager_loss, eager), (_, truth) = step(model, model, ids), step(wide, wide, ids)
    fn = (lambda **inputs: {"loss": model(**inputs).loss}) if recipe == "loss" else model
    with fused_norm.record() as report:
        loss, ours = step(torch.compile(fn, backend=fused_norm.fused_norm_backend), model, ids)
    torch.testing.assert_close(loss, eager_loss, rtol=1e-3, atol=0)
    names = [name for name, each in model.named_parameters() if each.requires_grad]
    ratios = {
        name: error(a, exact) / error(b, exact) for name, a, b, exact in zip(names, ours, eager, truth, strict=True)
    }
    assert max(ratios.values()) <= 1.25, ratios
    assert Run(sites=report.sites).count("backward") >= 3, report
