"""What a cache outside Inductor must know of us, since it never sees our pass's `uuid`."""

import hashlib
import importlib.metadata
from pathlib import Path

from fused_norm import config
from fused_norm.kernels import cache
from fused_norm.ops import aiter_target
from fused_norm.tuning import table


def of_source() -> str:
    return cache.source_digest(Path(__file__).parent)


def of_compiles() -> str:
    """Of all that our passes decide by, besides the graph. It does not load the DSL, since the process may yet fork."""
    settings = sorted((name, value) for name, value in config.current().items() if name != "dump_dir")
    dsl = [each.version for each in importlib.metadata.distributions(name="nvidia-cutlass-dsl")]
    aiter = aiter_target.installed_release()
    return hashlib.sha256(repr((of_source(), settings, table.digest(), dsl, aiter)).encode()).hexdigest()
