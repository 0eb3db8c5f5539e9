"""A failed guard leaves the graph as it was and says why. `force` skips none of these."""

import logging
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import add_rms, checked, decoder, listing, rand, rms, row_inputs, tokens, trace
from torch._subclasses.fake_tensor import FakeTensorMode

import fused_norm
from fused_norm.kernels import cache
from fused_norm.planning import editing, row_fusion


def assert_declined(run, reason):
    assert not run.site.fused
    assert reason in run.site.reason
    assert "_rows" not in listing(run.graphs[-1])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: rand(8, 64, dtype=torch.float64), "float64"),
        (lambda: rand(64, 8).T, "not contiguous and evenly spaced"),
        (lambda: rand(3, 4, 8, 64)[:, :3, :5], "not contiguous and evenly spaced"),
        (lambda: rand(1, 2**19), "KiB of shared memory"),
    ],
    ids=["dtype", "column stride", "three row strides", "width"],
)
def test_inputs(make, reason):
    x = make()
    assert_declined(checked(rms, x, rand(x.shape[-1], dtype=x.dtype), force=True), reason)


def test_empty_input():
    run = trace(add_rms, *row_inputs(0, 64), force=True)
    assert run.output[0].shape == (0, 64)
    assert_declined(run, "empty")


def test_strided_weight():
    assert_declined(checked(rms, rand(8, 64), rand(128)[::2], force=True), "weight or bias is not contiguous")


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda x, r, w: rms(h := x + r, h.sum(0)), "computed from the sum"),
        (lambda x, r, w: rms(x + (r * 4).int(), w), "int32"),
    ],
    ids=["cycle", "integer residual"],
)
def test_an_add_that_cannot_be_absorbed_falls_back_one_step(block, reason):
    site = checked(block, *row_inputs(8, 64), force=True).site
    assert (site.fused, site.absorbed) == (True, set())
    assert reason in site.reason


def test_a_weight_computed_from_the_statistic():
    def circular(x, w):
        rstd = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x * rstd * (w * rstd.mean())

    run = checked(circular, rand(8, 64, dtype=torch.float32), rand(64, dtype=torch.float32), force=True)
    assert_declined(run, "computed from the sum or the statistics")


def test_each_rule_can_be_switched_off():
    args = row_inputs(8, 64)
    site = checked(add_rms, *args, force=True, add_norm=False).site
    assert (site.fused, site.absorbed, site.reason) == (True, set(), "fused_norm.config.add_norm is off [setting]")
    assert_declined(trace(rms, args[0], args[2], plain_norm=False), "plain_norm is off")


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("cpp_wrapper", True),
        ("emulate_precision_casts", True),
        ("numerics", "strict"),
        ("numerics", "strict_reduction"),
        ("strict_reduction", True),
        ("eager_numerics.division_rounding", True),
        ("eager_numerics.disable_ftz", True),
        ("eager_numerics.use_pytorch_libdevice", True),
        ("fallback_by_default", True),
    ],
)
def test_inductor_settings(name, setting):
    if name not in torch._inductor.list_options():
        pytest.skip("not in this version of PyTorch")
    assert_declined(trace(add_rms, *row_inputs(8, 64), inductor={name: setting}, force=True), name)


@pytest.mark.parametrize(("emulate", "reason"), [(None, "on CPU"), ("sm_75", "no kernels for sm_75")])
def test_devices(emulate, reason):
    assert_declined(checked(add_rms, *row_inputs(8, 64), emulate=emulate, force=True), reason)


def test_a_misspelt_chip_is_an_error():
    with pytest.raises(Exception, match=r'such as "sm_90", not .H100.'):
        trace(add_rms, *row_inputs(8, 64), emulate="H100")


def test_a_width_marked_dynamic_stays_dynamic():
    x = rand(8, 64)
    torch._dynamo.mark_dynamic(x, 1)
    assert_declined(trace(lambda x: rms(x, 1.0), x, dynamic=None, force=True), "marked dynamic")


class TestOnAFakeGpu:
    @pytest.fixture(autouse=True)
    def hopper(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        monkeypatch.setattr("fused_norm.ops.target.multiprocessors", lambda index: 132)

    def trace(self, fn=add_rms):
        with FakeTensorMode():
            args = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in ((8, 72), (8, 72), (72,))]
            return trace(fn, *args, emulate=None, inductor={"use_joint_graph_passes": False})

    @pytest.mark.parametrize(
        "norm", [rms, lambda h, w: F.rms_norm(h, (72,), w), lambda h, w: F.layer_norm(h, (72,), w)]
    )
    def test_cudas_own_decompositions_fuse_and_build(self, norm):
        assert self.trace(lambda x, r, w: norm(x + r, w)).site.absorbed == {"add"}

    def test_rocm(self, monkeypatch):
        monkeypatch.setattr(torch.version, "hip", "7.0")
        assert_declined(self.trace(), "ROCm")

    def test_another_chip(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
        assert_declined(self.trace(), "no kernels for sm_75")

    def test_missing_dsl(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "cutlass", None)
        assert_declined(self.trace(), "reinstall nvidia-cutlass-dsl")

    def test_broken_dsl(self, monkeypatch):
        def fail(*args):
            raise OSError("no assembler")

        monkeypatch.setattr(cache, "load_kernel", fail)
        assert_declined(self.trace(), "OSError: no assembler")


@pytest.mark.plants_a_bug
def test_a_bug_half_way_through_restores_the_graph(monkeypatch, caplog):
    model, ids = decoder("llama"), tokens(2, 8)
    untouched = trace(model, ids, emulate=None)
    rewrites, erase_unused = [], editing.erase_unused

    def fail_on_the_third(nodes):
        erase_unused(nodes)
        rewrites.append(nodes)
        assert len(rewrites) < 3

    monkeypatch.setattr(row_fusion.editing, "erase_unused", fail_on_the_third)
    with caplog.at_level(logging.WARNING, "fused_norm"):
        run = checked(model, ids)
    assert "leaves this graph to Inductor" in caplog.text
    assert listing(run.graphs[0]) == listing(untouched.graphs[0])
    assert [(site.fused, "AssertionError" in site.reason) for site in run.sites] == [(False, True)] * 5


@pytest.mark.parametrize("weight_shape", [(63,), (2, 64)])
def test_invalid_input_raises_what_inductor_raises(weight_shape):
    def raised(backend):
        torch._dynamo.reset()
        with pytest.raises(RuntimeError) as caught:
            torch.compile(lambda x, w: F.rms_norm(x + x, (64,), w), backend=backend)(rand(8, 64), rand(*weight_shape))
        return caught.type, str(caught.value).splitlines()[0]

    with fused_norm.config.patch(emulate="sm_90"):
        assert raised(fused_norm.fused_norm_backend) == raised("inductor")
