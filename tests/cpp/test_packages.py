"""AOTInductor and `cpp_wrapper` with our kernels. Without a GPU they build and link, and launch into a stand-in."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from decoders import interleaved, language_model, merged_block, merged_inputs, steps
from helpers import (
    DEVICE,
    HAS_GPU,
    ROOT,
    add_rms,
    assert_contract,
    block_inputs,
    compile_and_run,
    in_float64,
    mlp_block,
    row_inputs,
    save_a_tiny_model,
    tokens,
)
from torch._inductor import codecache, compile_fx, graph
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu
from training_cases import checked

import fused_norm
from fused_norm.passes import launch, targets

pytestmark = pytest.mark.slow
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
RUN = """
import sys, torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package(sys.argv[1] + "/model.pt2")
torch.save([model(*inputs) for inputs in torch.load(sys.argv[1] + "/inputs.pt")], sys.argv[1] + "/outputs.pt")
assert not {"fused_norm", "cutlass"} & set(sys.modules)
"""


class Block(torch.nn.Module):
    def __init__(self, fn, *weights):
        super().__init__()
        self.fn, self.weights = fn, torch.nn.ParameterList(weights)

    def forward(self, a, residual):
        first, *others = self.weights
        return self.fn(a, first, residual, *others)


def packaged(model, inputs, dynamic_shapes, folder):
    options = {"fused_norm": True, "aot_inductor.precompile_headers": False}
    with fused_norm.record() as report:
        program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / "model.pt2"), inductor_configs=options
        )
    return report.sites


def run_apart(folder, input_sets, **env):
    torch.save(input_sets, folder / "inputs.pt")
    return subprocess.run([sys.executable, "-c", RUN, folder], env=os.environ | env, text=True, capture_output=True)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def block_and_inputs(row_counts, **sizes):
    (_, first, _, *others), inputs = block_inputs(1, **sizes), (block_inputs(rows, **sizes) for rows in row_counts)
    return Block(mlp_block, first, *others), [(a, residual) for a, _, residual, *_ in inputs]


@pytest.mark.skipif(bool(torch.version.cuda), reason="it stands in for the CUDA runtime")
def test_a_package_launches_our_kernels_by_itself_and_refuses_another_chip(monkeypatch, tmp_path):
    def for_hopper(launcher, arguments, render=launch.render):
        return render(launch.Launcher(launcher.make, (launcher.arguments[0], "sm_90")), arguments)

    monkeypatch.setattr(launch, "render", for_hopper)
    monkeypatch.setattr(targets, "wants_cpp", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    (model, input_sets), rows = block_and_inputs([8, 3]), torch.export.Dim("rows", max=16)
    with fused_norm.config.patch(emulate="sm_90"):
        (site,) = packaged(model, input_sets[0], [{0: rows}] * 2, tmp_path)
    assert site.absorbed == {"gemm", "add", "next_gemm", "activation"}

    runtime = str(tmp_path / "runtime.so")
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("cuda_stand_in.c"), "-o", runtime], check=True)
    done = run_apart(tmp_path, input_sets, LD_PRELOAD=runtime, MAJOR="9")
    assert done.returncode == 0, done.stderr
    launches = ["fused_norm_skinny_gemm_0 2 160", "fused_norm_row_0 1 256", "fused_norm_skinny_gemm_0 6 160"]
    assert done.stdout.splitlines() == launches * len(input_sets)
    assert (
        "compiled for sm_90, and the GPU is of another kind"
        in run_apart(tmp_path, input_sets, LD_PRELOAD=runtime, MAJOR="8").stderr
    )


def test_a_width_that_export_leaves_dynamic_is_not_built_in(monkeypatch, tmp_path):
    class Norm(torch.nn.Module):
        def forward(self, *inputs):
            return add_rms(*inputs)

    def stop(graph):
        raise InterruptedError("short of the long C++ build")

    notes, width = [], torch.export.Dim("width")
    monkeypatch.setattr(targets, "wants_cpp", lambda: False)
    monkeypatch.setattr(fused_norm.compat, "leave_note", lambda prefix, note: notes.append(note))
    settings = fused_norm.config.patch(emulate="sm_90"), torch._inductor.config.patch(post_grad_custom_post_pass=stop)
    with settings[0], settings[1], pytest.raises(Exception, match="short of the long"):
        packaged(Norm(), row_inputs(8, 64, device=DEVICE), [({1: width}, {1: width}, {0: width})], tmp_path)
    assert "[dynamic-size]" in notes[0]


class Accumulate(torch.nn.Module):
    def forward(self, x, total):
        return total.add_(x) * 2


@pytest.fixture
def alignment_checks_of_a_gpu(monkeypatch):
    """Inductor writes them only for a GPU. This has it write the CPU's C++ with the GPU's handling of inputs."""
    overridden = vars(CppWrapperGpu).keys() - {"codegen_inputs"}
    methods = {
        name: next(vars(base)[name] for base in CppWrapperCpu.__mro__ if name in vars(base))
        for name in overridden
        if hasattr(CppWrapperCpu, name)
    }
    wrapper = type("Wrapper", (CppWrapperGpu,), methods | {"create": lambda *_: wrapper()})
    monkeypatch.setattr(graph, "get_wrapper_codegen_for_device", lambda *_: wrapper)
    monkeypatch.setattr(compile_fx, "get_input_idxs_to_check", lambda inputs, static: list(range(len(inputs))))


def test_only_our_packages_refuse_a_misaligned_input_and_only_one_that_they_write_to(
    monkeypatch, alignment_checks_of_a_gpu
):
    def stop(graph, source, *_, **__):
        checks.append(re.findall(r"[Ii]nput \d (?:is written to|was compiled)", source))
        raise InterruptedError("short of the long C++ build")

    checks, program = [], torch.export.export(Accumulate(), (torch.ones(8), torch.ones(8)))
    monkeypatch.setattr(codecache.AotCodeCompiler, "compile", stop)
    for is_on in (True, False):
        with pytest.raises(Exception, match="short of the long"):
            torch._inductor.aoti_compile_and_package(program, inductor_configs={"fused_norm": is_on})
    clones = ["Input 0 was compiled", "Input 1 was compiled"]
    assert checks == [["input 1 is written to", *clones], clones]


@needs_a_gpu
def test_a_write_to_a_misaligned_input_is_never_lost(tmp_path):
    x = torch.ones(64, device="cuda")
    total, shifted = x.clone(), misaligned(x)
    packaged(Accumulate(), (x, total.clone()), None, tmp_path)
    done = run_apart(tmp_path, [(misaligned(x), total)])
    assert done.returncode == 0, done.stderr
    assert torch.load(tmp_path / "outputs.pt")[0].equal(4 * x)
    done = run_apart(tmp_path, [(x, shifted)])
    assert done.returncode and "input 1 is written to, and is not aligned" in done.stderr, done.stderr

    wrapped = torch.compile(Accumulate(), backend="fused_norm", options={"cpp_wrapper": True})
    for each in (total, shifted):
        assert wrapped(x, each).equal(4 * x) and each.equal(2 * x)


@needs_a_gpu
def test_one_package_is_right_at_every_row_count(tmp_path):
    model, input_sets = block_and_inputs([300, 1, 20, 8192], depth=1024, width=1024, hidden=2048, device="cuda")
    (site,) = packaged(model, input_sets[0], [{0: torch.export.Dim("rows")}] * 2, tmp_path)
    a, residual = input_sets[2]
    shifted = misaligned(a), residual
    done = run_apart(tmp_path, input_sets)
    assert done.returncode == 0 and "next_gemm" in site.absorbed, done.stderr
    for ours, inputs in zip(torch.load(tmp_path / "outputs.pt"), input_sets, strict=True):
        assert_contract(ours, model(*inputs), in_float64(model)(*in_float64(inputs)))
    if (done := run_apart(tmp_path, [shifted])).returncode:
        assert "less aligned" in done.stderr
    else:
        assert_contract(
            torch.load(tmp_path / "outputs.pt")[0], model(*shifted), in_float64(model)(*in_float64(shifted))
        )


@needs_a_gpu
def test_cpp_wrapper_decodes():
    model, ids = language_model("qwen3"), tokens(3, 16, device="cuda")
    with fused_norm.record() as report:
        ours = steps(model, torch.compile(model, backend="fused_norm", options={"cpp_wrapper": True}), ids, 12)
    wide = in_float64(model)
    assert_contract(ours, steps(model, model, ids, 12), steps(wide, wide, ids, 12))
    assert all(site.fused for site in report.sites) and "attention" in {site.kind for site in report.sites}


@needs_a_gpu
def test_cpp_wrapper_trains():
    inputs = block_inputs(512, device="cuda")
    run, _ = checked(mlp_block, *inputs, runner=compile_and_run, force=True, options={"cpp_wrapper": True})
    assert run.count("gemm", "add", "activation", "backward") == 1


class WithItsCache(torch.nn.Module):
    """In buffers, as gpt-fast has it."""

    def __init__(self, *tensors):
        super().__init__()
        self.tensors = [f"tensor{number}" for number in range(len(tensors))]
        for name, tensor in zip(self.tensors, tensors, strict=True):
            self.register_buffer(name, tensor)

    def forward(self, x, positions):
        return merged_block(interleaved)(x, *(getattr(self, name) for name in self.tensors), positions)


@needs_a_gpu
def test_a_package_keeps_its_cache_from_one_step_to_the_next(tmp_path):
    x, *state, positions = merged_inputs(1, device="cuda")
    model, input_sets = WithItsCache(*state), [(torch.randn_like(x), positions + step) for step in range(3)]
    eager, wide = copy.deepcopy(model), in_float64(model)
    assert {"rope", "cache", "attention"} in [site.absorbed for site in packaged(model, input_sets[0], None, tmp_path)]
    done = run_apart(tmp_path, input_sets)
    assert done.returncode == 0, done.stderr
    ours = torch.cat(torch.load(tmp_path / "outputs.pt"))
    assert_contract(
        ours,
        *(
            torch.cat([each(*cast(inputs)) for inputs in input_sets])
            for each, cast in ((eager, tuple), (wide, in_float64))
        ),
    )


@needs_a_gpu
def test_the_example(tmp_path):
    save_a_tiny_model(tmp_path)
    command = sys.executable, ROOT / "examples/package.py", tmp_path, tmp_path / "model.pt2"
    done = subprocess.run(command, text=True, capture_output=True)
    assert done.returncode == 0 and "3 of 3 norms" in done.stdout and "The capital of France isw" in done.stdout, (
        done.stderr
    )
