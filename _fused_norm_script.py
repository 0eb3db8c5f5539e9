"""The `fused-norm` script. It lies outside the package so that it can say why the package does not import."""

import importlib.metadata
import sys


def main() -> int:
    try:
        from fused_norm.cli.main import main as run
    except Exception as error:  # a PyTorch that is too old or broken can raise anything
        found = next((f"torch {each.version}" for each in importlib.metadata.distributions(name="torch")), "no torch")
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        cause = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause)  # it may quote a path
        print(f"fused-norm: cannot start with {found} ({cause}): install torch 2.11 or later", file=sys.stderr)
        return 1
    return run()
