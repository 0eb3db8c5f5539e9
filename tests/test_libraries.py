"""The examples for other libraries, run as they are printed. `make test-libraries` unpacks what they need."""

import copy
from types import SimpleNamespace

import pytest
import torch
from decoders import language_model
from helpers import assert_contract, error, examples_in, in_float64, rand, tokens

import fused_norm

sentence_transformers = pytest.importorskip("sentence_transformers")
accelerate, diffusers, transformers = map(pytest.importorskip, ["accelerate", "diffusers", "transformers"])

TRAINER, ACCELERATE, DIFFUSERS, SENTENCES = examples_in("docs/guides/other-libraries.md")


@pytest.fixture(autouse=True)
def norms(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    with (
        fused_norm.config.patch(emulate="sm_90", force=True),
        torch._inductor.config.patch(fused_norm=False),
        fused_norm.record() as report,
    ):
        yield lambda: [site for site in report.sites if site.kind.endswith("_norm")]
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def run(example, **names):
    exec(example, names)
    return SimpleNamespace(**names)


def trained(example, folder, is_compiled):
    """What two steps of SGD add to the weights."""
    torch.manual_seed(0)
    model = language_model("llama", torch.float32, "cpu", num_hidden_layers=1, use_cache=False).train()
    before, ids = {each: each.clone() for each in model.parameters()}, tokens(2, 4, 16)
    names = dict(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        batches=[{"input_ids": each, "labels": each} for each in ids],
        dataset=[{"input_ids": each, "labels": each} for each in ids.flatten(0, 1)],
        your_arguments=dict(output_dir=folder, use_cpu=True, optim="sgd", learning_rate=0.01, max_steps=2),
    )
    with torch.enable_grad(), torch.compiler.set_stance("default" if is_compiled else "force_eager"):
        run(example, **names)
    changes = [each - before.get(each, 0) for name, each in model.named_parameters() if "lora_A" not in name]
    return torch.cat([each.flatten() for each in changes])


@pytest.mark.parametrize("example", [TRAINER, ACCELERATE], ids=["trainer", "accelerate"])
def test_training_takes_eagers_steps(example, norms, tmp_path):
    ours, eager = (trained(example, tmp_path, is_compiled) for is_compiled in (True, False))
    assert eager.any() and 0 < error(ours, eager.double()) < 0.03
    assert [site.fused for site in norms()] == [True] * 3
    assert all("backward" in site.absorbed for site in norms()[1:])


def test_repeated_blocks_of_a_diffusion_model(norms):
    sizes = dict(in_channels=16, attention_head_dim=64, num_attention_heads=2, axes_dims_rope=(16, 24, 24))
    sizes |= dict(num_layers=0, num_single_layers=4, joint_attention_dim=32, pooled_projection_dim=32)
    model = diffusers.FluxTransformer2DModel(**sizes).bfloat16().eval()
    inputs = rand(1, 16, 16), rand(1, 8, 32), rand(1, 32), rand(1) / 1000, rand(16, 3), rand(8, 3)
    eager, truth = model(*inputs).sample, in_float64(model)(*in_float64(inputs)).sample
    run(DIFFUSERS, pipeline=SimpleNamespace(transformer=model))
    assert_contract(model(*inputs).sample, eager, truth)
    # A block has three. The first block's input has other strides, so Dynamo makes two graphs.
    assert [site.fused for site in norms()] == [True] * 6


def test_embeddings_of_batches_of_any_length(norms, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = dict(vocab_size=len(words), hidden_size=128, intermediate_size=256, num_attention_heads=2)
    transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=1)).bfloat16().save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    sentences = [" ".join(words[5 : 6 + index % 8] * (1 + index % 3)) for index in range(41)]
    eager, truth = (each.encode(sentences, convert_to_tensor=True) for each in (model, copy.deepcopy(model).double()))
    assert_contract(run(SENTENCES, model=model, sentences=sentences).embeddings, eager, truth)
    assert [site.fused for site in norms()] == [True] * 3
