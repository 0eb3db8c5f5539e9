"""Settings, read when a graph is compiled. Assign them, or scope them with `fused_norm.config.patch(...)`."""

import os
import sys
from typing import TYPE_CHECKING

from fused_norm.compat import install_config_module

# The rules. With one switched off, its sites go to the next rule or stay with Inductor.
gemm_norm: bool = True
next_gemm: bool = True
add_norm: bool = True
plain_norm: bool = True
norm_quant: bool = True
activation_quant: bool = True
rope: bool = True
gated_norm: bool = True
backward: bool = True

# Each row's result from our kernels is the same in any batch. This also skips the profitability check.
batch_invariant: bool = False

# A chip such as "sm_90". Graphs of CPU tensors are rewritten as for that chip, and run each kernel's reference.
emulate: str | None = None

# Skips the profitability check, never a correctness guard.
force: bool = False

# Where to write each graph before and after, their diff, and its report.
dump_dir: str | os.PathLike[str] | None = os.environ.get("FUSED_NORM_DUMP") or None

if TYPE_CHECKING:
    from torch.utils._config_typing import *  # noqa: F403

install_config_module(sys.modules[__name__])
