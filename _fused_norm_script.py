"""The `fused-norm` script. It lies outside the package, whose import takes seconds and may fail."""

import importlib.metadata
import importlib.util
import runpy
import sys
from pathlib import Path


def main() -> int:
    _exit_after_help_or_version()
    try:
        from fused_norm.cli.main import main as run
    except Exception as error:  # a PyTorch that is too old or broken can raise anything
        found = next((f"torch {each.version}" for each in importlib.metadata.distributions(name="torch")), "no torch")
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        cause = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause)  # it may quote a path
        print(f"fused-norm: cannot start with {found} ({cause}): install torch 2.11 or later", file=sys.stderr)
        return 1
    return run()


def _exit_after_help_or_version() -> None:
    package = importlib.util.find_spec("fused_norm")
    if package and package.origin:
        runpy.run_path(str(Path(package.origin).with_name("cli") / "parser.py"), run_name="__main__")
