"""The code under `explain` changes no file, while the compiler, logging and other threads still do."""

import concurrent.futures
import csv
import logging
import os
import shutil
import subprocess
import sys
import threading

import numpy
import pytest
import torch
from helpers import rand, rms
from torch import nn

import fused_norm

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
LOG = None


def explain_before(effect):
    def step(x, w):
        y = rms(x, w)
        effect()
        return y

    assert len(fused_norm.explain(step, rand(8, 64), rand(64)).sites) == 1


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@torch.compiler.disable
def save_safetensors(path):
    from safetensors.numpy import save_file

    save_file({"w": numpy.ones(2)}, path)


CHANGES = {
    "torch.save": lambda path: torch.save({"w": torch.ones(2)}, path),
    "safetensors": save_safetensors,
    "numpy": numpy.ones(2).tofile,
    "open": lambda path: open(path, "w").close(),
    "create": lambda path: path.with_name("new").touch(),
    "mkdir": lambda path: path.with_name("new").mkdir(),
    "write_text": lambda path: path.write_text("new"),
    "remove": os.remove,
    "replace": lambda path: os.replace(path, path.with_name("old")),
    "rmtree": lambda path: shutil.rmtree(path.parent, ignore_errors=True),
    "process": lambda path: subprocess.run(["rm", path], check=True),
    "thread": lambda path: threading.Thread(target=path.unlink).start(),
}


@pytest.fixture
def checkpoint(tmp_path):
    path = tmp_path / "step_1" / "model.pt"
    path.parent.mkdir()
    path.write_text("weights")
    before = contents(path.parent)
    yield path
    assert contents(path.parent) == before


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_stops_before_a_change(checkpoint, change):
    with pytest.warns(UserWarning, match="the report stops.*it would"):
        explain_before(lambda: change(checkpoint))


def test_a_writer_that_the_code_names_is_guarded_only_meanwhile(checkpoint):
    module = pytest.importorskip("safetensors.numpy")
    save, arrays, before = module.save_file, {"w": numpy.ones(2)}, (dict(vars(module)), threading.Thread.start)
    with pytest.warns(UserWarning, match="it would save"):
        explain_before(torch.compiler.disable(lambda: save(arrays, checkpoint)))
    assert (vars(module), threading.Thread.start) == before


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="gone from torch 2.16")
def test_a_script_module_is_not_saved(checkpoint):
    script = torch.jit.trace(nn.Identity(), torch.ones(1))
    with pytest.warns(UserWarning, match="it would save"):
        explain_before(lambda: torch.jit.save(script, checkpoint))


def test_code_that_the_compiler_calls_is_still_the_users(checkpoint):
    @torch.compiler.allow_in_graph
    def rotate(x):
        checkpoint.unlink()
        return x + 1

    with pytest.warns(UserWarning, match="it would change"):
        fused_norm.explain(lambda x: rotate(x), rand(8))


@pytest.mark.parametrize(
    ("hold", "write"),
    [
        (lambda file: file, lambda it: print("new", file=it)),
        (lambda file: file, lambda it: it.buffer.write(b"new")),
        (lambda file: file.truncate, lambda it: it(0)),
        (csv.writer, lambda it: it.writerow([1])),
    ],
)
def test_a_file_that_is_already_open(checkpoint, hold, write):
    with checkpoint.open("a") as file, pytest.warns(UserWarning, match="cannot be copied"):
        held = hold(file)
        explain_before(lambda: write(held))


def test_no_work_is_handed_to_a_pool(checkpoint):
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="cannot be copied"):
        pool.submit(int).result()
        explain_before(lambda: pool.submit(checkpoint.unlink))


@pytest.mark.filterwarnings("error:the report stops")
def test_reading_printing_logging_and_dumps_go_on(checkpoint, tmp_path, capsys):
    logger, console = logging.Logger("training"), sys.stdout
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log", delay=True))

    def effect():
        os.makedirs(checkpoint.parent, exist_ok=True)
        print(checkpoint.read_text(), file=console)
        logger.warning("stepped")

    with fused_norm.config.patch(dump_dir=tmp_path / "dumps"):
        explain_before(effect)
    handler.close()
    assert ((tmp_path / "log").read_text(), capsys.readouterr().out) == ("stepped\n", "weights\n")
    assert list(tmp_path.glob("dumps/*/after.py"))


def test_other_threads_and_later_code_write(tmp_path, monkeypatch):
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)

    def save():
        asked.acquire(timeout=60)
        try:
            torch.save(1, tmp_path / "during.pt")
            LOG.write("saved")
        finally:
            answered.release()

    with (tmp_path / "log").open("w") as file:
        monkeypatch.setitem(globals(), "LOG", file)
        (thread := threading.Thread(target=save)).start()
        explain_before(lambda: (LOG.name, asked.release(), answered.acquire()))
        thread.join()
    torch.save(2, tmp_path / "after.pt")
    assert [torch.load(tmp_path / name) for name in ("during.pt", "after.pt")] == [1, 2]
    assert (tmp_path / "log").read_text() == "saved"
