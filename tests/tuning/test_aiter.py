"""AITER on ROCm, with a stand-in for it and the CPU for the GPU."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from aiter_stand_in import StandIn
from helpers import Run, add_rms, block_inputs, checked, mlp_block, rand, rms, row_inputs, run_python, trace
from torch._subclasses import FakeTensorMode

import fused_norm
from fused_norm import compat
from fused_norm.eager import aiter_norm
from fused_norm.eager.norm import reference
from fused_norm.ops import aiter_launcher, aiter_target
from fused_norm.passes import fusion
from fused_norm.tuning import stock

PLAIN, ADDING = "rms_norm", "rmsnorm2d_fwd_with_add"
FAULTS = ["wrong", "truncates", "raises", "slower"]
IS_ROCM = aiter_target.is_rocm


@pytest.fixture(autouse=True)
def aiter(monkeypatch):
    """Its calls take 10 microseconds, or 1000 where it is slower, and all else takes 100."""

    def microseconds(launch, device):
        before = len(stand_in.calls)
        launch()
        return 100.0 if len(stand_in.calls) == before else 1000.0 if stand_in.fault == "slower" else 10.0

    monkeypatch.setitem(sys.modules, "aiter", stand_in := StandIn())
    monkeypatch.setattr(aiter_target, "is_rocm", lambda device: True)
    monkeypatch.setattr(aiter_norm, "_has_passed", {})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "MI300X")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(compat, "microseconds", microseconds)
    monkeypatch.setattr(stock, "microseconds", lambda nodes, device: 100.0)
    aiter_target.library.cache_clear()
    yield stand_in
    aiter_target.library.cache_clear()


def site_of(fn, *args, **settings):
    return checked(fn, *args, emulate=None, **settings).site


def calls_in(aiter, fn, *args):
    aiter.calls.clear()
    fn(*args)
    return aiter.calls


def two_norms(x, residual, weight, other):
    return *add_rms(x, residual, weight), rms(other, weight, 0.5)


@torch._inductor.config.patch(fx_graph_cache=False)
def test_both_calls_run_from_inductors_code_at_any_row_count(aiter, capsys, monkeypatch):
    compiled, args = torch.compile(two_norms, backend="fused_norm"), (*row_inputs(2, 5, 64), rand(3, 64))
    torch._dynamo.mark_dynamic(args[3], 0)
    with fused_norm.record() as report:
        checked(two_norms, *args, runner=lambda fn, *args: Run(compiled(*args)))
    assert [(site.fused, site.absorbed) for site in report.sites] == [(True, {"add"}), (True, set())]
    assert "timing AITER on 10 rows: 10.0 microseconds, and stock 100.0" in capsys.readouterr().err
    monkeypatch.setattr(aiter_launcher, "MOST_ROWS", 20)
    for rows, calls in (20, [PLAIN, ADDING]), (21, [ADDING]):
        aiter.calls.clear()
        checked(two_norms, *args[:3], rand(rows, 64), runner=lambda fn, *args: Run(compiled(*args)))
        assert sorted(aiter.calls) == calls


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        (add_rms, (1, 1, 64), torch.bfloat16),
        (lambda x, r, w: add_rms(r, x, w)[::-1], (8, 64), torch.float16),
        (lambda x, r, w: fused_norm.fused_add_rms_norm(x, r, w, 0.5), (8, 64), torch.bfloat16),
    ],
)
def test_an_add_goes_with_its_norm(aiter, fn, shape, dtype):
    assert site_of(fn, *row_inputs(*shape, dtype=dtype)).absorbed == {"add"} and set(aiter.calls) == {ADDING}


def test_the_table_is_kept_until_another_release(aiter, monkeypatch, capsys):
    for release, timings in ("1", 1), ("1", 0), ("2", 1):
        monkeypatch.setattr(aiter_target, "installed_release", lambda release=release: release)
        assert site_of(rms, rand(8, 64), rand(64)).fused
        assert capsys.readouterr().err.count("timing AITER") == timings


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_pass_drops_a_faulty_call_and_force_keeps_only_a_slower_one(aiter, fault, force):
    aiter.fault = fault
    site = site_of(add_rms, *row_inputs(8, 64), force=force)
    assert site.fused == (force and fault == "slower")
    assert site.fused or site.code == ("not-faster" if fault == "slower" else "not-measured")


@pytest.mark.parametrize(
    ("fn", "make", "code"),
    [
        (rms, lambda: (rand(8, 64).float(), rand(64).float()), "dtype"),
        (rms, lambda: (rand(8, 64), rand(64).float()), "dtype"),
        (rms, lambda: (rand(8, 63), rand(63)), "kernel-limit"),
        (rms, lambda: (rand(8, 128)[:, :64], rand(64)), "layout"),
        (rms, lambda: (rand(4, 2, 64).transpose(0, 1), rand(64)), "layout"),
        (lambda x: F.rms_norm(x, (64,)), lambda: (rand(8, 64),), "device"),
        (lambda x, w: F.layer_norm(x, (64,), w), lambda: (rand(8, 64), rand(64)), "device"),
        (lambda x, w: rms(x, 1 + w), lambda: (rand(8, 64), rand(64)), "device"),
        (lambda *args: add_rms(*args)[0], lambda: row_inputs(8, 64), "device"),
    ],
)
def test_other_norms_decline(aiter, fn, make, code):
    site = site_of(fn, *make())
    assert (site.fused, site.code, aiter.calls) == (False, code, []) and "AITER" in site.reason


@pytest.mark.parametrize(
    ("make", "code"),
    [(lambda: row_inputs(2, 8200), "kernel-limit"), (lambda: (rand(8, 64), rand(64), rand(64)), "layout")],
)
def test_a_wide_or_broadcast_add_stays_apart(aiter, make, code):
    site = site_of(add_rms, *make(), force=True)
    assert (site.absorbed, site.code, set(aiter.calls)) == (set(), code, {PLAIN})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"inductor": {"deterministic": True}}, "deterministic mode"),
        ({"inductor": {"cpp_wrapper": True}}, "AITER is called from Python"),
        ({"batch_invariant": True}, "row count"),
    ],
)
def test_settings_that_rule_it_out(aiter, monkeypatch, settings, reason):
    monkeypatch.setattr(fusion, "unsupported_setting", lambda: None)
    site = trace(add_rms, *row_inputs(8, 64), emulate=None, force=True, **settings).site
    assert not site.fused and reason in site.reason and not aiter.calls


def test_training_declines(aiter):
    with torch.enable_grad():
        site = trace(rms, rand(8, 64), torch.nn.Parameter(rand(64)), emulate=None, force=True).site
    assert not site.fused and "only in inference" in site.reason and not aiter.calls


class TestOnAFakeGpu:
    @pytest.fixture(autouse=True)
    def rocm(self, monkeypatch):
        monkeypatch.setattr(aiter_target, "is_rocm", IS_ROCM)
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(fusion.AiterCosts, "refute", lambda *_: None)

    def trace(self, fn, args):
        with FakeTensorMode():
            args = [torch.empty(each.shape, dtype=each.dtype, device="cuda") for each in args]
            return trace(fn, *args, emulate=None, force=True, inductor={"use_joint_graph_passes": False})

    def test_gemms_stay_with_inductor(self):
        run = self.trace(mlp_block, block_inputs(8))
        ours = [str(node.target) for node in run.graphs[0].nodes if "fused_norm" in str(node.target)]
        assert run.site.absorbed == {"add"} and ours == ["fused_norm._rows.default"]

    def test_without_aiter_rocm_declines(self, monkeypatch):
        key = aiter_target.cache_key()
        monkeypatch.setitem(sys.modules, "aiter", None)
        aiter_target.library.cache_clear()
        site = self.trace(add_rms, row_inputs(8, 64)).site
        assert not site.fused and "runs ROCm" in site.reason and aiter_target.cache_key() != key

    def test_nvidia_never_asks_for_it(self, monkeypatch):
        monkeypatch.setattr(torch.version, "hip", None)
        assert not (aiter_target.find(torch.device("cuda", 0)) or aiter_target.cache_key())
        assert not aiter_target.library.cache_info().misses


def assert_plain_result(x, residual, weight):
    expected = reference(x, residual, weight, None, 0.5, False)
    torch.testing.assert_close(fused_norm.fused_add_rms_norm(x, residual, weight, 0.5), expected)
    torch.testing.assert_close(fused_norm.rms_norm(x, weight, 0.5), reference(x, None, weight, None, 0.5, False)[0])


def test_the_callable_ops_are_timed_once_and_keep_the_table(aiter, capsys):
    args = row_inputs(2, 4, 64)
    copies, generator = [each.clone() for each in args], torch.get_rng_state()
    assert_plain_result(*args)
    assert capsys.readouterr().err.count("timing AITER on 8 rows: 10.0 microseconds, and stock 100.0") == 2
    aiter_norm._has_passed.clear()
    assert calls_in(aiter, assert_plain_result, *args) == [ADDING, PLAIN] and not capsys.readouterr().err
    assert all(map(torch.equal, args, copies)) and torch.equal(generator, torch.get_rng_state())
    assert_plain_result(*row_inputs(100, 64))
    assert capsys.readouterr().err.count("timing AITER on 100 rows") == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_the_callable_ops_drop_a_faulty_call(aiter, fault):
    aiter.fault, args = fault, row_inputs(8, 64)
    assert calls_in(aiter, assert_plain_result, *args)
    assert not calls_in(aiter, assert_plain_result, *args)


def test_a_capture_uses_only_what_passed_before_it(aiter, monkeypatch):
    args, is_capturing = row_inputs(8, 64), partial(monkeypatch.setattr, torch.cuda, "is_current_stream_capturing")
    is_capturing(lambda: True)
    assert not calls_in(aiter, assert_plain_result, *args)
    is_capturing(lambda: False)
    assert_plain_result(*args)
    is_capturing(lambda: True)
    assert calls_in(aiter, assert_plain_result, *args) == [ADDING, PLAIN]


def test_other_calls_run_plain_pytorch(aiter, monkeypatch):
    x, residual, weight = row_inputs(8, 64)
    assert_plain_result(x, residual, weight)
    aiter.calls.clear()
    for args in [
        (x, residual, weight.float()),
        (x, residual, None),
        (x[:0], residual[:0], weight),
        (rand(64, 8).T, residual, weight),
        (rand(513)[1:].view(8, 64), residual, weight),
        row_inputs(8, 63),
    ]:
        assert_plain_result(*args)
    fused_norm.rms_norm(x, weight, 0.5, variance_size=32)
    fused_norm.layer_norm(x, weight, None, 0.5)
    with torch.enable_grad():
        assert fused_norm.rms_norm(x, torch.nn.Parameter(weight), 0.5).requires_grad
    with fused_norm.config.patch(batch_invariant=True):
        assert_plain_result(x, residual, weight)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert_plain_result(x, residual, weight)
    assert not aiter.calls


@pytest.mark.parametrize(("source", "warns"), [(None, False), ("", False), ("raise OSError('no hipcc')", True)])
def test_a_missing_unrelated_or_broken_package_is_not_used(monkeypatch, tmp_path, caplog, source, warns):
    monkeypatch.setitem(sys.modules, "aiter", None)
    if source is not None:
        del sys.modules["aiter"]
        (tmp_path / "aiter.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    assert_plain_result(*row_inputs(8, 64))
    assert not aiter_target.find(torch.device("cuda", 0)) and caplog.text.count("no hipcc") == warns


def test_importing_the_package_on_rocm_leaves_aiter_alone(tmp_path):
    (tmp_path / "aiter.py").touch()
    code = (
        "import sys, torch; torch.version.hip = '7.0'; import fused_norm; print('aiter' in sys.modules); import aiter"
    )
    assert run_python(code, cwd=tmp_path)[0] == "False"
