"""A torch.compile backend that rewrites normalisation into CuTe DSL kernels.

The names in `__all__` are the public interface. Every submodule but `config` is internal.
"""

from fused_norm import support as _support  # noqa: F401 (must come first)

# isort: split
from fused_norm import config
from fused_norm import ways_in as _ways_in
from fused_norm.backend import fused_norm_backend
from fused_norm.functional import (
    fused_add_rms_norm,
    fused_add_rms_norm_quant,
    gemm_rms,
    layer_norm,
    override_aten,
    rms_final_reduce,
    rms_norm,
)
from fused_norm.generation import generate
from fused_norm.report import Report, Site, record
from fused_norm.ways_in import explain

__all__ = [
    "Report",
    "Site",
    "config",
    "explain",
    "fused_add_rms_norm",
    "fused_add_rms_norm_quant",
    "fused_norm_backend",
    "gemm_rms",
    "generate",
    "layer_norm",
    "override_aten",
    "record",
    "rms_final_reduce",
    "rms_norm",
]

_ways_in.install()
