"""How the command reads a model's config."""

import json

import pytest
from cli_cases import LLAMA, assert_one_line, workload

from fused_norm.cli.errors import CommandError
from fused_norm.cli.models import load_config


def test_a_models_own_code_is_never_run(cli, model, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    assert_one_line(cli("explain", model(model_type="custom", auto_map=auto_map)), "never run")
    assert_one_line(cli("explain", model(architectures=["Model"], auto_map=auto_map)), "never run")
    folder = model(auto_map=auto_map, architectures=None, attn_implementation="somebody/kernel")
    built, _ = workload(folder).build("meta")
    assert (type(built).__name__, built.config._attn_implementation) == ("LlamaModel", "sdpa")
    assert not (tmp_path / "ran").exists()


class TestConfig:
    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
    def test_as_windows_saves_it(self, model, tmp_path, encoding):
        labels = {"id2label": {"0": "café"}}
        expected, (path,), _ = load_config(model(**labels))
        path.write_text(json.dumps(LLAMA | labels, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
        assert load_config(str(tmp_path))[0] == expected

    def test_transformers_still_interprets_the_fields(self, model):
        fields = dict(model_type="mistral", layer_types=["full_attention"], limit={"__float__": "Infinity"})
        config, *_ = load_config(model(**fields))
        assert (type(config).__name__, config.limit) == ("MinistralConfig", float("inf"))

    def test_one_for_this_release_of_transformers(self, cli, model, tmp_path):
        (newer := tmp_path / "config.4.0.0.json").write_text(json.dumps(LLAMA | {"vocab_size": 7}))
        folder = model(configuration_files=[newer.name])
        assert load_config(folder)[0].vocab_size == 7
        assert_one_line(cli("explain", folder, "--json", newer), "would overwrite")

    def test_digits_that_are_text_and_sizes_that_are_not_layers(self, model):
        fields = dict(label2id={"n_0": "0", "layers": 5000}, id2label={"0": "0"}, version="1.0", model_size="7")
        config, *_ = load_config(model(**fields, vocab_size_per_layer=5000, block_size=4096, num_hidden_layers=1000))
        assert config.num_hidden_layers == 1000

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            (dict(num_hidden_layers=1001), "1,001 layers (num_hidden_layers)"),
            (dict(model_type="qwen3", num_hidden_layers=10**12), "(num_hidden_layers)"),
            (dict(model_type="gpt2", n_layer=100_000), "100,000 layers (n_layer)"),
            (dict(model_type="t5", num_decoder_layers=100_000), "(num_decoder_layers)"),
            (dict(model_type="albert", inner_group_num=100_000), "(inner_group_num)"),
            (dict(model_type="gemma3", text_config={"num_hidden_layers": 100_000}), "(text_config.num_hidden_layers)"),
            (dict(model_type="llava", vision_config={"depths": [2, 100_000]}), "(vision_config.depths[1])"),
            (dict(model_type="funnel", block_sizes=[600, 600, 600]), "1,800 layers"),
        ],
    )
    def test_too_many_layers(self, tmp_path, fields, text):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | fields))
        with pytest.raises(CommandError, match="the limit is 1,000") as error:
            load_config(str(tmp_path))
        assert text in str(error.value)
