"""A `quantization_config` is applied, or the command says that it is not."""

import json
import sys

import pytest
import torch
import transformers
from cli_cases import LLAMA, assert_one_line, workload
from torchao import quantization as ao

from fused_norm import Report
from fused_norm.cli import hardware
from fused_norm.cli.quantization import CannotQuantize

INT8, INT8_WEIGHTS = ao.Int8DynamicActivationInt8WeightConfig, ao.Int8WeightOnlyConfig
AWQ = {"quant_method": "awq", "bits": 4}


def saved(recipe, **options):
    return json.loads(json.dumps(transformers.TorchAoConfig(recipe, **options).to_dict()))


def weights_of(model):
    """Each one's class, and whether it quantizes its input."""
    return {
        name: (type(weight).__name__, getattr(weight, "act_quant_kwargs", None) is not None)
        for name, weight in model.named_parameters(remove_duplicate=False)
        if type(weight) is not torch.nn.Parameter
    }


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(hardware, "require_gpu", lambda: "a GPU")


class TestTorchao:
    BY_MODULE = ao.FqnToConfig(
        {"model.layers.0.mlp.up_proj": None, r"re:.*\.[qk]_proj": INT8_WEIGHTS(), "_default": INT8()}
    )
    TABLE = ao.FqnToConfig({"model.embed_tokens": ao.IntxWeightOnlyConfig()})

    @pytest.mark.parametrize(
        ("recipe", "options", "tied", "count"),
        [
            (INT8(), {}, False, 7),
            (INT8(), dict(modules_to_not_convert=["model.layers.0.self_attn"]), False, 4),
            (INT8(), dict(modules_to_not_convert=["model.layers.0.mlp.down_proj"]), True, 6),
            (BY_MODULE, {}, True, 6),
            (TABLE, dict(include_input_output_embeddings=True), True, 2),
        ],
        ids=["all", "skipped", "skipped and tied", "by module", "tied table"],
    )
    def test_the_model_is_that_of_from_pretrained(self, model, tmp_path, recipe, options, tied, count):
        plain, inputs = workload(model(tie_word_embeddings=tied)).build("cpu")
        plain.save_pretrained(tmp_path / "plain")
        settings = torch._inductor.config.get_config_copy()
        quantized = workload(model(tie_word_embeddings=tied, quantization_config=saved(recipe, **options)))
        ours, without_weights = (quantized.build(device)[0] for device in ("cpu", "meta"))
        assert torch._inductor.config.get_config_copy() == settings
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ao.utils, "recommended_inductor_config_setter", lambda: None)
            theirs = type(plain).from_pretrained(
                tmp_path / "plain", quantization_config=transformers.TorchAoConfig(recipe, **options)
            )
        assert weights_of(ours) == weights_of(without_weights) == weights_of(theirs)
        assert len(weights_of(ours)) == count
        with torch.no_grad():
            assert torch.equal(ours(**inputs).logits, theirs(**inputs).logits)

    def test_a_head_that_is_untied_stays_plain(self, model):
        config = saved(self.TABLE, include_input_output_embeddings=True, untie_embedding_weights=True)
        built, _ = workload(model(tie_word_embeddings=True, quantization_config=config)).build("meta")
        assert list(weights_of(built)) == ["model.embed_tokens.weight"]

    def test_in_a_text_config(self, tmp_path):
        text = LLAMA | {"quantization_config": saved(INT8())}
        vision = dict(model_type="clip_vision_model", num_hidden_layers=1)
        (tmp_path / "config.json").write_text(
            json.dumps(dict(model_type="llava", text_config=text, vision_config=vision))
        )
        assert "language_model.layers.0.mlp.up_proj.weight" in weights_of(workload(str(tmp_path)).build("meta")[0])

    def test_fp8_is_explained_with_no_gpu(self, cli, model, tmp_path):
        folder = model(quantization_config=saved(ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())))
        result = cli("explain", folder, "--chip=sm_90", "--json", tmp_path / "r.json")
        assert (result.status, result.err) == (0, "")
        assert result.out.splitlines()[0].endswith("bfloat16, quantized with torchao, sm_90")
        assert json.loads((tmp_path / "r.json").read_text())["weights"] == "quantized with torchao"

    def test_the_quantized_model_is_the_one_traced(self, cli, model, monkeypatch):
        def dry_run(model, *_):
            traced.append(len(weights_of(model)))
            if traced[-1]:
                raise NotImplementedError("no such kernel")
            return Report()

        traced, folder = [], model(quantization_config=saved(INT8()))
        monkeypatch.setattr("fused_norm.cli.workload.dry_run", dry_run)
        result = cli("explain", folder)
        assert traced == [7, 0] and "UNQUANTIZED" in result.out and "no such kernel" in result.err
        assert cli("explain", folder, "--unquantized").err == "" and traced == [7, 0, 0]

    @pytest.mark.parametrize(
        ("config", "text"),
        [
            (saved(ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")), "with its torchao recipe here"),
            (saved(INT8(), modules_to_not_convert=["model", "lm_head"]), "quantizes none of its weights"),
            (saved(INT8()) | {"quant_type": {"default": {"_type": "Int3Config", "_data": {}}}}, "Int3Config"),
        ],
    )
    def test_a_recipe_that_does_not_build(self, model, config, text):
        if "Int4" in str(config) and torch.cuda.is_available():
            pytest.skip("a GPU can pack it")
        with pytest.raises(CannotQuantize, match=text):
            workload(model(quantization_config=config)).build("cpu")

    def test_where_it_is_not_installed(self, cli, model, gpu, monkeypatch):
        folder = model(quantization_config=saved(INT8()))
        monkeypatch.setitem(sys.modules, "torchao", None)
        assert_one_line(cli("bench", folder), "pip install torchao")


class TestWhatCannotBeBuilt:
    @pytest.mark.parametrize("command", ["bench", "tune", "precompile"])
    def test_a_command_that_builds_stops(self, cli, model, gpu, command):
        result = cli(command, model(quantization_config=AWQ))
        assert_one_line(result, "is quantized with awq")
        assert "--unquantized" in result.err and not result.out

    def test_the_flag_lets_it_go_on(self, cli, model, gpu, monkeypatch):
        monkeypatch.setattr("fused_norm.cli.bench.compare", lambda workload, _: weights_of(workload.build("meta")[0]))
        folder = model(quantization_config=AWQ)
        heading = "inference, 4 x 512 tokens, bfloat16, UNQUANTIZED (not the checkpoint's awq weights), a GPU"
        assert cli("bench", folder, "--unquantized").out == f"{folder}: {heading}\n{{}}\n"

    def test_explain_marks_all_that_it_writes(self, cli, model, block, tmp_path):
        stored, page = tmp_path / "r.json", tmp_path / "r.html"
        result = cli("explain", model(quantization_config=AWQ), "--json", stored, "--html", page)
        assert result.status == 0 and result.err.count("\n") == 1 and "is quantized with awq" in result.err
        for text in result.out.splitlines()[0], json.loads(stored.read_text())["weights"], page.read_text():
            assert "UNQUANTIZED" in text
        assert Report.from_json(stored.read_text()).sites

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            (dict(quantization_config={"load_in_4bit": True}), "quantized with bitsandbytes"),
            (dict(model_type="llava", text_config=LLAMA | {"quantization_config": AWQ}), "quantized with awq"),
            (dict(vision_config={"quantization_config": saved(INT8())}), "the vision_config.quantization_config of"),
            (dict(quantization_config="int8"), "must be a JSON object, not 'int8'"),
            (dict(quantization_config=[]), "must be a JSON object, not []"),
            (dict(quantization_config={"bits": 4}), "names no quant_method"),
            (dict(quantization_config={"quant_method": ["torchao"]}), "names no quant_method"),
            (dict(quantization_config={"quant_method": "torchao", "quant_type": "int8"}), "no torchao quant_type"),
            (dict(quantization_config=saved(INT8(), modules_to_not_convert="lm_head")), "must be a list of names"),
        ],
    )
    def test_the_line_names_the_cause(self, cli, model, gpu, fields, text):
        assert_one_line(cli("bench", model(**fields)), text)

    @pytest.mark.parametrize("empty", [None, {}])
    def test_an_empty_one_is_none(self, model, empty):
        assert workload(model(quantization_config=empty)).describe("sm_90").endswith("bfloat16, sm_90")
