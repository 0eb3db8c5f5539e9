"""Settings, read when a graph is compiled. Assign them for the whole process, or scope them with `patch`."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from fused_norm.scoped_settings import Patch, SettingsModule

# The rules. With one switched off, its sites go to the next rule or stay with Inductor.
gemm_norm: bool = True
next_gemm: bool = True
add_norm: bool = True
plain_norm: bool = True
norm_quant: bool = True
activation_quant: bool = True
rope: bool = True
attention: bool = True
gated_norm: bool = True
backward: bool = True
dropout: bool = True
loss: bool = True

# Each row's result from our kernels is the same in any batch. This also skips the profitability check.
batch_invariant: bool = False

# A chip such as "sm_90". Graphs of CPU tensors are rewritten as for that chip, and run each kernel's reference.
emulate: str | None = None

# Skips the profitability check, never a correctness guard.
force: bool = False

# Where to write each graph before and after, their diff, and its report.
dump_dir: str | os.PathLike[str] | None = os.environ.get("FUSED_NORM_DUMP") or None

_UNSET = object()
_module = sys.modules[__name__]
_module.__class__ = SettingsModule


def patch(changes: Mapping[str, Any] | str | None = None, setting: Any = _UNSET, /, **more: Any) -> Patch:
    """Changes settings for the calling thread, within a `with` block or a decorated function.

    Like Inductor's, it takes keywords, a dict, or a name and its setting.
    """
    if isinstance(changes, str) == (setting is _UNSET):
        raise TypeError("patch takes keywords, a dict, or a name and its setting")
    if isinstance(changes, str):
        changes = {changes: setting}
    return Patch(_module, {**(changes or {}), **more})


def current() -> dict[str, Any]:
    """Every setting, as the calling thread sees it."""
    return {name: getattr(_module, name) for name in _module.__annotations__}
