"""Whole forward passes of vision, audio, text and diffusion models, unedited and with seeded weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.kernels.rows import both_backends
from fused_norm.cli.timing import microseconds, peak_bytes

Job = tuple[torch.nn.Module, dict[str, Any]]
LAYERS = 6


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _vision(name: str) -> Job:
    import timm

    return timm.create_model(name, depth=LAYERS, img_size=224), {"x": _noise(128, 3, 224, 224)}


def _bert() -> Job:
    config = transformers.BertConfig(num_hidden_layers=LAYERS)
    return transformers.BertModel(config), {"input_ids": torch.randint(config.vocab_size, (64, 256))}


def _whisper() -> Job:
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 768, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072, "encoder_layers": LAYERS}
    return WhisperEncoder(transformers.WhisperConfig(**sizes)), {"input_features": _noise(16, 80, 3000)}


def _experts() -> Job:
    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, head_dim=128, vocab_size=4096, use_cache=False)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": torch.randint(config.vocab_size, (2, 2048))}


def _denoising(model: torch.nn.Module, latents: Tensor, text_tokens: int, pooled: int, **more: Tensor) -> Job:
    batch = len(latents)
    conditions = {
        "encoder_hidden_states": _noise(batch, text_tokens, 4096),
        "pooled_projections": _noise(batch, pooled),
    }
    return model, {"hidden_states": latents, "timestep": _noise(batch), **conditions, **more}


def _flux() -> Job:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2)
    return _denoising(model, _noise(1, 4096, 64), 512, 768, img_ids=_noise(4096, 3), txt_ids=_noise(512, 3))


def _sd3() -> Job:
    from diffusers import SD3Transformer2DModel

    model = SD3Transformer2DModel(num_layers=4, num_attention_heads=24, caption_projection_dim=1536, qk_norm="rms_norm")
    return _denoising(model, _noise(2, 16, 128, 128), 333, 2048)


JOBS: dict[str, Callable[[], Job]] = {
    "vit": partial(_vision, "vit_base_patch16_224"),
    "dinov2": partial(_vision, "vit_base_patch14_dinov2"),
    "bert": _bert,
    "whisper": _whisper,
    "qwen3-30b-a3b": _experts,
    "flux": _flux,
    "sd3": _sd3,
}


@torch.no_grad()
def beside_stock(name: str) -> dict:
    with torch.device("meta"):
        JOBS[name]()  # imports take long, and need no GPU
    torch.manual_seed(0)
    with card.exclusive(), fused_norm.record() as report:
        with torch.device("cuda"):
            model, inputs = JOBS[name]()
        compiled = both_backends(model.to("cuda", torch.bfloat16).eval())
        contenders = {backend: partial(each, **inputs) for backend, each in compiled.items()}
        for fn in contenders.values():
            fn()
        peaks = {f"{backend} MiB": peak_bytes(fn) >> 20 for backend, fn in contenders.items()}
        times = microseconds(contenders, [()], calls=2, rounds=21)
    norms = [site for site in report.sites if site.kind.endswith("norm")]
    fused = f"{sum(site.fused for site in norms)}/{len(norms)}"
    return times | {"speed-up": round(times["inductor"] / times["ours"], 3), **peaks, "fused": fused}
