"""A decoding loop for transformers' `generate`. Only a call of it imports transformers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_norm.backend import fused_norm_backend


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    backend: str | Callable[..., Any] = fused_norm_backend,
    **model_kwargs: Any,
) -> Any:
    """Pass this as `model.generate(..., custom_generate=fused_norm.generate)`. `backend` compiles the step."""
    from fused_norm.generation.loop import run
    from fused_norm.generation.request import Request

    return run(
        Request.of(model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs), backend
    )
