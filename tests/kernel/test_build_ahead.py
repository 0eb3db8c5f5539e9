"""Kernels that other processes build while a compile goes on."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from kernel_cases import spec

from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops import build_ahead
from fused_norm.ops.build_ahead import Orders
from fused_norm.ops.building import Kernel
from fused_norm.ops.row_launcher import row_kernels

KERNELS = [row_kernels(spec(width), CHIPS["sm_90"])[0] for width in (64, 128)]


@pytest.fixture(autouse=True)
def builders(tmp_path, monkeypatch):
    def start(command, popen=subprocess.Popen, **options):
        started.append(popen(command, **options))
        return started[-1]

    started = []
    monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(build_ahead, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))
    cache.load_kernel.cache_clear()
    return started


def built_here(orders):
    before = cache.counters.compiled
    assert orders.collect() == []
    return cache.counters.compiled - before


def test_another_process_builds_them_and_a_full_cache_starts_none(builders):
    for _ in range(2):
        with Orders(cores=2) as orders:
            assert not any(map(orders.add, KERNELS * 2))
            (builder,) = builders
            assert builder.wait(timeout=200) == 0 and built_here(orders) == 0


def test_a_builder_starts_quickly(monkeypatch):
    """It imports no compiler of PyTorch's, and tells the DSL which chip to expect."""
    monkeypatch.setattr(build_ahead.subprocess, "Popen", start := mock.Mock(**{"return_value.poll.return_value": None}))
    with Orders(cores=2) as orders:
        assert not any(map(orders.add, KERNELS))
        (command,), environment = start.call_args.args, start.call_args.kwargs["env"]
        done = subprocess.run(
            command, env=environment | {"PYTHONPROFILEIMPORTTIME": "1"}, capture_output=True, text=True
        )
        assert built_here(orders) == 0
    assert "cutlass" in done.stderr and "torch._dynamo" not in done.stderr
    assert environment["CUTE_DSL_ARCH"] == "sm_90a"


@pytest.mark.parametrize("python", ["/bin/false", "/nowhere"])
def test_the_compile_builds_what_no_builder_has(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with Orders(cores=4) as orders:
        assert not any(map(orders.add, KERNELS)) and built_here(orders) == 2


@pytest.mark.parametrize(
    ("kernels", "environment", "count"),
    [
        (1, {}, 0),
        (4, {}, 3),
        (12, {}, 8),
        (12, {"LOCAL_WORLD_SIZE": "4"}, 2),
        (4, {"FUSED_NORM_CACHE_DIR": "/dev/null"}, 0),
    ],
)
def test_builders_start_only_where_they_help(kernels, environment, count, monkeypatch):
    monkeypatch.setattr(build_ahead.subprocess, "Popen", start := mock.Mock(**{"return_value.poll.return_value": None}))
    with mock.patch.dict(os.environ, environment), Orders(cores=64) as orders:
        assert not any(orders.add(Kernel("any", (number,), CHIPS["sm_90"])) for number in range(kernels))
    assert start.call_count == count


def test_a_compile_that_stops_leaves_no_process(builders):
    with pytest.raises(KeyboardInterrupt), Orders(cores=4) as orders:
        assert not any(map(orders.add, KERNELS))
        raise KeyboardInterrupt
    assert [builder.returncode for builder in builders] == [-9]


def test_one_that_cannot_be_built_is_returned_and_then_refused():
    broken = Kernel("no.Such", (), CHIPS["sm_90"])
    with Orders(cores=1) as orders:
        assert orders.add(broken) is None and orders.collect() == [broken]
        assert "ModuleNotFoundError" in orders.add(broken)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_the_progress(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(cache, "load_kernel", lambda *_: None)
    with Orders(cores=1) as orders:
        assert not any(map(orders.add, KERNELS)) and not orders.collect()
    assert ("2/2" in capsys.readouterr().err) == is_terminal
