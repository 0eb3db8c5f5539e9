"""The `fused-norm` command. Models are folders with a config and nothing else."""

import importlib.metadata
import json
import logging
import sys
import tomllib
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import HAS_GPU, ROOT, block_inputs, interpreting_backend, mlp_block, run_python

import fused_norm
from fused_norm import Report, compat
from fused_norm.cli import bench, build_pool, doctor, precompile, timing, tune
from fused_norm.cli.errors import CommandError
from fused_norm.cli.main import main
from fused_norm.cli.models import load_config
from fused_norm.cli.progress import progress
from fused_norm.cli.workload import Workload
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import from_nodes
from fused_norm.ops.target import Target
from fused_norm.passes import lowering
from fused_norm.tuning import spaces, stock
from fused_norm.tuning.table import Table

LLAMA = dict(model_type="llama", architectures=["LlamaForCausalLM"], num_hidden_layers=1, vocab_size=128)
LLAMA |= dict(hidden_size=128, intermediate_size=256, num_attention_heads=2, max_position_embeddings=600)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def model(tmp_path):
    def with_config(**fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
        return str(tmp_path)

    return with_config


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


def workload(folder, batch=2, tokens=8, training=False):
    flags = SimpleNamespace(model=folder, batch=batch, tokens=tokens, dtype="bfloat16", training=training)
    return Workload.from_arguments(flags)


def assert_one_line(result, text):
    assert result.status and result.err.startswith("fused-norm: ") and result.err.count("\n") == 1
    assert text in result.err


class TestExplain:
    def test_it_prints_and_writes_one_report(self, cli, model, tmp_path):
        result = cli(
            "explain", model(), "--chip", "sm_90", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html"
        )
        report = Report.from_json((tmp_path / "r.json").read_text())
        assert result.status == 0
        assert result.out == f"{tmp_path}: inference, 4 x 512 tokens, bfloat16, sm_90\n{report}\n"
        assert [site.fused for site in report.sites] == [True] * 3
        assert "<h2>model.layers.0.post_attention_layernorm</h2>" in (tmp_path / "r.html").read_text()

    def test_the_flags_reach_the_graph(self, cli, model, tmp_path):
        flags = "--training", "--dtype=float32", "--batch=3", "--tokens=7", "--chip=sm_90", "--html"
        assert "+backward" in cli("explain", model(), *flags, tmp_path / "r.html").out
        assert ">3\N{MULTIPLICATION SIGN}7\N{MULTIPLICATION SIGN}128<" in (page := (tmp_path / "r.html").read_text())
        assert "bf16" not in page and "fused GEMM" not in page

    def test_the_chip_reaches_the_rules(self, cli, model, block):
        assert "not known to be faster on sm_100" in cli("explain", model(), "--chip", "sm_100").out

    def test_an_encoder_with_a_decoder(self, cli, tmp_path):
        config = dict(
            model_type="t5",
            d_model=64,
            d_ff=128,
            num_layers=1,
            num_heads=1,
            quantization_config={"quant_method": "fp8"},
        )
        (tmp_path / "config.json").write_text(json.dumps(config))
        result = cli("explain", tmp_path, "--tokens", 8)
        assert "decoder.final_layer_norm" in result.out
        assert f"fused-norm: warning: the quantization_config of {tmp_path} is ignored\n" in result.err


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
            (dict(model_type="vit", architectures=None), "takes pixel_values"),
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


def test_a_models_own_code_is_never_run(cli, model, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    assert_one_line(cli("explain", model(model_type="custom", auto_map=auto_map)), "never run")
    assert_one_line(cli("explain", model(architectures=["Model"], auto_map=auto_map)), "never run")
    folder = model(auto_map=auto_map, architectures=None, attn_implementation="somebody/kernel")
    built, _ = workload(folder).build("meta")
    assert (type(built).__name__, built.config._attn_implementation) == ("LlamaModel", "sdpa")
    assert not (tmp_path / "ran").exists()


class Block(torch.nn.Module):
    """Far quicker to trace than a decoder."""

    def __init__(self):
        super().__init__()
        _, w_out, _, *others = block_inputs(1, depth=128, hidden=128)
        self.table, self.weights = torch.nn.Embedding(128, 128), torch.nn.ParameterList([w_out, *others])

    def forward(self, input_ids):
        x, (w_out, *others) = self.table(input_ids), self.weights
        return (mlp_block(x, w_out, x, *others)[0] @ w_out,)


@pytest.fixture
def block(monkeypatch):
    monkeypatch.setattr("fused_norm.cli.workload.build_model", lambda config, dtype, device: Block().to(device, dtype))


class TestConfig:
    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
    def test_as_windows_saves_it(self, model, tmp_path, encoding):
        labels = {"id2label": {"0": "café"}}
        expected, (path,) = load_config(model(**labels))
        path.write_text(json.dumps(LLAMA | labels, indent=1, ensure_ascii=False), encoding=encoding, newline="\r\n")
        assert load_config(str(tmp_path))[0] == expected

    def test_transformers_still_interprets_the_fields(self, model):
        fields = dict(model_type="mistral", layer_types=["full_attention"], limit={"__float__": "Infinity"})
        config, _ = load_config(model(**fields))
        assert (type(config).__name__, config.limit) == ("MinistralConfig", float("inf"))

    def test_one_for_this_release_of_transformers(self, cli, model, tmp_path):
        (newer := tmp_path / "config.4.0.0.json").write_text(json.dumps(LLAMA | {"vocab_size": 7}))
        folder = model(configuration_files=[newer.name])
        assert load_config(folder)[0].vocab_size == 7
        assert_one_line(cli("explain", folder, "--json", newer), "would overwrite")

    def test_digits_that_are_text_and_sizes_that_are_not_layers(self, model):
        fields = dict(label2id={"n_0": "0", "layers": 5000}, id2label={"0": "0"}, version="1.0", model_size="7")
        config, _ = load_config(model(**fields, vocab_size_per_layer=5000, block_size=4096, num_hidden_layers=1000))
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


class TestDestinations:
    @pytest.fixture(autouse=True)
    def links(self, model, tmp_path, monkeypatch):
        model()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        (tmp_path / "here").symlink_to(".")
        (tmp_path / "soft").symlink_to("config.json")
        (tmp_path / "hard").hardlink_to("config.json")
        (tmp_path / "dangling").symlink_to("out")

    @pytest.mark.parametrize("flag", ["--json", "--html"])
    @pytest.mark.parametrize(
        ("name", "path"),
        [(".", "here/config.json"), (".", "soft"), ("config.json", "hard"), ("soft", "config.json"), ("~", "~/soft")],
    )
    def test_the_config_is_not_overwritten(self, cli, tmp_path, flag, name, path):
        assert_one_line(cli("explain", name, flag, path), "would overwrite the model's config")
        assert json.loads((tmp_path / "config.json").read_text()) == LLAMA

    def test_nor_is_one_from_the_hub(self, cli, tmp_path, monkeypatch):
        repository, commit = tmp_path / "models--some--model", "0" * 40
        for folder in "refs", f"snapshots/{commit}":
            (repository / folder).mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit / "config.json").symlink_to(tmp_path / "config.json")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        assert_one_line(cli("explain", "some/model", "--json", "config.json"), "would overwrite")

    @pytest.mark.parametrize("path", ["out", "here/out", "dangling", "~/out"])
    def test_the_two_are_not_one_file(self, cli, tmp_path, path):
        assert_one_line(cli("explain", ".", "--json", "out", "--html", path), "are the same file")
        assert not (tmp_path / "out").exists()

    def test_an_earlier_report_is_replaced(self, cli, block, tmp_path):
        (tmp_path / "out").write_text("earlier")
        assert cli("explain", "~", "--json=~/out").status == 0
        assert Report.from_json((tmp_path / "out").read_bytes()).sites


class TestControlCharacters:
    RAW, SPELT = "a\x1b[2J\x07\r\x9b\u202e\udcffé", r"a\x1b[2J\x07\r\x9b\u202e\udcffé"

    def assert_spelt(self, text):
        assert self.SPELT in text and text.replace("\n", "").isprintable()

    @pytest.fixture
    def folder(self, tmp_path):
        (folder := tmp_path / self.RAW).mkdir()
        (folder / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "fp8"}}))
        return folder

    def test_in_a_run(self, cli, block, folder):
        result = cli("explain", folder, "--html", folder / "page")
        for text in result.out, result.err, (folder / "page").read_text():
            self.assert_spelt(text)

    def test_in_errors(self, cli, folder):
        self.assert_spelt(cli("explain", folder / "absent").err)
        self.assert_spelt(cli("doctor", self.RAW).err)

    def test_in_what_libraries_say(self, cli, model, monkeypatch, caplog):
        def trace(*args):
            warnings.warn(self.RAW, stacklevel=1)
            logging.getLogger("library").warning("%s", self.RAW)
            raise CommandError("it failed") from ValueError(self.RAW)

        monkeypatch.setattr(Workload, "trace", trace)
        caplog.set_level(logging.DEBUG, "fused_norm.cli.main")
        self.assert_spelt(cli("explain", model()).err)
        warning, traceback = map(logging.Formatter().format, caplog.records)
        self.assert_spelt(warning)
        self.assert_spelt(traceback)

    def test_in_the_cache_folder(self, cli, model, folder, monkeypatch):
        monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(folder))
        monkeypatch.setattr(precompile, "kernels_of", lambda *args: [])
        self.assert_spelt(cli("precompile", model()).out)
        monkeypatch.setattr(doctor, "dsl_problem", lambda: "no trial is needed")
        self.assert_spelt(cli("doctor").out)
        monkeypatch.setattr(tune.flags, "require_gpu", lambda: "no GPU")
        monkeypatch.setattr(tune, "tune", lambda *args: Report())
        monkeypatch.setattr(tune.table, "folder", lambda: folder)
        self.assert_spelt(cli("tune", model()).out)

    def test_in_progress(self, capsys):
        with progress(1) as advance:
            advance(self.RAW)
        self.assert_spelt(capsys.readouterr().err)


class TestPrecompile:
    @pytest.mark.parametrize("training", [False, True])
    def test_it_finds_the_kernels_that_a_compile_launches(self, model, block, training):
        """Over two shapes, the second of which torch.compile takes as dynamic."""
        ops = torch.ops.fused_norm
        calls = {ops._gemm.default: lowering.GemmCall, ops._norm_backward.default: lowering.NormBackwardCall}
        job, graphs = workload(model(), training=training), []
        with fused_norm.config.patch(emulate="sm_90", force=True):
            found = precompile.kernels_of(job, "sm_90", dynamic=True)
            built, inputs = job.build("cpu")
            compiled = torch.compile(built, backend=interpreting_backend(graphs))
            for ids in inputs["input_ids"], inputs["input_ids"].repeat(2, 3):
                job.step(built, compiled, {"input_ids": ids})
        nodes = [node for graph in graphs for node in graph.nodes if node.target in calls]
        plans = [from_nodes(calls[node.target], node.args, node.kwargs).plan() for node in nodes]
        assert {kernel for plan in plans for kernel in plan.kernels(CHIPS["sm_90"])} <= set(found)
        assert len({node.target for node in nodes}) == 1 + training

    def test_it_fills_the_cache_once(self, cli, model, block, tmp_path, monkeypatch):
        monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(tmp_path / "cache"))
        arguments = "precompile", model(), "--dtype", "float32", "--tokens", 8, "--jobs", 2
        first = cli(*arguments)
        assert first.out.endswith("1 built, 0 already there\n") and "RowKernel built" in first.err
        assert len(list((tmp_path / "cache").glob("*.o"))) == 1
        assert cli(*arguments).out.endswith("0 built, 1 already there\n")

    def test_a_chip_that_needs_tuning_gets_every_candidate(self, model, block):
        found = precompile.kernels_of(workload(model(), training=True), "sm_80", dynamic=False)
        for name, space in (
            ("rows.kernel.RowKernel", spaces.row_configs),
            ("rows.backward.NormBackward", spaces.backward_configs),
        ):
            built = [kernel.parameters for kernel in found if kernel.class_name == name]
            assert len(built) > 1
            assert set(built) == {(spec, config) for spec, _ in built for config in space(spec, CHIPS["sm_80"])}

    def test_a_kernel_that_does_not_build(self):
        with pytest.raises(CommandError, match=r"1 of 1 kernels failed; a kernel could not be built \(AttributeError"):
            build_pool.build_all([Kernel("rows.kernel.Absent", (), CHIPS["sm_90"])])


class TestBench:
    @pytest.fixture
    def replays(self, monkeypatch):
        """Stands in for CUDA: a graph is its function, and the first one captured takes twice as long."""
        captured, replayed, compile = [], [], torch.compile

        def capture(fn, input_sets, calls):
            captured.append(fn)
            return (fn, calls), None

        def replay(graph):
            replayed.append(captured.index(graph[0]))
            return graph[1] * (2 - replayed[-1])

        def quick_compile(model, dynamic, options):
            return compile(
                model, dynamic=dynamic, backend=interpreting_backend([]) if options["fused_norm"] else "eager"
            )

        monkeypatch.setattr(torch, "compile", quick_compile)
        monkeypatch.setattr(timing, "_capture", capture)
        monkeypatch.setattr(timing, "_replay_milliseconds", replay)
        monkeypatch.setattr(timing, "peak_bytes", lambda fn: len(fn()) << 20)
        with fused_norm.config.patch(emulate="sm_90"):
            yield replayed

    @pytest.mark.parametrize(("training", "results"), [(False, 1), (True, 6)])
    def test_the_two_take_turns(self, model, block, replays, training, results):
        comparison = bench.compare(workload(model(), training=training), "cpu")
        assert {tuple(replays[at : at + 2]) for at in range(0, len(replays), 2)} == {(0, 1), (1, 0)}
        assert 0 < comparison.difference < 0.02
        lines = [" ".join(line.split()) for line in str(comparison).splitlines()]
        assert lines[0] == "fused-norm: 1 of 1 norms fused"
        assert lines[-3:-1] == [f"stock Inductor 2.000 ms {results} MiB", f"fused-norm 1.000 ms {results} MiB"]
        assert lines[-1].startswith("speed-up 2.000x")

    def test_weights_are_seeded(self, model):
        first, second = (workload(model()).build("cpu")[0].lm_head.weight for _ in range(2))
        assert first.std() > 0 and torch.equal(first, second)

    def test_out_of_memory(self, model, monkeypatch):
        def too_large(*args):
            raise torch.OutOfMemoryError

        monkeypatch.setattr("fused_norm.cli.workload.build_model", too_large)
        with pytest.raises(CommandError, match="lower --batch"):
            bench.compare(workload(model()), "cpu")


class TestDoctor:
    def test_without_a_gpu_it_still_builds(self, cli, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        result = cli("doctor")
        assert_one_line(result, "these checks failed: GPU\n")
        assert result.out.splitlines()[-1].split()[:3] == ["ok", "trial", "build"]

    def test_a_broken_dsl(self, cli, monkeypatch):
        monkeypatch.setitem(sys.modules, "cutlass", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        result = cli("doctor")
        assert "reinstall nvidia-cutlass-dsl" in result.out and "trial" not in result.out

    def test_its_versions_are_the_projects(self):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        declared = {each.split(";")[0] for each in project["dependencies"] + project["optional-dependencies"]["cli"]}
        ranges = (f"{name}>={low}" + (f",<{high}" if high else "") for name, (low, high) in doctor.VERSIONS.items())
        assert set(ranges) <= declared

    @pytest.mark.parametrize(
        ("name", "version", "state"),
        [("torch", "2.9.1+cu128", "FAIL"), ("torch", "2.11.0a0+git1", "ok"), ("nvidia-cutlass-dsl", "5.0.0", "FAIL"), ("transformers", "4.57.1", "note")],
    )  # fmt: skip
    def test_packages(self, monkeypatch, name, version, state):
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
        finding = doctor.check_package(name)
        assert (finding.state, "pip install" in finding.text) == (state, state != "ok")

    @pytest.mark.parametrize(("dsl", "driver", "state"), [("13.1", "12.8", "FAIL"), ("12.9", "12.4", "ok"), ("12.9", "13.0", "ok")])  # fmt: skip
    def test_the_dsl_against_the_driver(self, dsl, driver, state):
        assert doctor.check_dsl_cuda(dsl, driver).state == state

    @pytest.mark.parametrize(
        ("built_for", "driver", "chip", "text"),
        [
            (None, "13.0", None, "install a CUDA build"),
            ("13.0", None, None, "no NVIDIA driver"),
            ("13.0", "12.4", None, "the driver is for 12.4"),
            ("12.8", "13.0", None, "CUDA_VISIBLE_DEVICES"),
            ("12.8", "13.0", (7, 0), "is sm_70 and keeps Inductor's code"),
            ("12.8", "13.0", (9, 0), "card, sm_90"),
        ],
    )
    def test_gpus(self, monkeypatch, built_for, driver, chip, text):
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: chip is not None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: chip)
        finding = doctor.check_gpu(driver)
        assert text in finding.text and (finding.state == "ok") == (chip == (9, 0))

    @pytest.mark.parametrize(("emulate", "state", "text"), [("sm_80", "ok", "agrees"), (None, "FAIL", "on CPU")])
    def test_the_trial_run(self, monkeypatch, emulate, state, text):
        monkeypatch.setattr(fused_norm, "fused_norm_backend", interpreting_backend([]))
        with fused_norm.config.patch(emulate=emulate):
            finding = doctor.check_run("cpu")
        assert finding.state == state and text in finding.text


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
@pytest.mark.parametrize("flags", [[], ["--training"], ["--tokens", "1"]])
def test_on_a_gpu_bench_builds_nothing_after_precompile(cli, model, flags):
    from fused_norm.kernels.cache import counters

    assert cli("doctor").status == 0
    assert cli("precompile", model(), *flags).status == 0
    compiled, result = counters.compiled, cli("bench", model(), *flags)
    assert result.status == 0, result.err
    assert "3 of 3 norms fused" in result.out and counters.compiled == compiled


def test_tune_refuses_to_measure_what_it_cannot_store(model, monkeypatch):
    job, target = workload(model()), Target(CHIPS["sm_80"], torch.device("cpu"))
    (path := Table(target.gpu).path).parent.mkdir()
    path.write_text("{")
    with fused_norm.config.patch(emulate="sm_80"), pytest.raises(CommandError, match=r"\.json: remove it"):
        tune.tune(job, "cpu")
    monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(path / "cache"))
    with pytest.raises(CommandError, match="set FUSED_NORM_CACHE_DIR"):
        tune.tune(job, "cpu")


def test_tune_shows_its_progress_and_fills_the_table(cli, model, monkeypatch, tmp_path):
    if not HAS_GPU:
        monkeypatch.setattr(tune.flags, "require_gpu", lambda: "no GPU")
        monkeypatch.setattr(tune, "tune", lambda workload, _, own=tune.tune: own(workload, "cpu"))
        monkeypatch.setattr(compat, "microseconds", lambda *_: 5.0)
        monkeypatch.setattr(stock, "microseconds", lambda *_: 20.0)
    with fused_norm.config.patch(emulate="sm_90"):
        result = cli("tune", model(), "--batch", "2", "--tokens", "4")
    assert result.status == 0, result.err
    assert "site 2: " in result.err and "3 of 3 norms fused" in result.out
    (path,) = (tmp_path / "tuning").glob("*.json")
    assert len(json.loads(path.read_text())["entries"]) >= 2
