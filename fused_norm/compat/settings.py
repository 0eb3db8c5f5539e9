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
    if _setting("cpp_wrapper") or _setting("fx_wrapper"):
        return "cpp_wrapper, fx_wrapper and AOTInductor cannot call the kernels' Python launcher"
    for name, (neutral, promise) in _EAGER_NUMERICS.items():
        if _setting(name, neutral) != neutral:
            return f"Inductor's setting {name} asks for eager's {promise}"
    return None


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
