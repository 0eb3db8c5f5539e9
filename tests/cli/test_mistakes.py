"""A mistake gets one line that names it."""

import sys

import pytest
import torch
from cli_cases import assert_one_line
from helpers import run_python


class TestMistakes:
    @pytest.mark.parametrize(
        ("arguments", "text"),
        [
            ("", "COMMAND"),
            ("explian", "invalid choice"),
            ("explain", "MODEL"),
            ("explain {} --batch 0", "whole number"),
            ("explain {} --chip h100", "sm_90"),
            ("explain {} --tok 8", "unrecognized"),
            ("explain {} --tokens 601", "600 positions"),
            ("explain {} --cache 600", "--tokens 1 after --cache 600 is more than the model's 600 positions"),
            ("explain {} --cache 8 --training", "--cache goes with neither"),
            ("explain {} --autocast --dtype float32", "--autocast needs"),
            ("explain {} --size 8", "--size does not apply to LlamaForCausalLM"),
            ("explain {} --html {}", "it is a folder"),
            ("explain {} --json {}/absent/r.json", "there is no folder"),
            ("explain {}/absent", "there is no folder"),
            ("explain {}/..", "no config.json"),
            ("explain nobody/nothing", "check the name"),
        ],
    )
    def test_in_the_arguments(self, cli, model, arguments, text):
        assert_one_line(cli(*arguments.replace("{}", model()).split()), text)

    @pytest.mark.parametrize(
        ("fields", "text"),
        [
            (dict(model_type="llama99"), "no model type 'llama99'"),
            (dict(model_type=None), "has no model_type"),
            (dict(model_type=["llama"]), "no model type ['llama']"),
            (dict(architectures=["LamaForCausalLM"]), "no architecture 'LamaForCausalLM'"),
            (dict(architectures=["pipeline"]), "no architecture 'pipeline'"),
            (dict(architectures="LlamaModel"), "must be a list"),
            (dict(hidden_size="wide"), "'hidden_size' expected int"),
            (dict(hidden_size=129), "not a multiple of the number of attention heads"),
            (dict(hidden_size="128"), 'hidden_size as the text "128"'),
            (dict(num_hidden_layers="100,000"), 'num_hidden_layers as the text "100,000"'),
            (dict(rope_theta="1e4"), 'rope_theta as the text "1e4"'),
            (dict(rope_scaling={"rope_type": "linear", "factor": "2.0"}), 'rope_scaling.factor as the text "2.0"'),
            (dict(model_type="gpt2", n_embd="64"), 'n_embd as the text "64"'),
            (dict(model_type="jamba", mamba_dt_rank="8"), 'mamba_dt_rank as the text "8"'),
            (dict(model_type="exaone4", sliding_window_pattern="4"), 'sliding_window_pattern as the text "4"'),
            (dict(text_config={"head_dim": "64"}), 'text_config.head_dim as the text "64"'),
            (dict(hidden_act="unheard of"), "cannot build"),
            (dict(model_type="patchtst", architectures=None), "cannot make up the past_values"),
        ],
    )
    def test_in_the_config(self, cli, model, fields, text):
        assert_one_line(cli("explain", model(**fields)), text)

    @pytest.mark.parametrize(("text", "cause"), [("{\n,", "line 2 column 1"), ("[]", "not a JSON object")])
    def test_a_config_that_is_not_json(self, cli, tmp_path, text, cause):
        (tmp_path / "config.json").write_text(text)
        assert_one_line(cli("explain", tmp_path), cause)

    def test_without_transformers(self, cli, model, monkeypatch):
        monkeypatch.setitem(sys.modules, "transformers", None)
        assert_one_line(cli("explain", model()), "pip install 'transformers")

    def test_bench_without_a_gpu(self, cli, model, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert_one_line(cli("bench", model()), "needs an NVIDIA GPU")

    def test_a_cache_that_cannot_be_written(self, cli, model, monkeypatch):
        monkeypatch.setenv("FUSED_NORM_CACHE_DIR", f"{model()}/config.json/cache")
        assert_one_line(cli("precompile", model()), "set FUSED_NORM_CACHE_DIR")

    def test_a_torch_that_does_not_import(self):
        code = "import sys, _fused_norm_script as script; sys.modules['torch'] = None; print(script.main())"
        status, message = run_python(code)
        assert status == "1" and message.count("\n") == 1 and "install torch 2.11 or later" in message
