"""Models that take no text, and the flags that change the step."""

import importlib.util
import json
import sys

import pytest
import torch
from cli_cases import assert_one_line, workload

from fused_norm import Report
from fused_norm.cli.diffusers_inputs import CALLS

needs_diffusers = pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")

SMALL = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2)
IMAGES = SMALL | dict(image_size=32, patch_size=16)
HEADS = dict(num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4)
JOINT = HEADS | dict(joint_attention_dim=24, axes_dims_rope=[4, 6, 6])
PATCHES = HEADS | dict(sample_size=4, joint_attention_dim=24, caption_projection_dim=32)
CROSS = HEADS | dict(cross_attention_dim=32, caption_channels=24)
DENOISERS = {
    "AuraFlowTransformer2DModel": PATCHES,
    "ChromaTransformer2DModel": JOINT | dict(approximator_hidden_dim=16),
    "DiTTransformer2DModel": HEADS,
    "Flux2Transformer2DModel": JOINT,
    "FluxTransformer2DModel": JOINT | dict(guidance_embeds=True),
    "HunyuanVideoTransformer3DModel": HEADS | dict(text_embed_dim=24, rope_axes_dim=[4, 6, 6]),
    "LTXVideoTransformer3DModel": CROSS,
    "PixArtTransformer2DModel": CROSS | dict(num_attention_heads=3, cross_attention_dim=48),
    "QwenImageTransformer2DModel": JOINT | dict(out_channels=1),
    "SD3Transformer2DModel": PATCHES,
    "SanaTransformer2DModel": CROSS | dict(num_cross_attention_heads=2, cross_attention_head_dim=16),
    "UNet2DConditionModel": dict(block_out_channels=[32] * 4, layers_per_block=1, cross_attention_dim=24)
    | dict(addition_embed_type="text_time", addition_time_embed_dim=2, projection_class_embeddings_input_dim=20),
    "WanTransformer3DModel": HEADS | dict(text_dim=24, ffn_dim=32),
}


@pytest.fixture
def saved(tmp_path):
    def with_config(**fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return tmp_path

    return with_config


@pytest.fixture
def explained(cli, tmp_path):
    def sites(*arguments):
        result = cli("explain", *arguments, "--chip=sm_90", "--json", tmp_path / "r.json")
        assert (result.status, result.err) == (0, "")
        return Report.from_json((tmp_path / "r.json").read_text()).sites

    return sites


def eager_step(job):
    model, inputs = job.build("cpu")
    return job.step(model, model, inputs)


@pytest.mark.parametrize(
    ("fields", "flags", "description", "shape"),
    [
        (IMAGES | dict(model_type="vit"), [], "pixel_values of 2 x 3 x 32 x 32,", (2, 5, 32)),
        (IMAGES | dict(model_type="dinov2"), ["--size=48"], "2 x 3 x 48 x 48,", (2, 10, 32)),
        (IMAGES | dict(model_type="videomae", num_frames=4), [], "2 x 4 x 3 x 32 x 32,", (2, 8, 32)),
        (dict(model_type="clip", text_config=SMALL, vision_config=IMAGES), [], "32 and 2 x 64 tokens,", (2, 2)),
        (SMALL | dict(model_type="wav2vec2", conv_dim=[2] * 7), [], "input_values of 2 x 160000,", (2, 499, 32)),
        (SMALL | dict(model_type="audio-spectrogram-transformer", max_length=16), [], "2 x 16 x 128,", (2, 14, 32)),
        (dict(model_type="whisper", d_model=24, max_source_positions=8), [], "80 x 16 and 2 x 256 tokens,", (2, 256, 24)),
    ],
)  # fmt: skip
def test_images_and_sound(saved, fields, flags, description, shape):
    job = workload(saved(**fields), "--batch=2", "--layers=1", *flags)
    assert description in job.describe("sm_90")
    (output,) = eager_step(job)
    assert (output.shape, output.dtype) == (shape, torch.bfloat16)


@needs_diffusers
class TestDiffusers:
    @pytest.mark.parametrize("name", CALLS)
    def test_each_denoiser_runs(self, saved, name):
        job = workload(saved(_class_name=name, **DENOISERS[name]), "--batch=2", "--size=4", "--layers=1")
        (output,) = eager_step(job)
        latent, *_ = job.inputs.make().values()
        assert output.shape == latent.shape and output.isfinite().all()

    def test_a_pipeline_stands_for_its_denoiser(self, explained, tmp_path):
        (tmp_path / "model_index.json").write_text(json.dumps({"transformer": ["diffusers", "SD3Transformer2DModel"]}))
        (tmp_path / "transformer").mkdir()
        (tmp_path / "transformer" / "config.json").write_text(json.dumps({"_class_name": "SD3Transformer2DModel"}))
        sites = explained(tmp_path, "--layers=1")
        assert {site.module.split(".")[1] for site in sites if site.fused and "blocks" in site.module} == {"0"}

    def test_what_a_class_keeps_in_float32_stays_so(self, saved):
        name = "WanTransformer3DModel"
        ours, _ = workload(saved(_class_name=name, **DENOISERS[name]), "--layers=1", "--size=2").build("cpu")
        dtypes = {key: each.dtype for key, each in ours.state_dict().items()}
        assert dtypes["blocks.0.scale_shift_table"] == dtypes["blocks.0.norm2.weight"] == torch.float32
        assert dtypes["blocks.0.attn1.to_q.weight"] == torch.bfloat16 != torch.get_default_dtype()

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            (dict(_class_name="Absent"), "has no model 'Absent'"),
            (dict(_class_name="AutoencoderKL"), "cannot make up the arguments that AutoencoderKL takes"),
            (dict(_class_name="FluxTransformer2DModel", num_layers=5000), "the limit is 1,000"),
            (dict(_class_name="FluxTransformer2DModel", quantization_config={"quant_method": "torchao"}), "a diffusers model"),
        ],
    )  # fmt: skip
    def test_what_is_refused(self, cli, saved, fields, text):
        assert_one_line(cli("precompile", saved(**fields)), text)


class TestCache:
    def test_explain_sees_attention_over_it(self, explained, model):
        (attention,) = (site for site in explained(model(), "--cache=100") if site.kind == "attention")
        assert attention.fused and "cache" in attention.absorbed

    def test_each_step_finds_it_as_full(self, model):
        job = workload(model(num_hidden_layers=2), "--cache=255", "--batch=2")
        built, inputs = job.build("cpu")
        first, second = (job.step(built, built, inputs)[0] for _ in range(2))
        assert first.shape == (2, 1, 128) and torch.equal(first, second)
        (cache,) = (each for each in inputs.values() if hasattr(each, "layers"))
        assert [int(layer.cumulative_length) for layer in cache.layers] == [255, 255]

    def test_a_model_that_has_none(self, cli, saved):
        assert_one_line(cli("explain", saved(model_type="vit"), "--cache=8"), "--cache does not apply to ViTModel")


def test_autocast_keeps_weights_in_float32(model):
    output, *gradients = eager_step(workload(model(), "--tokens=2", "--training", "--autocast"))
    assert output.dtype == torch.bfloat16 and {each.dtype for each in gradients} == {torch.float32}


def test_explain_traces_under_autocast(explained, model, block):
    assert [site.absorbed >= {"next_gemm"} for site in explained(model(), "--autocast")] == [True]


def test_lora_trains_only_the_adapters(model):
    _, *gradients = eager_step(workload(model(), "--tokens=2", "--training", "--lora=3"))
    assert len(gradients) == 2 * 7 and all(3 in each.shape and each.any() for each in gradients)


def test_layers_shortens_every_stack(saved):
    text = dict(num_hidden_layers=12, layer_types=["sliding_attention", "full_attention"] * 6)
    folder = saved(model_type="gemma3", text_config=text, vision_config=dict(num_hidden_layers=2))
    config = workload(folder, "--layers=3").config
    assert (config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers) == (3, 2)
    assert config.text_config.layer_types == text["layer_types"][:3]


@pytest.mark.parametrize(
    ("package", "fields", "flags"),
    [("peft", {}, ["--lora=8"]), ("diffusers", {"_class_name": "FluxTransformer2DModel"}, [])],
)
def test_a_missing_package_is_named(cli, model, saved, monkeypatch, package, fields, flags):
    monkeypatch.setitem(sys.modules, package, None)
    assert_one_line(cli("explain", saved(**fields) if fields else model(), *flags), f"pip install {package}")
