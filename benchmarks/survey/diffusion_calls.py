"""The arguments of one denoising step in each family: a few thousand tokens of image or video, and a prompt.

The batch is two where the family's pipeline puts both halves of guidance in one call.
"""

from typing import Any

import torch

from benchmarks.survey.arguments import floats, integers, mask, span

_PROMPT = 256
_TOKENS = 4096
_JOINT = _PROMPT + _TOKENS
_SOUND = 128
_GRID = 1, 64, 64
_VIDEO = 4, 64, 64  # frames, height and width; patches of 2 x 2 make `_TOKENS` of it
_SMALL_VIDEO = 4, 32, 32  # the same for patches of one


def _step(latent: tuple[int, ...], prompt_width: int, prompt: int = _PROMPT, **others: Any) -> dict[str, Any]:
    batch = latent[0]
    given = {"hidden_states": floats(*latent), "encoder_hidden_states": floats(batch, prompt, prompt_width)}
    return given | {"timestep": floats(batch)} | others


def _masked(latent: tuple[int, ...], prompt_width: int, **others: Any) -> dict[str, Any]:
    return _step(latent, prompt_width, encoder_attention_mask=mask(latent[0], _PROMPT), **others)


def _like_flux(channels: int, prompt_width: int, axes: int = 3, **others: Any) -> dict[str, Any]:
    ids: dict[str, Any] = {"img_ids": floats(_TOKENS, axes), "txt_ids": floats(_PROMPT, axes)}
    return _step((1, _TOKENS, channels), prompt_width, **ids, **others)


def _sizes(batch: int, *names: str) -> dict[str, Any]:
    return dict.fromkeys(names, floats(batch, 2))


def _packed(**parts: int) -> dict[str, Any]:
    """MiniMax's one sequence, with the rows of each modality in turn."""
    total, start = sum(parts.values()), 0
    given = {"timestep_indices": integers(total), "token_tags": integers(total), "position_ids": integers(total, 3)}
    for name, rows in parts.items():
        given[f"{name}_indices"] = span(start, start + rows)
        start += rows
    return given


_WAN = _step((1, 16, *_VIDEO), 4096)
_COG_VIDEO = _step((2, 2, 16, 60, 90), 4096, prompt=226)
_IN_A_UNET = {"hidden_states": floats(4, 1280, 32, 32), "encoder_hidden_states": floats(4, 77, 2048)}
_HUNYUAN_VIDEO = _masked((1, 16, *_VIDEO), 4096, pooled_projections=floats(1, 768), guidance=floats(1))
_LTX_GRID = dict(zip(("num_frames", "height", "width"), _SMALL_VIDEO, strict=True))
_PER_FRAME: dict[str, Any] = {"timestep": floats(1, 4), "r_timestep": floats(1, 4)}

CALLS: dict[str, dict[str, Any]] = {
    "Allegro": _masked(
        (2, 4, *_VIDEO),
        4096,
        image_rotary_emb=(
            ((floats(64, 32, dtype=torch.float32),) * 2,) * 3,
            (integers(1, _TOKENS),) * 3,
        ),
    ),
    "AnyFlow": _step((1, 4, 16, 64, 64), 4096, **_PER_FRAME),
    "AnyFlowFAR": _step((1, 4, 16, 64, 64), 4096, **_PER_FRAME, chunk_partition=[1, 3]),
    "AuraFlow": _step((4, 4, 64, 64), 2048),
    "Bria": _like_flux(64, 4096),
    "BriaFibo": _like_flux(64, 4096, text_encoder_layers=[floats(1, _PROMPT, 2048)] * 57),
    "BriaFibo2": _step((1, 32, 128, 128), 7680, encoder_hidden_states=floats(1, 2, _PROMPT, 7680)),
    "Chroma": _like_flux(64, 4096),
    "ChronoEdit": _WAN,
    "CogVideoX": _COG_VIDEO,
    "CogView3Plus": _step((2, 16, 128, 128), 4096, **_sizes(2, "original_size", "target_size", "crop_coords")),
    "CogView4": _step((1, 16, 128, 128), 4096, **_sizes(1, "original_size", "target_size", "crop_coords")),
    "ConsisID": _COG_VIDEO,
    "Cosmos": _step((1, 16, *_VIDEO), 1024),
    "DiT": {"hidden_states": floats(32, 4, 32, 32), "timestep": integers(32), "class_labels": integers(32)},
    "DreamLite": _IN_A_UNET,
    "EasyAnimate": _step((2, 16, *_VIDEO), 3584),
    "ErnieImage": {
        "hidden_states": floats(1, 128, 64, 64),
        "timestep": floats(1),
        "text_bth": floats(1, _PROMPT, 2560),
        "text_lens": integers(1, value=_PROMPT),
    },
    "Flux": _like_flux(64, 4096, pooled_projections=floats(1, 768)),
    "Flux2": _like_flux(128, 15360, axes=4, guidance=floats(1)),
    "Flux3": _like_flux(128, 20480, axes=4),
    "GlmImage": _step(
        (1, 16, 128, 128),
        1472,
        prior_token_id=integers(1, _TOKENS),
        prior_token_drop=mask(1, _TOKENS, value=False),
        **_sizes(1, "target_size", "crop_coords"),
    ),
    "Helios": _WAN,
    "HiDreamImage": {
        "hidden_states": floats(2, 16, 128, 128),
        "timesteps": floats(2),
        "encoder_hidden_states_t5": floats(2, 128, 4096),
        "encoder_hidden_states_llama3": floats(1, 2, 128, 4096),
        "pooled_embeds": floats(2, 2048),
    },
    "HunyuanImage": _masked((1, 64, 64, 64), 3584),
    "HunyuanVideo": _HUNYUAN_VIDEO,
    "HunyuanVideo15": _masked(
        (1, 65, *_SMALL_VIDEO),
        3584,
        encoder_hidden_states_2=floats(1, _PROMPT, 1472),
        encoder_attention_mask_2=mask(1, _PROMPT),
        image_embeds=floats(1, 729, 1152),
    ),
    "HunyuanVideoFramepack": _HUNYUAN_VIDEO
    | {"image_embeds": floats(1, 729, 1152), "indices_latents": span(1, 5)}
    | {"latents_clean": floats(1, 16, 1, 64, 64), "indices_latents_clean": span(0, 1)}
    | {"latents_history_2x": floats(1, 16, 2, 64, 64), "indices_latents_history_2x": span(5, 7)}
    | {"latents_history_4x": floats(1, 16, 4, 64, 64), "indices_latents_history_4x": span(7, 11)},
    "Ideogram4": _step(
        (1, _JOINT, 128),
        53248,
        prompt=_JOINT,
        position_ids=integers(1, _JOINT, 3),
        segment_ids=integers(1, _JOINT),
        indicator=integers(1, _JOINT),
    ),
    "JoyImageEdit": _WAN,
    "JoyImageEditPlus": _step((1, _TOKENS, 16, 1, 2, 2), 4096, shape_list=[[_GRID]]),
    "Kandinsky5": _step(
        (1, *_VIDEO, 4),
        3584,
        pooled_projections=floats(1, 768),
        visual_rope_pos=[span(0, size) for size in _SMALL_VIDEO],
        text_rope_pos=span(0, _PROMPT),
    ),
    "Kandinsky6": _step(
        (1, *_VIDEO, 33), 3584, pooled_projections=floats(1, 768), audio_hidden_states=floats(1, _SOUND, 20)
    ),
    "Kandinsky6SR": {"hidden_states": floats(1, *_SMALL_VIDEO, 129), "timestep": floats(1)},
    "Krea2": _step(
        (1, _TOKENS, 64), 2560, encoder_hidden_states=floats(1, _PROMPT, 12, 2560), position_ids=integers(_JOINT, 3)
    ),
    "LTX2Video": _step(
        (2, _TOKENS, 128),
        3840,
        audio_hidden_states=floats(2, _SOUND, 128),
        audio_encoder_hidden_states=floats(2, _PROMPT, 3840),
        audio_num_frames=_SOUND,
        **_LTX_GRID,
    ),
    "LTXVideo": _masked((2, _TOKENS, 128), 4096, **_LTX_GRID),
    "Latte": _step((2, 4, 16, 32, 32), 4096),
    "LongCatImage": _like_flux(64, 3584),
    "Lumina2": _masked((1, 16, 128, 128), 1024),
    "MiniMaxH3": _step(
        (1, _TOKENS, 96),
        5120,
        audio_hidden_states=floats(1, _SOUND, 32),
        **_packed(text=_PROMPT, audio=_SOUND, video=_TOKENS),
    ),
    "MiniMaxH3Image": _step((1, _TOKENS, 96), 5120, pdd_step_index=0, **_packed(text=_PROMPT, image=_TOKENS)),
    "Mochi": _masked((2, 12, *_VIDEO), 4096),
    "MotifVideo": _masked((1, 33, *_VIDEO), 4096),
    "NucleusMoEImage": _step((1, _TOKENS, 64), 3584, img_shapes=[_GRID]),
    "OmniGen": {
        "hidden_states": floats(2, 4, 128, 128),
        "timestep": floats(2),
        "input_ids": integers(2, _PROMPT),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": integers(2, _JOINT + 1, _JOINT + 1, value=1),
        "position_ids": integers(2, _JOINT + 1),
    },
    "OvisImage": _like_flux(64, 2048),
    "PAN2": _step((1, 97, *_VIDEO), 4096),
    "PRX": _step((2, 16, 128, 128), 2304),
    "PixArt": _masked((2, 4, 128, 128), 4096),
    "QwenImage": _step((1, _TOKENS, 64), 3584, img_shapes=[[_GRID]]),
    "QwenImage21": _step(
        (1, _TOKENS, 64),
        4096,
        img_shapes=[[_GRID]],
        img_mask=mask(1, _PROMPT + _TOKENS // 4, value=[False] * _PROMPT + [True] * (_TOKENS // 4)),
    ),
    "SD3": _step((2, 16, 128, 128), 4096, pooled_projections=floats(2, 2048)),
    "Sana": _masked((2, 32, 64, 64), 2304),
    "SanaVideo": _masked((2, 16, *_VIDEO), 2304),
    "SanaWM": _masked((1, 128, *_SMALL_VIDEO), 2304, timestep=floats(1, 1, 4)),
    "SanaWMLTX2Refiner": _step(
        (1, _TOKENS, 128),
        3840,
        timestep=floats(1, _TOKENS),
        video_rotary_emb=(floats(1, _TOKENS, 4096, dtype=torch.float32),) * 2,
    ),
    "SkyReelsV2": _WAN,
    "Transformer2DModel": _IN_A_UNET,
    "Wan": _WAN,
    "WanAnimate": _step(
        (1, 36, *_VIDEO),
        4096,
        encoder_hidden_states_image=floats(1, 257, 1280),
        pose_hidden_states=floats(1, 16, 3, 64, 64),
        face_pixel_values=floats(1, 3, 9, 512, 512),
    ),
    "WanVACE": _WAN | {"control_hidden_states": floats(1, 96, *_VIDEO), "control_hidden_states_scale": floats(2)},
    "ZImage": {"x": [floats(16, 1, 128, 128)], "t": floats(1), "cap_feats": [floats(_PROMPT, 2560)]},
}
