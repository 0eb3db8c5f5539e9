"""A torch.compile backend that rewrites normalisation into CuTe DSL kernels.

The names in `__all__` are the public interface. Every submodule but `config` is internal.
"""

from fused_norm import fork_safety as _fork_safety  # noqa: F401 (must come first)

# isort: split
from fused_norm import backend as _backend
from fused_norm import config
from fused_norm.backend import fused_norm_backend
from fused_norm.dry_run import explain
from fused_norm.functional import (
    fused_add_rms_norm,
    fused_add_rms_norm_quant,
    gemm_rms,
    layer_norm,
    override_aten,
    rms_final_reduce,
    rms_norm,
)
from fused_norm.passes import hook as _hook
from fused_norm.report import Report, Site, record

__all__ = [
    "Report",
    "Site",
    "config",
    "explain",
    "fused_add_rms_norm",
    "fused_add_rms_norm_quant",
    "fused_norm_backend",
    "gemm_rms",
    "layer_norm",
    "override_aten",
    "record",
    "rms_final_reduce",
    "rms_norm",
]

_hook.install()
_backend.register()
