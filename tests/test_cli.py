"""The `fused-norm` command. Models are folders with a config and nothing else."""

import importlib.metadata
import json
import sys
import tomllib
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
    return Workload(folder, load_config(folder), batch, tokens, "bfloat16", training)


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
        assert [site.fused for site in report.sites] == [False, True, True]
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
            (dict(hidden_size="wide"), "cannot read the config"),
            (dict(hidden_act="unheard of"), "cannot build"),
            (dict(model_type="vit", architectures=None), "takes pixel_values"),
        ],
    )
    def test_in_the_config(self, cli, model, fields, text):
        assert_one_line(cli("explain", model(**fields)), text)

    def test_a_config_that_is_not_json(self, cli, tmp_path):
        (tmp_path / "config.json").write_text("{")
        assert_one_line(cli("explain", tmp_path), "JSON")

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
    folder = model(auto_map=auto_map, architectures=["pipeline"], attn_implementation="somebody/kernel")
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


class TestPrecompile:
    @pytest.mark.parametrize("training", [False, True])
    def test_it_finds_the_kernels_that_a_compile_launches(self, model, block, training):
        """Over two shapes, the second of which torch.compile takes as dynamic."""
        ops = torch.ops.fused_norm
        calls = {ops._gemm_norm.default: lowering.GemmNormCall, ops._norm_gemm.default: lowering.NormGemmCall}
        calls[ops._norm_backward.default] = lowering.NormBackwardCall
        calls[ops._activation_gradient.default] = lowering.ActivationGradientCall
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
        assert len({node.target for node in nodes}) == (4 if training else 2)

    def test_it_fills_the_cache_once(self, cli, model, block, tmp_path, monkeypatch):
        monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(tmp_path / "cache"))
        arguments = "precompile", model(), "--dtype", "float32", "--tokens", 8, "--jobs", 2
        first = cli(*arguments)
        assert first.out.endswith("1 built, 0 already there\n") and "RowNorm built" in first.err
        assert len(list((tmp_path / "cache").glob("*.o"))) == 1
        assert cli(*arguments).out.endswith("0 built, 1 already there\n")

    def test_a_chip_that_needs_tuning_gets_every_candidate(self, model, block):
        found = precompile.kernels_of(workload(model(), training=True), "sm_80", dynamic=False)
        for name, space in (
            ("row_norm.RowNorm", spaces.row_configs),
            ("norm_backward.NormBackward", spaces.backward_configs),
        ):
            built = [kernel.parameters for kernel in found if kernel.class_name == name]
            assert len(built) > 1
            assert set(built) == {(spec, config) for spec, _ in built for config in space(spec, CHIPS["sm_80"])}

    def test_a_kernel_that_does_not_build(self):
        with pytest.raises(CommandError, match="1 of 1 kernels failed; the CuTe DSL cannot build"):
            build_pool.build_all([Kernel("row_norm.Absent", (), CHIPS["sm_90"])])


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
    assert "2 of 3 norms fused" in result.out and counters.compiled == compiled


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
    assert "site 2: " in result.err and "2 of 3 norms fused" in result.out
    (path,) = (tmp_path / "tuning").glob("*.json")
    assert len(json.loads(path.read_text())["entries"]) >= 2
