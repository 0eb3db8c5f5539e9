"""What only a GPU can show of the backend."""

import pytest
import torch
import transformers
from helpers import add_rms, assert_contract, in_float64, kernels_run_by, row_inputs, run_python, tokens
from torch._dynamo.utils import counters

import fused_norm


def test_every_norm_of_smollm2_runs_our_kernel():
    config = transformers.LlamaConfig(
        hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3,
        vocab_size=1024, rms_norm_eps=1e-5, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # The rows are a multiple of 8, since Inductor pads others whenever it times that as faster.
    compiled, ids = torch.compile(model, backend="fused_norm"), tokens(2, 52, device="cuda")
    with fused_norm.config.patch(gemm_norm=False, next_gemm=False), fused_norm.record() as report:
        logits = compiled(ids).logits
        names = kernels_run_by(lambda: compiled(ids))
    assert_contract(logits, model(ids).logits, in_float64(model)(ids).logits)
    assert sum("add" in site.absorbed for site in report.sites) == 60
    assert sum(name.startswith("fused_norm_row") for name in names) == 61
    assert not any(name.startswith(("triton_red", "triton_per")) and "rsqrt" in name for name in names)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductors_cuda_graphs_capture_the_kernel(dynamic):
    skips = counters["inductor"]["cudagraph_skips"]
    compiled = torch.compile(add_rms, backend="fused_norm", mode="reduce-overhead", dynamic=dynamic)
    for _ in range(4):
        args = row_inputs(8, 4096, device="cuda")
        assert_contract(compiled(*args), add_rms(*args), add_rms(*in_float64(args)))
    with torch.profiler.profile() as profile:
        compiled(*args)
        torch.cuda.synchronize()
    names = " ".join(event.name for event in profile.events())
    assert "cudaGraphLaunch" in names and "fused_norm_row" in names
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_a_parameter_that_moves_off_alignment():
    norm = torch.nn.RMSNorm(256, device="cuda", dtype=torch.bfloat16)
    x = row_inputs(8, 256, device="cuda")[0]
    compiled = torch.compile(norm, backend="fused_norm")
    compiled(x)
    norm.weight.data = torch.randn(257, device="cuda", dtype=torch.bfloat16)[1:]
    assert_contract(compiled(x), norm(x), in_float64(norm)(x.double()))
    assert any(name.startswith("fused_norm_row") for name in kernels_run_by(lambda: compiled(x)))


def test_explain_takes_a_model_on_the_gpu():
    assert fused_norm.explain(add_rms, *row_inputs(8, 256, device="cuda")).sites[0].absorbed == {"add"}


def test_a_second_process_compiles_nothing(tmp_path):
    code = """
        from helpers import *
        from fused_norm.kernels.cache import counters
        run = checked(add_rms, *row_inputs(8, 512, device="cuda"), runner=compile_and_run)
        print(counters.compiled, counters.loaded, run.count("add"), torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    """
    caches = {"FUSED_NORM_CACHE_DIR": tmp_path / "kernels", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    assert [run_python(code, **caches)[0] for _ in range(2)] == ["1 1 1 0", "0 1 1 1"]


def test_a_process_may_fork_after_the_import():
    code = """
        import os, torch, fused_norm
        if os.fork() == 0:
            print(torch.ones(1, device="cuda").item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code)[0] == "1.0"
