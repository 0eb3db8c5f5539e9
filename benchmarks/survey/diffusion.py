"""Each 2D and 3D transformer of diffusers on the meta device, at its default sizes but with few layers."""

import copy
import inspect
import re
from typing import Any

import diffusers
import torch
from torch import nn

from benchmarks.survey.arguments import made_on
from benchmarks.survey.cut import drop_repeated_layers
from benchmarks.survey.diffusion_calls import CALLS
from benchmarks.survey.groups import ROWS


def _family(class_name: str) -> str:
    """Flux for FluxTransformer2DModel. The plain Transformer2DModel keeps its name."""
    return re.sub("Transformer[23]DModel$", "", class_name) or class_name


FAMILIES = {_family(name): name for name in dir(diffusers) if re.search("Transformer[23]DModel$", name)}
WARM_UP = "Allegro"
ROWS_ON_ZEROS = ROWS
_STACK_NAMES = r"(\w+_)?blocks|layers|(double|single)_stream_\w+"
_IN_A_UNET = {"in_channels": 1280, "num_attention_heads": 20, "attention_head_dim": 64, "cross_attention_dim": 2048}
_IN_A_UNET |= {"num_layers": 2, "use_linear_projection": True}
# What the defaults lack or contradict. Some have a new kind of layer late in the stack, so cannot be cut later.
REPAIRS: dict[str, dict[str, Any]] = {
    "BriaFibo2": {"n_layers": 3, "injection_layer_ids": (2,)},
    "Cosmos": {"concat_padding_mask": False},  # which would need torchvision
    "DreamLite": _IN_A_UNET,
    "EasyAnimate": {"in_channels": 16, "out_channels": 16, "patch_size": 2},
    "HiDreamImage": {"patch_size": 2, "in_channels": 16, "caption_channels": [4096, 4096]}
    | {"axes_dims_rope": (64, 32, 32), "llama_layers": [0] * 48},
    "HunyuanVideoFramepack": {"has_image_proj": True, "has_clean_x_embedder": True},
    "Latte": {"in_channels": 4, "out_channels": 8, "patch_size": 2, "num_layers": 2, "attention_head_dim": 72}
    | {"cross_attention_dim": 1152, "caption_channels": 4096, "norm_type": "ada_norm_single"},
    "Mochi": {"num_layers": 3},
    "OmniGen": {"rope_scaling": {"short_factor": [1.0] * 48, "long_factor": [1.0] * 48}},
    "PixArt": {"caption_channels": 4096, "use_additional_conditions": False},
    "SD3": {"num_layers": 3},
    "Transformer2DModel": _IN_A_UNET,
    "WanVACE": {"num_layers": 2, "vace_layers": [0, 1]},
}


def build(family: str) -> nn.Module:
    with torch.device("meta"):
        model = getattr(diffusers, FAMILIES[family])(**copy.deepcopy(REPAIRS.get(family, {})))
    _cast_as_when_loaded(model)
    drop_repeated_layers(model, _STACK_NAMES, in_stages=True)
    return model.eval()


def _cast_as_when_loaded(model: Any) -> None:
    """What a checkpoint holds becomes bf16, but for the modules that the class keeps in fp32."""
    kept = set(model._keep_in_fp32_modules or ())
    cast = {
        name: tensor.bfloat16()
        for name, tensor in model.state_dict().items()
        if tensor.is_floating_point() and kept.isdisjoint(name.split("."))
    }
    model.load_state_dict(cast, strict=False, assign=True)


def inputs(model: Any, rows: int, device: str) -> dict[str, Any]:
    """`rows` is not used, since the size of a latent is part of the family's call."""
    family = _family(type(model).__name__)
    if family not in CALLS:
        raise NotImplementedError("the survey has no call for this family")
    as_tuple = {"return_dict": False} if "return_dict" in inspect.signature(model.forward).parameters else {}
    return made_on(device, CALLS[family] | as_tuple)
