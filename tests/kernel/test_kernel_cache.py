import errno
import os

import pytest
import torch
from helpers import finish, rand, start_python
from kernel_cases import spec

from fused_norm.kernels import cache
from fused_norm.kernels.chips import CHIPS
from fused_norm.ops.row_launcher import row_kernels, row_launcher


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_NORM_CACHE_DIR", str(tmp_path / "cache"))
    cache.load_kernel.cache_clear()
    return tmp_path / "cache"


def compiles(row=None):
    """Whether a process that starts now has to compile the kernel."""
    row, chip, before = row or spec(64), CHIPS["sm_90"], cache.counters.compiled
    cache.load_kernel.cache_clear()
    assert callable(row_kernels(row, chip)[0].load())
    return cache.counters.compiled > before


def test_the_key_holds_the_spec_the_source_and_the_dsl(monkeypatch):
    assert [compiles(), compiles(), compiles(spec(64, centered=True))] == [True, False, True]
    monkeypatch.setattr(cache, "toolchain", lambda: "another version")
    assert compiles()
    monkeypatch.setattr(cache, "source_digest", lambda folder: "edited")
    assert compiles()


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: code[:900] + bytes([code[900] ^ 1]) + code[901:],
    ],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    compiles()
    (path,) = folder.glob("*.o")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_folder_that_cannot_be_made(folder, caplog):
    folder.touch()
    assert [compiles(), compiles()] == [True, True]
    assert "FUSED_NORM_CACHE_DIR" in caplog.text


def test_a_read_only_folder_still_serves_what_it_has(folder, monkeypatch):
    compiles()

    def refusing(original, writes):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(folder)) and writes(*args):
                raise OSError(errno.EROFS, "Read-only file system")
            return original(path, *args, **kwargs)

        return call

    # Permission bits would not stop root.
    monkeypatch.setattr(os, "mkdir", refusing(os.mkdir, lambda *args: True))
    monkeypatch.setattr(type(folder), "open", refusing(type(folder).open, lambda mode="r", *args: "w" in mode))
    assert [compiles(), compiles(spec(72)), compiles(spec(72))] == [False, True, True]


def test_eight_processes_compile_once(folder):
    code = """
        import multiprocessing
        from test_kernel_cache import cache, compiles

        def start(barrier, results):
            barrier.wait()
            results.put(compiles())

        cache.toolchain()
        context = multiprocessing.get_context("fork")
        barrier, results = context.Barrier(8), context.Queue()
        for _ in range(8):
            context.Process(target=start, args=(barrier, results)).start()
        print(sum(results.get(timeout=120) for _ in range(8)))
    """
    assert finish(start_python(code))[0] == "1"
    assert not compiles()
    assert sorted(path.suffix for path in folder.iterdir()) == [".lock", ".o"]


def test_a_cached_graph_whose_kernel_no_longer_builds_runs_the_reference(monkeypatch, caplog):
    monkeypatch.setattr(cache, "compiled", lambda *args: 1 / 0)
    x, y = rand(4, 64), torch.empty(4, 64, dtype=torch.bfloat16)
    launch = row_launcher(spec(64, residual=None, h=None, weight=None), "sm_90")
    launch([(x, 64)], [y], 4, 1, [1e-6])
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, (64,), eps=1e-6))
    assert "ZeroDivisionError" in caplog.text
