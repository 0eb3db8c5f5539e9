"""A model from its config alone. No weights are read, and no code but that of transformers or diffusers is run."""

import contextlib
import copy
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fused_norm.cli import diffusers_models
from fused_norm.cli.config_checks import check_derived_layers, check_fields
from fused_norm.cli.diffusers_inputs import diffusers_inputs
from fused_norm.cli.diffusers_models import DiffusersConfig
from fused_norm.cli.errors import USE_THE_API, CommandError, failing_as, optional_package
from fused_norm.cli.quantization import Quantization, take_quantization
from fused_norm.cli.shapes import Inputs, Sizes
from fused_norm.cli.terminal import quietly
from fused_norm.cli.transformers_inputs import transformers_inputs


def load_config(name: str) -> tuple[Any, list[Path], Quantization | None]:
    """The plain model's config, the files read, and the quantization. `name` is a folder, a file, or on the Hub."""
    with quietly(), failing_as(f"cannot read the config of {name}"):
        files = [_find_config(name)]
        fields = _read(name, files[0])
        if versions := fields.get("configuration_files"):  # for different releases of transformers
            files.append(_find(name, _transformers().configuration_utils.get_configuration_file(versions)))
            fields = _read(name, files[1])
        quantization = take_quantization(name, fields)
        check_fields(name, fields)
        if "_class_name" in fields and "model_type" not in fields:
            quantization = quantization and replace(quantization, is_for_diffusers=True)
            return diffusers_models.read_config(name, fields), files, quantization
        _check_family(name, fields)
        config = _from_fields(name, fields)
        check_derived_layers(name, config)
        for each in config, config.get_text_config():
            each.use_cache = False
    return config, files, quantization


def inputs_for(config: Any, sizes: Sizes) -> Inputs:
    with quietly():
        if isinstance(config, DiffusersConfig):
            return diffusers_inputs(config._class_name, config, sizes)
        return transformers_inputs(_model_class(config), config, sizes)


def build_model(config: Any, dtype: torch.dtype, device: str) -> torch.nn.Module:
    """With the head that the config names, and seeded weights."""
    config = copy.deepcopy(config)  # quantizing may untie the weights in the model's
    torch.manual_seed(0)
    with quietly(), torch.device(device):
        if isinstance(config, DiffusersConfig):
            return diffusers_models.build(config, dtype)
        # A config may name a kernel on the Hub as either implementation, which transformers would download and run.
        options = {"dtype": dtype, "attn_implementation": None, "experts_implementation": None}
        if config.architectures:
            return _model_class(config)._from_config(config, **options)
        return _transformers().AutoModel.from_config(config, trust_remote_code=False, **options)


def add_adapters(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    """Random ones, since PEFT's usual zeros would hide them from a comparison of outputs."""
    with quietly():
        peft = optional_package("peft", "--lora")
        recipe = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, recipe).get_base_model()


def _model_class(config: Any) -> Any:
    transformers = _transformers()
    if config.architectures:
        return getattr(transformers, config.architectures[0])
    if type(config) not in transformers.MODEL_MAPPING:
        raise CommandError(f"a {config.model_type} config must name its class in architectures")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _find_config(name: str) -> Path:
    """The model's own, or that of the denoiser in a diffusers pipeline."""
    try:
        return _find(name, "config.json")
    except CommandError:
        with contextlib.suppress(CommandError):
            parts = _read(name, _find(name, "model_index.json"))
            return _find(name, "transformer/config.json" if "transformer" in parts else "unet/config.json")
        raise


def _find(name: str, file_name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if not (path / file_name).is_file():
            raise CommandError(f"there is no {file_name} in {path}")
        return path / file_name
    if path.exists():
        return path
    if name.startswith((".", "/", "~")):
        raise CommandError(f"there is no folder {name}")
    try:
        return Path(_transformers().utils.cached_file(name, file_name))
    except OSError as error:
        raise CommandError(
            f"{name} is not a folder, and Hugging Face gave no config for it: "
            "check the name and the network, and run `hf auth login` if the model is gated"
        ) from error


def _read(name: str, path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"the config of {name} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise CommandError(f"the config of {name} is not a JSON object")
    return fields


def _check_family(name: str, fields: dict[str, Any]) -> None:
    transformers = _transformers()
    family, architectures = fields.get("model_type"), fields.get("architectures") or []
    if not isinstance(architectures, list):
        raise CommandError(f"the architectures in the config of {name} must be a list, not {architectures!r}")
    lacks = f"transformers {transformers.__version__} has no"
    if family is None:
        problem = f"the config of {name} has no model_type"
    elif str(family) not in transformers.CONFIG_MAPPING:
        problem = f"{lacks} model type {family!r}: upgrade it, or correct the config"
    elif architectures and not _is_model(getattr(transformers, str(architectures[0]), None)):
        problem = f"{lacks} architecture {architectures[0]!r}: upgrade it, or correct or remove it in the config"
    else:
        return
    if "auto_map" in fields:
        problem = f"{name} needs code from its repository, which is never run here: {USE_THE_API}"
    raise CommandError(problem)


def _is_model(named: Any) -> bool:
    return isinstance(named, type) and issubclass(named, _transformers().PreTrainedModel)


def _from_fields(name: str, fields: dict[str, Any]) -> Any:
    """Through a file, since only `from_pretrained` brings the fields of older releases up to date."""
    from huggingface_hub.errors import StrictDataclassError

    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(fields), file=file, flush=True)
        try:
            config = _transformers().AutoConfig.from_pretrained(file.name, trust_remote_code=False)
        except StrictDataclassError as error:
            raise CommandError(f"the config of {name} is not valid: {error.__cause__ or error}") from error
    config.name_or_path = name
    return config


def _transformers() -> Any:
    return optional_package("transformers", "reading a model", ">=5.17,<6")
