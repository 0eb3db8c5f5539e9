"""Random arguments for one denoising step of a diffusers model, in the widths that its config gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fused_norm.cli.errors import USE_THE_API, CommandError
from fused_norm.cli.shapes import Inputs, Sizes, describe_shape

_USUAL_SIDE = 64
_USUAL_PROMPT = 256
_FRAMES = 4


@dataclass(frozen=True)
class _Step:
    config: Any
    batch: int
    side: int
    prompt_length: int

    def image(self) -> Tensor:
        return torch.randn(self.batch, self.config.in_channels, self.side, self.side)

    def video(self) -> Tensor:
        return torch.randn(self.batch, self.config.in_channels, _FRAMES, self.side, self.side)

    def sequence(self, frames: int = 1) -> Tensor:
        return torch.randn(self.batch, frames * self.side**2, self.config.in_channels)

    def vectors(self, *shape: int) -> Tensor:
        return torch.rand(self.batch, *shape)

    def prompted(self, latent: Tensor, width: int, /, **others: Any) -> dict[str, Any]:
        prompt = torch.randn(self.batch, self.prompt_length, width)
        guidance = {"guidance": self.vectors()} if getattr(self.config, "guidance_embeds", False) else {}
        return dict(hidden_states=latent, encoder_hidden_states=prompt, timestep=self.vectors(), **guidance, **others)

    def masked(self, latent: Tensor, width: int, /, **others: Any) -> dict[str, Any]:
        mask = torch.ones(self.batch, self.prompt_length, dtype=torch.bool)
        return self.prompted(latent, width, encoder_attention_mask=mask, **others)

    def pooled(self) -> Tensor:
        return self.vectors(self.config.pooled_projection_dim)


def _with_position_ids(step: _Step, **others: Any) -> dict[str, Any]:
    axes = len(step.config.axes_dims_rope)
    ids = {"img_ids": torch.rand(step.side**2, axes), "txt_ids": torch.rand(step.prompt_length, axes)}
    return step.prompted(step.sequence(), step.config.joint_attention_dim, **ids, **others)


def _dit(step: _Step) -> dict[str, Any]:
    timestep, labels = torch.randint(step.config.num_embeds_ada_norm, (2, step.batch))
    return {"hidden_states": step.image(), "timestep": timestep.clone(), "class_labels": labels.clone()}


def _pixart(step: _Step) -> dict[str, Any]:
    width = step.config.caption_channels or step.config.cross_attention_dim
    conditions = {"resolution": step.vectors(2), "aspect_ratio": step.vectors(1)}
    return step.masked(step.image(), width, added_cond_kwargs=conditions)


def _unet(step: _Step) -> dict[str, Any]:
    config = step.config
    arguments = step.prompted(step.image(), config.encoder_hid_dim or config.cross_attention_dim)
    if config.addition_embed_type == "text_time":  # SDXL: six sizes and offsets, and the pooled prompt
        width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        arguments["added_cond_kwargs"] = {"time_ids": step.vectors(6), "text_embeds": step.vectors(width)}
    return {"sample": arguments.pop("hidden_states")} | arguments


# Each starts with its latent.
CALLS: dict[str, Callable[[_Step], dict[str, Any]]] = {
    "AuraFlowTransformer2DModel": lambda step: step.prompted(step.image(), step.config.joint_attention_dim),
    "ChromaTransformer2DModel": _with_position_ids,
    "DiTTransformer2DModel": _dit,
    "Flux2Transformer2DModel": _with_position_ids,
    "FluxTransformer2DModel": lambda step: _with_position_ids(step, pooled_projections=step.pooled()),
    "HunyuanVideoTransformer3DModel": lambda step: step.masked(
        step.video(), step.config.text_embed_dim, pooled_projections=step.pooled()
    ),
    "LTXVideoTransformer3DModel": lambda step: step.masked(
        step.sequence(_FRAMES), step.config.caption_channels, num_frames=_FRAMES, height=step.side, width=step.side
    ),
    "PixArtTransformer2DModel": _pixart,
    "QwenImageTransformer2DModel": lambda step: step.prompted(
        step.sequence(), step.config.joint_attention_dim, img_shapes=[[(1, step.side, step.side)]] * step.batch
    ),
    "SD3Transformer2DModel": lambda step: step.prompted(
        step.image(), step.config.joint_attention_dim, pooled_projections=step.pooled()
    ),
    "SanaTransformer2DModel": lambda step: step.masked(step.image(), step.config.caption_channels),
    "UNet2DConditionModel": _unet,
    "WanTransformer3DModel": lambda step: step.prompted(step.video(), step.config.text_dim),
}


def diffusers_inputs(class_name: str, config: Any, sizes: Sizes) -> Inputs:
    if class_name not in CALLS:
        raise CommandError(f"cannot make up the arguments that {class_name} takes: {USE_THE_API}")
    own_side = getattr(config, "sample_size", None)
    side = sizes.side or (own_side if isinstance(own_side, int) else _USUAL_SIDE)
    step = _Step(config, sizes.batch, side, sizes.tokens or _USUAL_PROMPT)
    with torch.device("meta"):
        arguments = CALLS[class_name](step)
    is_prompted = "encoder_hidden_states" in arguments
    sizes.allow_only(class_name, "--size", *["--tokens"] * is_prompted)
    description = describe_shape("a latent", next(iter(arguments.values())).shape)
    description += f" and a prompt of {step.prompt_length}" * is_prompted
    return Inputs(description, lambda: CALLS[class_name](step))
