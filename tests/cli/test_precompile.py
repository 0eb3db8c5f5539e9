"""`fused-norm precompile`."""

import pytest
import torch
from cli_cases import workload
from helpers import HAS_GPU, interpreting_backend

import fused_norm
from fused_norm.cli import precompile
from fused_norm.cli.errors import CommandError
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops import building
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import from_nodes
from fused_norm.passes import lowering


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
        cache.load_kernel.cache_clear()  # as in a new process
        assert cli(*arguments).out.endswith("1 built, 0 already there\n")
        assert len(list((tmp_path / "cache").glob("*.o"))) == 1
        assert cli(*arguments).out.endswith("0 built, 1 already there\n")

        next((tmp_path / "cache").glob("*.o")).write_text("damaged")
        cache.load_kernel.cache_clear()
        repair = cli(*arguments)
        assert repair.out.endswith("1 built, 0 already there\n") and "1/1" in repair.err

    def test_another_chip_gets_the_kernels_that_its_first_compile_will_time(self, model, block):
        found = precompile.kernels_of(workload(model(), training=True), "sm_80", dynamic=False)
        assert {"rows.kernel.RowKernel", "rows.backward.NormBackward"} <= {kernel.class_name for kernel in found}
        assert {kernel.chip.name for kernel in found} == {"sm_80"}

    def test_a_kernel_that_does_not_build(self, monkeypatch):
        monkeypatch.setattr(building, "failures", {})
        with pytest.raises(CommandError, match=r"1 of 1 kernels failed; a kernel could not be built \(AttributeError"):
            precompile.build_all([Kernel("rows.kernel.Absent", (), CHIPS["sm_90"])], jobs=1)


@pytest.mark.skipif(not HAS_GPU, reason="needs a Hopper GPU")
@pytest.mark.parametrize("flags", [[], ["--training"], ["--tokens", "1"]])
def test_on_a_gpu_bench_builds_nothing_after_precompile(cli, model, flags):
    assert cli("doctor").status == 0
    assert cli("precompile", model(), *flags).status == 0
    compiled, result = cache.counters.compiled, cli("bench", model(), *flags)
    assert result.status == 0, result.err
    assert "3 of 3 norms fused" in result.out and cache.counters.compiled == compiled
