"""Inductor's settings that promise something about results. A version that lacks one has made no such promise."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config as inductor_config

# With the value that promises nothing, and what any other asks for.
_EAGER_NUMERICS: dict[str, tuple[Any, str]] = {
    "numerics": ("default", "arithmetic and order of summation"),
    "strict_reduction": (False, "order of summation"),
    "emulate_precision_casts": (False, "intermediate roundings"),
    "eager_numerics.division_rounding": (False, "rounding of quotients"),
    "eager_numerics.disable_ftz": (False, "subnormal numbers"),
    "eager_numerics.use_pytorch_libdevice": (False, "exp, tanh and erf"),
    "fallback_by_default": (False, "own kernels"),
}


def unsupported_setting() -> str | None:
    """Why no kernel of ours may run in the graph that is being compiled."""
    if _setting("fx_wrapper"):
        return "Inductor's setting fx_wrapper cannot call the kernels' launchers"
    if wants_cpp() and _setting("aot_inductor.use_runtime_constant_folding"):
        return "under AOTInductor's use_runtime_constant_folding, the folded graph cannot call the kernels' launchers"
    if wants_cpp() and torch.version.cuda and tuple(map(int, torch.version.cuda.split("."))) < (12, 8):
        return "cpp_wrapper and AOTInductor load the kernels only with a PyTorch built for CUDA 12.8 or later"
    for name, (neutral, promise) in _EAGER_NUMERICS.items():
        if _setting(name, neutral) != neutral:
            return f"Inductor's setting {name} asks for eager's {promise}"
    return None


def wants_cpp() -> bool:
    """Under `cpp_wrapper` and AOTInductor."""
    return bool(_setting("cpp_wrapper"))


def wants_batch_invariance(patches: Mapping[str, Any]) -> bool:
    return bool(patches.get("batch_invariant", _setting("batch_invariant")))


def forbids_timing() -> bool:
    """Whether the bits must not depend on which kernel happened to be timed as fastest."""
    is_deterministic = _setting("deterministic") or torch.are_deterministic_algorithms_enabled()
    return is_deterministic or not _setting("triton.enable_fp_fusion", True)


def _setting(name: str, otherwise: Any = False) -> Any:
    try:
        return operator.attrgetter(name)(inductor_config)
    except AttributeError:
        return otherwise
