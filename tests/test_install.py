"""An installed copy works outside the checkout. Its dependencies come from the environment that runs the tests."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, examples_in, save_a_tiny_model

pytest.importorskip("setuptools", minversion="77")

CHECK = """
import importlib.metadata, runpy, sys, torch
torch.compile(lambda x: x, backend="fused_norm")
fused_norm, backend = sys.modules["fused_norm"], torch._dynamo.lookup_backend("fused_norm")  # with no import
from fused_norm.page.document import render_page
assert backend is fused_norm.fused_norm_backend and ".kernel rect" in render_page("", "", [])
(entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="fused_norm")
print(fused_norm.__file__, entry.dist.locate_file(""), sep="\\n")
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
A_MODEL = """
import fused_norm, torch, transformers
fused_norm.config.emulate, fused_norm.config.force = "sm_90", True
torch.set_grad_enabled(False)
model, tokens = transformers.AutoModel.from_pretrained("model", use_cache=False), torch.arange(16)[None]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(command, *arguments):
    run(
        sys.executable,
        "-m",
        "pip",
        command,
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-cache-dir",
        *arguments,
    )


def package_files(root):
    found = [*(root / "fused_norm").rglob("*"), *root.glob("*.py")]
    return {path.relative_to(root) for path in found if path.is_file() and "__pycache__" not in path.parts}


def install(route, folder):
    source, target = folder / "source", folder / "site"
    for name in *package_files(ROOT), "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if route == "wheel":
        pip("wheel", "--wheel-dir", folder, source)
        (requirement,) = folder.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
        for step in ["init"], ["add", "."], ["commit", "-m", "Everything"]:
            run(*git, *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    pip("install", "--no-compile", "--target", target, requirement)
    shutil.rmtree(source)
    return target


def contents(target):
    """Less pip's notes of where it came from."""
    files = (path for path in target.rglob("*") if path.is_file() and path.name not in ("direct_url.json", "RECORD"))
    return {path.relative_to(target): path.read_bytes() for path in files}


def test_a_wheel_and_git_install_the_same_copy_which_runs_the_demo_and_the_readme(tmp_path):
    target, from_git = (install(route, tmp_path / route) for route in ("wheel", "git"))
    assert contents(from_git) == contents(target)
    assert package_files(target) == package_files(ROOT)  # or an editable install could fill the gaps

    outside = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target), "HF_HUB_OFFLINE": "1"})
    lines = run(sys.executable, "-c", CHECK, target / "bin" / "fused-norm", "--version", **outside).splitlines()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert lines == [str(target / "fused_norm" / "__init__.py"), str(target), f"fused-norm {version}"]

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    save_a_tiny_model(tmp_path / "model")
    flags = "--model", "model", "--prompt", "w5 w6 w7", "--tokens", "8"
    out = run(sys.executable, "examples/demo.py", *flags, **outside)
    assert "fused-norm: 3 of 3 norms and 1 of 1 attentions fused" in out
    assert re.search(r"post_attention_layernorm .*\n +fused: gemm\+add\+norm\+next_gemm\+activation", out)
    assert re.search(r"^> w5 w6 w7\nw\d+", out, re.MULTILINE)
    our_error, eager_error = map(float, re.findall(r"0\.\d+", out.splitlines()[-1]))
    assert 0 < our_error <= 1.25 * eager_error

    (example,) = examples_in("README.md")
    out = run(sys.executable, "-c", A_MODEL + example, **outside)
    assert "fused-norm: 3 of 3 norms fused" in out
