"""Each audio encoder of transformers on the meta device, at its default sizes but with few layers."""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from benchmarks.survey.arguments import floats, integers, made_on, mask
from benchmarks.survey.cut import drop_repeated_layers
from benchmarks.survey.groups import ROWS

# A family in several mappings takes the last.
FAMILIES = {
    family: auto_class
    for names, auto_class in [
        (modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForAudioClassification),
        (modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES, transformers.AutoModelForCTC),
        (modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, transformers.AutoModelForSpeechSeq2Seq),
    ]
    for family in names
}
WARM_UP = "whisper"
ROWS_ON_ZEROS = ROWS
# What a default config lacks or contradicts. Fun-ASR ends in a new kind of layer, so it cannot be cut later.
REPAIRS: dict[str, dict[str, Any]] = {
    "fun_asr_nano": {"audio_config": {"num_hidden_layers": 5, "num_timestamp_prediction_layers": 2}},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "speech-encoder-decoder": {
        "encoder": {"model_type": "wav2vec2"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
    },
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
}
# Where `get_encoder` does not lead to the part that listens.
_ENCODER_PATHS = {
    "kyutai_speech_to_text": "codec_model.encoder_transformer",
    "vibevoice": "model.audio_tower.encoder",
    "vibevoice_asr": "model.acoustic_tokenizer_encoder",
}
_ROWS_PER_CLIP = 512  # ten seconds, in most families
_SAMPLES, _FRAMES = 160_000, 2000


def build(family: str) -> nn.Module:
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **copy.deepcopy(REPAIRS.get(family, {})))
        model = FAMILIES[family].from_config(config, dtype=torch.bfloat16)
    if family in _ENCODER_PATHS:
        model = model.get_submodule(_ENCODER_PATHS[family]).bfloat16()
    elif FAMILIES[family] is transformers.AutoModelForSpeechSeq2Seq:
        encoder = model.get_encoder("audio")
        model = model.get_encoder() if encoder is model else encoder
    drop_repeated_layers(model, in_stages=True)
    return model.eval()


def inputs(model: Any, rows: int, device: str) -> dict[str, Any]:
    clips = max(1, rows // _ROWS_PER_CLIP)
    accepted = list(inspect.signature(model.forward).parameters)
    if accepted[0] == "input_ids":  # the encoders of Dia and Pop2Piano read tokens
        return made_on(device, {"input_ids": integers(clips, _ROWS_PER_CLIP)})
    given = {accepted[0]: floats(clips, *_clip_shape(model, accepted[0]))}
    if "input_features_mask" in accepted:
        given["input_features_mask"] = mask(clips, _FRAMES)
    return made_on(device, given)


def _clip_shape(model: Any, argument: str) -> tuple[int, ...]:
    """A waveform or a spectrogram. Configs do not say which way round, so that goes by the model's class."""
    config, name = getattr(model.config, "encoder_config", None) or model.config, type(model).__name__
    if name.startswith(("Whisper", "VoxtralEncoder")):
        return config.num_mel_bins, 2 * config.max_source_positions
    if name.startswith(("Qwen3ASR", "VoxtralRealtime")):
        return config.num_mel_bins, _FRAMES
    if name.startswith(("OmniASR", "VibeVoice")):
        return 1, _SAMPLES
    if name.startswith("Mimi"):
        return _ROWS_PER_CLIP, config.hidden_size
    if name.startswith("AST"):
        return config.max_length, config.num_mel_bins
    if name.startswith("GraniteSpeech5"):
        return _FRAMES, 4 * config.num_mel_bins
    if argument == "input_values":
        return (_SAMPLES,)
    widths = "input_size", "input_dim", "feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins"
    return _FRAMES, next(getattr(config, width) for width in widths if hasattr(config, width))
