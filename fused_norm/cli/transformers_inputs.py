"""Random tokens, images or sound for a transformers model, in the shapes that its config gives."""

import inspect
from typing import Any

import torch

from fused_norm.cli.decode import cache_name
from fused_norm.cli.errors import USE_THE_API, CommandError
from fused_norm.cli.parser import USUAL_TOKENS
from fused_norm.cli.shapes import Inputs, Sizes, describe_shape

_USUAL_SIDE = 224
_SAMPLES, _FRAMES = 160_000, 1000  # ten seconds at 16 kHz, and at a frame every 10 ms
_FEATURE_COUNTS = "input_size", "input_dim", "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins"


def transformers_inputs(model_class: Any, config: Any, sizes: Sizes) -> Inputs:
    subject, main = model_class.__name__, model_class.main_input_name
    accepted = inspect.signature(model_class.forward).parameters
    texts = ["input_ids"] * (main == "input_ids")
    texts += ["decoder_input_ids"] * (config.is_encoder_decoder and "decoder_input_ids" in accepted)
    signal = None if main == "input_ids" else main
    if hasattr(model_class, "get_text_features") and hasattr(config, "vision_config") and "return_loss" in accepted:
        texts, signal = ["input_ids"], "pixel_values"  # two towers, as in CLIP
    is_image = signal in ("pixel_values", "pixel_values_videos")
    decodes = texts == ["input_ids"] and not signal and model_class.can_generate() and cache_name(model_class)
    sizes.allow_only(subject, *["--tokens"] * bool(texts), *["--size"] * is_image, *["--cache"] * bool(decodes))

    shapes, parts, tokens = {}, [], 0
    if signal:
        one = _image_shape(config, sizes.side) if is_image else _sound_shape(config, signal)
        if one is None:
            raise CommandError(f"cannot make up the {signal} that {subject} takes: {USE_THE_API}")
        shapes[signal] = sizes.batch, *one
        parts.append(describe_shape(signal, shapes[signal]))
    if texts:
        tokens = _tokens(config.get_text_config(), sizes)
        parts.append(f"{sizes.batch} x {tokens} token{'s' * (tokens != 1)}")

    def make() -> dict[str, Any]:
        ids = {name: torch.randint(config.get_text_config().vocab_size, (sizes.batch, tokens)) for name in texts}
        return ids | {name: torch.randn(shape) for name, shape in shapes.items()}

    description = " and ".join(parts) + (f" after {sizes.cached} in the cache" if sizes.cached else "")
    return Inputs(description, make, None if signal else tokens)


def _tokens(config: Any, sizes: Sizes) -> int:
    """Too many would read past a table of positions, which a GPU reports only as a failed assertion."""
    asked = sizes.tokens or (1 if sizes.cached else None)
    positions = _first_of(config, "max_position_embeddings", "max_target_positions")
    if not isinstance(positions, int) or positions < 1:
        return asked or USUAL_TOKENS
    if asked and asked + (sizes.cached or 0) > positions:
        request = f"--tokens {asked}" + (f" after --cache {sizes.cached}" if sizes.cached else "")
        raise CommandError(f"{request} is more than the model's {positions} positions")
    return asked or min(USUAL_TOKENS, 1 << positions.bit_length() - 1)  # some tables start with unused entries


def _image_shape(config: Any, side: int | None) -> tuple[int, ...]:
    config = _first_of(config, "vision_config", "encoder") or config
    size = side or _first_of(config, "image_size", "crop_size") or _USUAL_SIDE
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    frames = _first_of(config, "num_frames", "frames_per_clip")
    return *([frames] if frames else []), _first_of(config, "num_channels") or 3, height, width


def _sound_shape(config: Any, argument: str) -> tuple[int, ...] | None:
    config = _first_of(config, "encoder_config", "encoder") or config
    bins = _first_of(config, "num_mel_bins")
    if argument == "input_values":
        if bins:  # AST calls its spectrogram that
            return config.max_length, bins
        channels = _first_of(config, "audio_channels")
        return (channels, _SAMPLES) if channels else (_SAMPLES,)
    if argument == "input_features":
        if bins and hasattr(config, "max_source_positions"):  # Whisper takes one length, which its stem halves
            return bins, 2 * config.max_source_positions
        if features := _first_of(config, *_FEATURE_COUNTS):
            return _FRAMES, features
    return None


def _first_of(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)
