"""A transformers model from its config alone. No weights are read, and no code but transformers' own is run."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fused_norm.cli.errors import CommandError, failing_as

_USE_THE_API = "call fused_norm.explain on it from Python"


def load_config(name: str) -> Any:
    """`name` is a folder, a config file, or a name on the Hugging Face Hub."""
    path = Path(name)
    with _quietly(), failing_as(f"cannot read the config of {name}"):
        if path.is_dir() and not (path / "config.json").is_file():
            raise CommandError(f"there is no config.json in {path}")
        if name.startswith((".", "/", "~")) and not path.exists():
            raise CommandError(f"there is no folder {name}")
        transformers = _transformers()
        try:
            fields, _ = transformers.PreTrainedConfig.get_config_dict(name)
        except OSError as error:
            if path.exists():
                raise CommandError(f"the config in {name} cannot be read as JSON") from error
            raise CommandError(
                f"{name} is not a folder, and Hugging Face gave no config for it: "
                "check the name and the network, and run `hf auth login` if the model is gated"
            ) from error
        if (family := fields.get("model_type")) not in transformers.CONFIG_MAPPING:
            if "auto_map" in fields:
                raise CommandError(f"{name} needs code from its repository, which is never run here: {_USE_THE_API}")
            if family is None:
                raise CommandError(f"the config of {name} has no model_type")
            raise CommandError(f"transformers {transformers.__version__} has no model type {family!r}: upgrade it")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for each in config, config.get_text_config():
            each.use_cache = False
    if "quantization_config" in fields:
        warnings.warn(f"the quantization_config of {name} is ignored", stacklevel=1)
    return config


def build_model(config: Any, dtype: torch.dtype, device: str) -> torch.nn.Module:
    """With the head that the config names, and seeded weights."""
    transformers = _transformers()
    # A config may name a kernel on the Hub as either implementation, which transformers would download and run.
    options = {"dtype": dtype, "attn_implementation": None, "experts_implementation": None}
    torch.manual_seed(0)
    with _quietly(), torch.device(device):
        named: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
        if transformers.PreTrainedModel in getattr(named, "__mro__", ()):
            model = named._from_config(config, **options)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False, **options)
    if model.main_input_name != "input_ids":
        raise CommandError(f"{type(model).__name__} takes {model.main_input_name}, not tokens: {_USE_THE_API}")
    return model


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CommandError("reading a model needs transformers: pip install 'transformers>=5.17,<6'") from error
    return transformers


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers, and the packages that it imports when it finds them, warn about things that we do not use."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
