"""Each vision encoder of transformers on the meta device, at its default sizes but with few layers."""

import copy
import inspect
import math
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from benchmarks.survey.arguments import floats, integers, made_on
from benchmarks.survey.cut import STACK_NAMES, drop_repeated_layers
from benchmarks.survey.groups import ROWS

_TOWERS = [family for family in modeling_auto.MODEL_MAPPING_NAMES if family.endswith(("_vision", "_vision_model"))]
# A family in several mappings takes the last.
FAMILIES = {
    family: auto_class
    for names, auto_class in [
        (modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES, transformers.AutoBackbone),
        (_TOWERS, transformers.AutoModel),
        (modeling_auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForVideoClassification),
        (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForImageClassification),
    ]
    for family in names
}
WARM_UP = "vit"
ROWS_ON_ZEROS = ROWS
# What a default config lacks or contradicts. Where a mapping has several classes, `architectures` picks one.
REPAIRS: dict[str, dict[str, Any]] = {
    "aya_vision": {"vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 14}},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "4/8"},
    "levit": {"architectures": ["LevitForImageClassification"]},
    "minicpm_ocr_vision": {"insert_layer_id": 0},
    "minicpmv4_7_vision": {"insert_layer_id": 0},
    "perceiver": {"architectures": ["PerceiverForImageClassificationLearned"], "image_size": 224, "d_model": 512},
}
_SIDE = 24  # in patches, for the towers that take images of any size


def build(family: str) -> nn.Module:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(REPAIRS.get(family, {})))
        model = FAMILIES[family].from_config(config, dtype=torch.bfloat16)
    if hasattr(config, "vision_config") and "input_ids" in inspect.signature(model.forward).parameters:
        model = model.get_encoder("image")
    drop_repeated_layers(model, f"{STACK_NAMES}|self_attends|(spatial|temporal)_layers", in_stages=True)
    if FAMILIES[family] is transformers.AutoBackbone:
        _read_the_last_layer_left(model)
    return model.eval()


def _read_the_last_layer_left(backbone: Any) -> None:
    """A backbone that returns a dropped layer's features returns nothing, and all its norms are dead code."""
    depth = getattr(backbone.config, "num_hidden_layers", None)
    if depth and backbone.out_indices[-1] > depth:
        backbone.out_indices = backbone.config.out_indices = [depth]


def inputs(model: Any, rows: int, device: str) -> dict[str, Any]:
    config = getattr(model.config, "vision_config", model.config)
    first, *others = inspect.signature(model.forward).parameters
    if first == "input_ids":  # ImageGPT's pixels are tokens
        return made_on(device, {first: integers(max(1, rows // config.n_positions), config.n_positions)})
    images = max(1, rows // _SIDE**2)
    layouts = {
        "grid_thw": integers(images, 3, value=[1, _SIDE, _SIDE]),
        "image_grid_thw": integers(images, 3, value=[1, _SIDE, _SIDE]),
        "merge_sizes": integers(images, value=1),
        "pixel_position_ids": integers(images, _SIDE**2, 2, value=[divmod(n, _SIDE) for n in range(_SIDE**2)]),
        "spatial_shapes": integers(images, 2, value=_SIDE),
        "target_sizes": integers(images, 2, value=_SIDE),
    }
    layout = {name: layouts[name] for name in others if name in layouts}
    if "spatial_shapes" in layout:
        layout["pixel_attention_mask"] = integers(images, _SIDE**2, value=1)
    shape = _as_patches(config, images, layout) if layout else _as_images(config, rows)
    return made_on(device, {first: floats(*shape)} | layout)


def _as_images(config: Any, rows: int) -> tuple[int, ...]:
    height, width = _pair(getattr(config, "image_size", None) or 224)
    frames = []
    if config.model_type in modeling_auto.MODEL_FOR_VIDEO_CLASSIFICATION_MAPPING_NAMES:
        frames = [getattr(config, "num_frames", None) or config.frames_per_clip]
    tokens = math.prod(frames) * height * width // math.prod(_pair(getattr(config, "patch_size", None) or 16))
    return max(1, rows // tokens), *frames, 3, height, width


def _as_patches(config: Any, images: int, layout: Collection[str]) -> tuple[int, ...]:
    height, width = _pair(config.patch_size)
    patches = images * _SIDE**2
    if "target_sizes" in layout:  # MiniCPM lays them side by side
        return 1, 3, height, patches * width
    if "spatial_shapes" in layout or "pixel_position_ids" in layout:
        return images, _SIDE**2, 3 * height * width
    if config.model_type == "kimi_k25_vision":
        return patches, 3, height, width
    frames = getattr(config, "temporal_patch_size", getattr(config, "patch_temporal", 1))
    if config.model_type == "inkling2_vision":  # its grid counts merged patches
        return patches, frames, config.spatial_merge_size * height, config.spatial_merge_size * width, 3
    return patches, 3 * frames * height * width


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])
