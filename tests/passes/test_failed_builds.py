"""A kernel that cannot be built costs one process its fusion, with a warning, and the next process nothing."""

import errno

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_contract, in_float64, rand, rms, trace, weight
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx

import fused_norm
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops import building
from fused_norm.ops.build_ahead import Orders
from fused_norm.passes import failed_builds, fusion
from fused_norm.tuning import candidates, table
from fused_norm.tuning.tuned_costs import measuring

pytestmark = pytest.mark.slow


class Disk:
    """Stands in for the DSL, which wraps the system's errors in its own."""

    def __init__(self, monkeypatch):
        self.refuses, real = lambda parameters: False, cache.load_kernel

        def load_kernel(name, parameters, chip):
            if self.refuses(parameters):
                raise RuntimeError("DSL failure") from OSError(errno.ENOSPC, "No space left on device")
            return real(name, parameters, chip) if DEVICE == "cuda" else None

        monkeypatch.setattr(cache, "load_kernel", load_kernel)
        monkeypatch.setattr(fusion, "_build_problem", lambda _, kernels: failed_builds.order(kernels))
        monkeypatch.setattr(candidates, "build_problem_for", lambda _, kernels: building.first_build_problem(kernels))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.up, self.down = map(torch.nn.Parameter, (rand(64), weight(128, 64), weight(64, 128)))

    def forward(self, x):
        return F.linear(F.silu(F.linear(rms(x, self.gamma), self.up)), self.down)


def as_a_new_process(model, x, trains):
    """The report's site, and how many launches of ours the generated code has."""

    def step(run, model, x):
        with torch.set_grad_enabled(trains):
            y = run(x)
            return torch.autograd.grad(y.sum(), model.up) if trains else y

    torch._dynamo.reset()
    building.failures.clear()
    wide = in_float64(model)
    with fused_norm.config.patch(emulate="sm_90", force=True), fused_norm.record() as report:
        ours, code = run_and_get_code(step, torch.compile(model, backend="fused_norm"), model, x)
    assert_contract(ours, step(model, model, x), step(wide, wide, x.double()))
    (site,) = report.sites
    return site, "".join(code).count("_launcher(")


@pytest.mark.parametrize("mode", ["inference", "freezing", "training", "backward"])
def test_a_full_disk_is_named_and_not_remembered(mode, monkeypatch, caplog):
    disk, trains = Disk(monkeypatch), mode in ("training", "backward")
    model, x = Block().to(DEVICE), rand(80, 64, device=DEVICE)
    with fresh_cache(), torch._inductor.config.patch(freezing=mode == "freezing"):
        disk.refuses = lambda parameters: mode != "backward" or "silu_backward" in repr(parameters)
        site, launches = as_a_new_process(model, x, trains)
        (warning,) = (each.message for each in caplog.records if each.name.startswith("fused_norm"))
        assert "No space left on device" in warning and "DSL" not in warning
        assert (site.fused, launches) == (True, 2) if mode == "backward" else "No space left" in site.reason

        disk.refuses = lambda parameters: False
        for _ in range(2):
            hits = counters["inductor"]["fxgraph_cache_hit"]
            site, launches = as_a_new_process(model, x, trains)
            assert (site.fused, launches) == (True, 3 if trains else 2)
        assert counters["inductor"]["fxgraph_cache_hit"] > hits


def test_a_standalone_compile_starts_over_too_with_its_own_count_of_cores(monkeypatch):
    def backend(gm, inputs):
        patches = {"fused_norm": True, "compile_threads": 3}
        return torch._inductor.standalone_compile(gm, inputs, options={"config_patches": patches})

    Disk(monkeypatch).refuses, cores, inputs = lambda parameters: True, [], (rand(8, 64), rand(64))
    monkeypatch.setattr(failed_builds, "Orders", lambda count: cores.append(count) or Orders(1))
    with fresh_cache(), fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        assert_contract(torch.compile(rms, backend=backend)(*inputs), rms(*inputs), rms(*in_float64(inputs)))
    assert cores == [3, 3] and "No space left" in report.sites[0].reason


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: {"y": y, "more": [y + 1]}], ids=["a tensor", "nested"])
@pytest.mark.parametrize("has_pytrees", [False, True])
def test_a_graph_that_starts_over_still_returns_its_results_in_their_form(pack, has_pytrees, monkeypatch):
    def fn(x, gamma):
        return pack(rms(x, gamma))

    Disk(monkeypatch).refuses, inputs = lambda parameters: True, (rand(8, 64), rand(64))
    gm = torch._dynamo.export(fn, aten_graph=True)(*inputs).graph_module if has_pytrees else make_fx(fn)(*inputs)
    with fresh_cache(), fused_norm.config.patch(emulate="sm_90"), fused_norm.record() as report:
        compiled = torch._inductor.compile(gm, list(inputs), {"fused_norm": True})
    torch.testing.assert_close(compiled(*inputs), fn(*inputs), atol=0.05, rtol=0.02)
    assert "No space left" in report.sites[0].reason


def test_an_error_that_the_caller_is_handling_is_not_the_cause(monkeypatch):
    monkeypatch.setattr(cache, "load_kernel", lambda *_: 1 / 0)
    try:
        raise MemoryError
    except MemoryError:
        assert "ZeroDivisionError" in building.build_problem(building.Kernel("any", (), CHIPS["sm_90"]))


def test_a_full_disk_leaves_no_verdict_in_the_tuning_table(monkeypatch):
    Disk(monkeypatch).refuses = lambda parameters: True
    monkeypatch.setattr("fused_norm.tuning.stock.microseconds", lambda *_: 1.0)
    with measuring(lambda *_: None):
        assert not trace(rms, rand(8, 64), rand(64)).site.fused
    assert not list(table.folder().glob("*.json"))
