"""The plugin against vLLM's own IR, compiler and cache keys, which `make test-libraries` unpacks from the wheel."""

import ast
import importlib.metadata
import inspect
import json
import os
import re
import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from helpers import DEVICE, HAS_GPU, examples_in, kernels_run_by, run_python
from torch.fx.experimental.proxy_tensor import make_fx

import fused_norm
from fused_norm import fingerprint
from fused_norm.eager import vllm_plugin
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.building import Kernel
from fused_norm.ops.rows import rows as rows_op
from fused_norm.passes import failed_builds
from fused_norm.tuning.table import Entry, Table

ir = pytest.importorskip("vllm.ir")
IS_INSTALLED = any(importlib.metadata.distributions(name="fused-norm"))
OPS = pytest.mark.parametrize("op", [ir.ops.rms_norm, ir.ops.fused_add_rms_norm], ids=lambda op: op.name)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    vllm_plugin.register()
    for op in ir.ops.rms_norm, ir.ops.fused_add_rms_norm:
        assert op.impls["fused_norm"].supported == (torch.version.cuda is not None)
        monkeypatch.setattr(op.impls["fused_norm"], "supported", True)
    with fused_norm.config.patch(emulate="sm_90"):
        yield


def inputs_of(op, tokens=9, width=512, dtype=torch.bfloat16):
    return op.generate_inputs(num_tokens=tokens, hidden_size=width, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(1, 128), (0, 64), (33, 4096), (300, 5120), (7, 769)])
@pytest.mark.parametrize("weighted", [True, False])
@OPS
def test_within_vllms_tolerances(op, weighted, tokens, width, dtype):
    *rows, weight, epsilon = inputs_of(op, tokens, width, dtype)
    args = *rows, weight if weighted else None, epsilon
    with op.set_priority(["fused_norm", "native"]):
        assert op.dispatch(*args).provider == "fused_norm"
        torch.testing.assert_close(op(*args), op.impls["native"].impl_fn(*args), **op.get_tolerance(dtype))


@OPS
def test_what_the_kernel_lacks_goes_to_the_next_provider(op):
    *rows, weight, epsilon = inputs_of(op)
    with op.set_priority(["fused_norm", "native"]):
        assert op.dispatch(*rows, weight, epsilon, 128).provider == "native"
        assert op.dispatch(*(each.double() for each in rows), weight, epsilon).provider == "native"
        assert op.dispatch(*(each[:, ::2] for each in rows), weight[:256], epsilon).provider == "native"
        assert op.dispatch(*(each[:, :256] for each in rows), weight[:256], epsilon).provider == "fused_norm"


@OPS
def test_traced_as_vllm_lowers_it_it_is_one_launch_under_stock_inductor(op):
    *tensors, epsilon = inputs_of(op)
    traced = make_fx(lambda *args: op.impls["fused_norm"].func_impl_fn(*args, epsilon, None), tracing_mode="fake")(
        *tensors
    )
    assert [node.target for node in traced.graph.nodes if isinstance(node.target, torch._ops.OpOverload)] == [rows_op]
    compiled = torch.compile(traced)
    expected = op.impls["native"].impl_fn(*tensors, epsilon)
    torch.testing.assert_close(compiled(*tensors), expected, **op.get_tolerance(torch.bfloat16))
    if HAS_GPU:
        assert [name[:14] for name in kernels_run_by(lambda: compiled(*tensors))] == ["fused_norm_row"]


@pytest.mark.parametrize("mark", ["mark_dynamic", "mark_unbacked"])
@OPS
def test_dynamo_traces_vllms_dispatch(op, mark):
    """As in compile modes 1 and 2."""
    graphs = []
    *rows, weight, epsilon = inputs_of(op)

    def layer(x):
        return op(x, *(2 * x for _ in rows[1:]), weight, epsilon)

    getattr(torch._dynamo.decorators, mark)(rows[0], 0)
    with op.set_priority(["fused_norm", "native"]), ir.enable_torch_wrap(False):
        compiled = torch.compile(layer, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)
        torch.testing.assert_close(compiled(rows[0]), layer(rows[0]), **op.get_tolerance(torch.bfloat16))
    assert len(graphs[0].graph.find_nodes(op="call_function", target=rows_op)) == 1


def cache_key(**compilation):
    """What of vLLM's key can depend on us: its own config, and Inductor's."""
    from vllm.compilation.compiler_interface import get_inductor_factors
    from vllm.config import CompilationConfig
    from vllm.config.utils import hash_factors

    factors = {"config": CompilationConfig(**compilation).compile_factors(), "compiler": get_inductor_factors()}
    return hash_factors(factors)


@pytest.mark.parametrize(
    ("flag", "compilation"),
    [
        (True, {}),
        (False, {"inductor_compile_config": {"fused_norm": True}}),
        (False, {"backend": "fused_norm"}),
        (False, {"backend": "fused_norm.fused_norm_backend"}),
    ],
    ids=["flag", "option", "name", "path"],
)
def test_vllms_cache_key_follows_what_our_passes_decide_by(flag, compilation, monkeypatch):
    keys = [cache_key()]
    with torch._inductor.config.patch(fused_norm=flag):
        keys.append(cache_key(**compilation))
        with fused_norm.config.patch(dump_dir="elsewhere"):
            assert cache_key(**compilation) == keys[-1]
        with fused_norm.config.patch(batch_invariant=True):
            keys.append(cache_key(**compilation))
        Table("card").add(Entry("site", 1, None, None, 1.0))
        keys.append(cache_key(**compilation))
        monkeypatch.setattr(fingerprint, "of_source", lambda: "the next release")
        keys.append(cache_key(**compilation))
    assert len(set(keys)) == len(keys)
    assert cache_key() == keys[0]


@mock.patch.dict(os.environ)
def test_after_a_failed_build_vllm_stores_no_graph_and_compiles_as_before():
    from vllm import envs
    from vllm.compilation.compiler_interface import is_compile_cache_enabled

    def compile_graph():
        states.append((is_compile_cache_enabled({}), envs.VLLM_USE_AOT_COMPILE))
        failed_builds.order([Kernel("no.Such", (), CHIPS["sm_90"])])

    states = []
    failed_builds.retrying(compile_graph, cores=1)
    assert states == [(True, True), (False, True)]


def test_unused_we_leave_vllms_cache_key_as_it_was():
    code = f"""\n{textwrap.indent(inspect.getsource(cache_key), " " * 8)}
        before = cache_key()
        from fused_norm.eager.vllm_plugin import register
        register(), register()
        print(cache_key() == before)
    """
    assert run_python(code)[0].endswith("True")


@pytest.mark.skipif(not IS_INSTALLED, reason="the package is not installed")
def test_vllm_finds_the_entry_point():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="fused_norm")
    assert entry.load() is vllm_plugin.register


def test_a_release_that_hashes_its_own_config_keys_its_cache_by_us_too(monkeypatch):
    class CompilationConfig(SimpleNamespace):
        def compute_hash(self):
            return "theirs"

    monkeypatch.setattr("vllm.config.CompilationConfig", CompilationConfig)
    vllm_plugin._join_cache_key()
    off, on = (CompilationConfig(backend="", inductor_compile_config={"fused_norm": each}) for each in (False, True))
    assert (off.compute_hash(), on.compute_hash()) == ("theirs", "theirs" + fingerprint.of_compiles())


@pytest.mark.parametrize(
    ("flag", "compilation", "hides_norms"),
    [
        (False, {}, True),
        (True, {}, False),
        (False, {"inductor_compile_config": {"fused_norm": True}}, False),
        (True, {"inductor_compile_config": {"fused_norm": False}}, True),
        (True, {"ir_enable_torch_wrap": True}, True),
        (True, {"custom_ops": ["+quant_fp8"]}, True),  # which turns on its fusion of a norm with a quantizer
    ],
)
def test_vllm_shows_its_norms_only_to_our_passes(flag, compilation, hides_norms):
    from vllm.config import CompilationConfig, DeviceConfig, VllmConfig

    with torch._inductor.config.patch(fused_norm=flag):
        config = VllmConfig(compilation_config=CompilationConfig(**compilation), device_config=DeviceConfig("cpu"))
    assert config.compilation_config.ir_enable_torch_wrap == hides_norms


@pytest.mark.skipif(not IS_INSTALLED, reason="the package is not installed")
def test_the_guides_setting_fuses_the_chains_under_vllms_compiler(tmp_path):
    (example,) = (each for each in examples_in("docs/guides/deployment.md") if "compilation_config" in each)
    setting = ast.literal_eval(re.search(r"compilation_config=(.*)\)", example)[1])
    sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=4, num_hidden_layers=2, vocab_size=512)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(tmp_path)
    code = f"import vllm_on_cpu; vllm_on_cpu.run({str(tmp_path)!r}, {setting})"
    printed = run_python(code, VLLM_CACHE_ROOT=tmp_path, VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")[0]
    result = json.loads(printed.splitlines()[-1])
    assert len(result["absorbed"]) == 5
    assert result["absorbed"]["layers.1.post_attention_layernorm"] == ["activation", "add", "gemm", "next_gemm"]
    assert all(error < 0.02 for error in result["errors"])
