"""Kernels that other processes build while a compile goes on."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import rand, rms
from kernel_cases import spec

import fused_norm
from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops import builders
from fused_norm.ops.build_ahead import Orders
from fused_norm.ops.building import Kernel
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.passes import hook

KERNELS = [row_kernels(spec(width), CHIPS[chip])[0] for width, chip in ((64, "sm_90"), (128, "sm_80"))]


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch):
    """The first builders. Each logs its imports."""

    def start(command, env, **options):
        assert env["CUTE_DSL_ARCH"]  # or the DSL searches for a GPU
        with (tmp_path / "imports").open("w") as options["stderr"]:
            processes.append(subprocess.Popen(command, env=env | {"PYTHONPROFILEIMPORTTIME": "1"}, **options))
        return processes[-1]

    processes = []
    monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(builders, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start}))
    cache.load_kernel.cache_clear()
    return processes


@pytest.fixture
def counts(monkeypatch):
    """Of the builders asked for, none of which starts."""
    asked = []
    monkeypatch.setattr(builders, "running", lambda count: asked.append(count) or contextlib.nullcontext(mock.Mock()))
    return asked


def built_here(orders):
    before = cache.counters.compiled
    assert orders.collect() == []
    return cache.counters.compiled - before


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def living_in_the_group_of(leader):
    states = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            states.append(status.read_text().rpartition(")")[2].split()[:3])
    return sum(state != "Z" and int(group) == leader.pid for state, _, group in states)


def test_other_processes_build_them_and_a_full_cache_starts_none(started, tmp_path):
    for _ in range(2):
        with Orders(cores=3) as orders:
            assert not any(map(orders.add, KERNELS * 2))
            wait_until(lambda: all(cache.is_intact(cache.path_of(*kernel)) for kernel in KERNELS))
            assert len(started) == 1 and built_here(orders) == 0
    imports = (tmp_path / "imports").read_text()
    assert "cutlass" in imports and "torch._dynamo" not in imports  # which would double the time to start


@pytest.mark.parametrize("python", ["/bin/false", "/nowhere"])
def test_the_compile_builds_what_no_builder_has(python, monkeypatch):
    monkeypatch.setattr(sys, "executable", python)
    with Orders(cores=4) as orders:
        assert not any(map(orders.add, KERNELS)) and built_here(orders) == 2


@pytest.mark.parametrize(
    ("cores", "environment", "expected"),
    [
        (1, {}, []),
        (4, {}, [3]),
        (64, {}, [8]),
        (64, {"LOCAL_WORLD_SIZE": "4"}, [2]),
        (64, {"FUSED_NORM_CACHE_DIR": "/dev/null"}, []),
    ],
)
def test_builders_start_only_where_they_help(cores, environment, expected, counts):
    with mock.patch.dict(os.environ, environment), Orders(cores) as orders:
        assert not any(orders.add(Kernel("any", (number,), CHIPS["sm_90"])) for number in range(4))
    assert counts == expected


@pytest.mark.parametrize(
    ("chip", "loaded", "expected"), [("sm_90", 0, [2]), ("sm_90", 1, []), ("sm_80", 0, []), ("sm_75", 0, [])]
)
def test_those_for_the_first_kernels_start_before_the_graph_is_traced(chip, loaded, expected, counts, monkeypatch):
    class Traced(BaseException):
        pass

    monkeypatch.setattr(cache.counters, "loaded", loaded)
    monkeypatch.setattr(hook, "_gpus", lambda *_: {torch.device("cpu")})
    monkeypatch.setattr(hook, "torch", SimpleNamespace(**vars(torch) | {"cuda": mock.Mock()}))
    monkeypatch.setattr(hook.compat, "forget_empty_sources", mock.Mock(side_effect=Traced))
    with fused_norm.config.patch(emulate=chip), pytest.raises(Traced):
        torch.compile(rms, backend="fused_norm", options={"compile_threads": 3})(rand(8, 64), rand(64))
    assert counts == expected


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_compile_that_stops_leaves_no_process(is_killed, started):
    with pytest.raises(KeyboardInterrupt), Orders(cores=3) as orders:
        assert not any(map(orders.add, KERNELS))
        (first,) = started
        wait_until(lambda: living_in_the_group_of(first) >= 3)
        if is_killed:
            first.stdin.close()
            wait_until(lambda: not living_in_the_group_of(first))
        raise KeyboardInterrupt
    assert first.returncode == (0 if is_killed else -signal.SIGKILL)
    wait_until(lambda: not living_in_the_group_of(first))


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
