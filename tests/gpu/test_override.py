"""`override_aten` against the kernels that it replaces."""

import pytest
import torch
import torch.nn.functional as F
from helpers import kernels_run_by, rand

import fused_norm

aten = torch.ops.aten


def ours_among(fn):
    return [name.removeprefix("fused_norm_")[:3] for name in kernels_run_by(fn) if name.startswith("fused_norm")]


def assert_as_without(fn):
    """Results, strides and errors alike."""

    def outcome():
        try:
            return fn()
        except (RuntimeError, ValueError, TypeError) as error:
            return str(error).splitlines()[0]

    expected = outcome()
    with fused_norm.override_aten(), fused_norm.config.patch(force=True):
        actual = outcome()
    if isinstance(expected, str):
        assert actual == expected
    else:
        loose = any(each is not None and each.itemsize == 2 for each in expected)
        tolerance = dict(rtol=2e-2, atol=2e-2) if loose else dict(rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(actual, expected, check_stride=True, equal_nan=True, **tolerance)


def with_gradients(x, shape, weight=None, **options):
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # `force` holds in one thread
        x, weight = (each if each is None else each.detach().requires_grad_() for each in (x, weight))
        y = F.rms_norm(x, shape, weight, **options)
        return y, *torch.autograd.grad(y, [x] if weight is None else [x, weight], y.detach().flip(-1).cos())


@pytest.fixture(scope="module")
def op_info():
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.rms_norm")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_pytorchs_own_samples(op_info, dtype):
    samples = list(op_info.sample_inputs("cuda", dtype))
    assert samples
    for sample in (each for plain in samples for each in (plain, plain.noncontiguous())):
        assert_as_without(lambda sample=sample: with_gradients(sample.input, *sample.args, **sample.kwargs))


def test_pytorchs_own_error_inputs(op_info):
    errors = list(op_info.error_inputs("cuda"))
    assert errors
    with fused_norm.override_aten(), fused_norm.config.patch(force=True):
        for each in errors:
            with pytest.raises(each.error_type, match=each.error_regex):
                op_info(each.sample_input.input, *each.sample_input.args, **each.sample_input.kwargs)


@pytest.mark.parametrize("mask", [[True, True], [True, False], [False, True]], ids=str)
@pytest.mark.parametrize(
    ("shape", "offset"), [((64,), 0), ((6, 64), 0), ((64,), 1), ((65,), 0), ((), 0), ((4, 5, 6, 64), 0)]
)
def test_atens_contract(shape, offset, mask):
    x = (rand(5 * 6 * 64 + offset, device="cuda") * 1e-3)[offset:].view(5, 6, 64)  # small enough for eps to count
    weight = rand(*shape, device="cuda")

    def both():
        y, rstd = aten._fused_rms_norm(x, shape, weight, None)
        return y, rstd, *aten._fused_rms_norm_backward(x * 0.5, x, shape, rstd, weight, mask)

    assert_as_without(both)


def test_only_large_tensors_are_taken_and_only_while_an_override_lasts():
    def step(rows):
        return lambda: with_gradients(rand(rows, 4096, device="cuda"), (4096,), rand(4096, device="cuda"))

    first = fused_norm.override_aten()
    with fused_norm.override_aten():
        assert ours_among(step(8)) == []
    assert ours_among(step(8192)) == ["row"]
    assert ours_among(step(16384)) == ["row", "bac", "col"]
    first.remove()
    first.remove()
    assert ours_among(step(8192)) == []
