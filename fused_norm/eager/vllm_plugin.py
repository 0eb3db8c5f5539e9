"""Lets our passes run under vLLM's compiler, and registers the provider "fused_norm" for its norm ops.

vLLM calls `register` through an entry point. In its compile modes 1 and 2, Dynamo traces the provider's functions.
"""

import functools
import importlib.util
import logging
import operator
import os
from typing import Any

import torch
from torch import Tensor

from fused_norm import fingerprint, support
from fused_norm.compat import flag
from fused_norm.eager import rows
from fused_norm.eager.norm import norm
from fused_norm.kernels.rows.config import WIDEST_IN_REGISTERS
from fused_norm.kernels.units import DTYPES
from fused_norm.ops import building
from fused_norm.ops.rows import rows as rows_op
from fused_norm.ops.shapes import same_shape
from fused_norm.program.library import add_norm

log = logging.getLogger(__name__)

_NAME = "fused_norm"
_FUSIONS_OF_NORMS = (
    "fuse_norm_quant", "fuse_allreduce_rms", "enable_sp", "enable_qk_norm_rope_fusion", "fuse_act_padding",
    "fuse_mla_dual_rms_norm", "fuse_qk_norm_rope_kvcache",
)  # fmt: skip


@functools.cache
def register() -> None:
    """It may be called several times in a process. It starts no CUDA, since vLLM forks afterwards."""
    _join_cache_key()
    building.on_failure.append(_stop_caching)
    if importlib.util.find_spec("vllm.ir"):
        _show_norms_to_our_passes()
        _register_provider()


def _runs_our_passes(compilation: Any) -> bool:
    is_our_backend = compilation.backend.partition(".")[0] == _NAME  # by its name, or by its path
    return (is_our_backend or flag.is_on(compilation.inductor_compile_config)) and not support.problem


def _show_norms_to_our_passes() -> None:
    """By default vLLM keeps its norms as opaque ops until after our passes have run. Its own fusions need that."""
    from vllm.config import VllmConfig

    fill_in_defaults = VllmConfig.__post_init__

    @functools.wraps(fill_in_defaults)
    def post_init(self: Any) -> None:
        is_unset = self.compilation_config.ir_enable_torch_wrap is None
        fill_in_defaults(self)
        compilation = self.compilation_config
        if is_unset and compilation.ir_enable_torch_wrap and _runs_our_passes(compilation):
            if theirs := [name for name in _FUSIONS_OF_NORMS if getattr(compilation.pass_config, name, False)]:
                log.warning("vLLM's %s keeps the norms; set ir_enable_torch_wrap=False to give them to us", theirs[0])
            else:
                compilation.ir_enable_torch_wrap = False

    VllmConfig.__post_init__ = post_init


def _join_cache_key() -> None:
    """vLLM loads compiled graphs by a key of its own, before Inductor and our passes are asked."""
    from vllm.config import CompilationConfig

    name = "compile_factors" if hasattr(CompilationConfig, "compile_factors") else "compute_hash"  # as in 0.26
    vllms_key = getattr(CompilationConfig, name)

    @functools.wraps(vllms_key)
    def key(self: Any) -> dict[str, Any] | str:
        theirs = vllms_key(self)
        if not _runs_our_passes(self):
            return theirs
        ours = fingerprint.of_compiles()
        return theirs + ours if isinstance(theirs, str) else theirs | {_NAME: ours}

    setattr(CompilationConfig, name, key)


def _stop_caching() -> None:
    """Its key was made before the build failed. It reads this again before it stores each graph."""
    from vllm import envs

    os.environ.setdefault("VLLM_USE_AOT_COMPILE", str(int(envs.VLLM_USE_AOT_COMPILE)))  # or it would change midway
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"


def _register_provider() -> None:
    from vllm.ir import ops

    supported = torch.version.cuda is not None and importlib.util.find_spec("cutlass") is not None
    for op, function, supports_args in [
        (ops.rms_norm, rms_norm, supports_rms_norm),
        (ops.fused_add_rms_norm, fused_add_rms_norm, supports_fused_add_rms_norm),
    ]:
        provider = op.register_impl(_NAME, supported=supported, supports_args=supports_args)(function)
        # vLLM's compile cache would look at this file alone, but its generated code calls into all the package.
        provider.uuid = fingerprint.of_source


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
    return _run(x, None, weight, epsilon)[0]


def fused_add_rms_norm(
    x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> tuple[Tensor, Tensor]:
    y, h = _run(x, x_residual, weight, epsilon)
    return y, h


def _run(x: Tensor, residual: Tensor | None, weight: Tensor | None, epsilon: float) -> Any:
    """vLLM compiles without our pass, so where it traces this it gets the op that the pass would have left."""
    if not torch.compiler.is_compiling() and rows.are_plain(x, residual, weight):
        return norm(x, residual, weight, None, epsilon)
    program = _program(x.dtype, None if residual is None else residual.dtype, None if weight is None else weight.dtype)
    inputs = [each for each in (x, residual, weight) if each is not None]
    return rows_op(inputs, program, [epsilon], [], [], fingerprint=_source())


def supports_rms_norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return supports_fused_add_rms_norm(x, None, weight, epsilon, variance_size)


def supports_fused_add_rms_norm(
    x: Tensor, x_residual: Tensor | None, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if variance_size is not None or not x.ndim or type(x.shape[-1]) is not int:
        return False
    width = operator.index(x.shape[-1])  # Dynamo passes a symbolic size off as an int; this makes it one
    for tensor, shape in (x, x.shape), (x_residual, x.shape), (weight, x.shape[-1:]):
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES or tensor.device != x.device or not same_shape(tensor.shape, shape):
            return False
        if not (tensor.is_contiguous() or (tensor.ndim == 2 and tensor.stride(1) == 1 and tensor.stride(0) >= width)):
            return False
    return 0 < width <= _widest_row(x.device)


@torch.compiler.assume_constant_result
def _widest_row(device: torch.device) -> int:
    """Dynamo cannot trace the questions to the driver and the DSL."""
    target = rows.target_of(device)
    return WIDEST_IN_REGISTERS * target.chip.max_cluster if target else 0


@torch.compiler.assume_constant_result
def _program(x: torch.dtype, residual: torch.dtype | None, weight: torch.dtype | None) -> str:
    return add_norm(x, residual, weight, y=x, h=residual and x).to_text()


@torch.compiler.assume_constant_result
def _source() -> str:
    return fingerprint.of_source()
