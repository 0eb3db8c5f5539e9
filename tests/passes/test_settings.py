"""Settings hold where users expect them to: ours in every thread, and Inductor's for our kernels too."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import DEVICE, block_inputs, checked, compile_and_run, mlp_block, trace

from fused_norm import config


def in_a_worker(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


def is_batch_invariant(**options):
    a, w_out, residual, *rest = block_inputs(600, depth=128)
    whole, part = (trace(mlp_block, a[:rows], w_out, residual[:rows], *rest, **options).output for rows in (600, 16))
    return all(torch.equal(many[:16], few) for many, few in zip(whole, part, strict=True))


def test_an_assignment_holds_in_every_thread_even_after_a_patch(monkeypatch):
    assert not is_batch_invariant()
    with config.patch(batch_invariant=False):
        pass
    in_a_worker(lambda: monkeypatch.setattr(config, "batch_invariant", True))
    assert config.batch_invariant and in_a_worker(is_batch_invariant)


def test_a_patch_takes_a_name_and_its_setting():
    with config.patch("force", True):
        assert config.force
    with pytest.raises(TypeError, match="a name and its setting"):
        config.patch("force")


def test_a_patch_holds_only_in_its_own_thread_and_block():
    with config.patch(force=True), config.patch({"rope": False}):
        config.force = "assigned inside"
        assert (config.force, config.rope) == ("assigned inside", False)
        assert in_a_worker(lambda: (config.force, config.rope)) == (False, True)
    assert (config.force, config.rope) == (False, True)
    decorated = config.patch(force=True)(lambda: config.force)
    assert decorated() and decorated() and not config.force


def test_a_patch_can_be_entered_again():
    forced = config.patch(force=True)
    for _ in range(2):
        with forced:
            with forced:
                config.force = False
            assert config.force
        assert not config.force


def test_a_mock_within_a_patch_restores_the_patched_setting():
    with config.patch(force=True):
        with mock.patch.object(config, "force", "mocked"), mock.patch.object(config, "rope", False):
            assert (config.force, config.rope) == ("mocked", False)
        assert (config.force, config.rope) == (True, True)
    assert (config.force, config.rope) == (False, True)


def test_a_misspelt_setting_is_an_error():
    with pytest.raises(AttributeError, match="batch_invariance does not exist"):
        config.batch_invariance = True
    with pytest.raises(AttributeError, match="forced does not exist"), config.patch(forced=True):
        pass


@pytest.mark.skipif(not hasattr(torch._inductor.config, "batch_invariant"), reason="from torch 2.13")
def test_inductors_batch_invariance_covers_our_kernels():
    assert is_batch_invariant(inductor={"batch_invariant": True})
    with torch._inductor.config.patch(batch_invariant=True):
        assert is_batch_invariant()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"memory_planning": True}, {"allow_buffer_reuse": False, "inplace_buffers": False}], ids=str
)
def test_launches_follow_inductors_plan_of_memory(options):
    def two_blocks(a, *rest):
        hidden, h = mlp_block(a, *rest)
        return mlp_block(hidden[:, :64].contiguous(), rest[0], h, *rest[2:])[0].sum(0)

    run = checked(two_blocks, *block_inputs(16, device=DEVICE), runner=compile_and_run, force=True, options=options)
    assert run.count("gemm", "next_gemm") == 2
