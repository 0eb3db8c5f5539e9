"""A transformers model from its config alone. No weights are read, and no code but transformers' own is run."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from fused_norm.cli.config_checks import check_derived_layers, check_fields
from fused_norm.cli.errors import CommandError, failing_as
from fused_norm.cli.quantization import Quantization, take_quantization
from fused_norm.cli.terminal import quietly

_USE_THE_API = "call fused_norm.explain on it from Python"


def load_config(name: str) -> tuple[Any, list[Path], Quantization | None]:
    """The plain model's config, the files read, and the quantization. `name` is a folder, a file, or on the Hub."""
    with quietly(), failing_as(f"cannot read the config of {name}"):
        files = [_find(name, "config.json")]
        fields = _read(name, files[0])
        if versions := fields.get("configuration_files"):  # for different releases of transformers
            files.append(_find(name, _transformers().configuration_utils.get_configuration_file(versions)))
            fields = _read(name, files[1])
        quantization = take_quantization(name, fields)
        check_fields(name, fields)
        _check_family(name, fields)
        config = _from_fields(name, fields)
        check_derived_layers(name, config)
        for each in config, config.get_text_config():
            each.use_cache = False
    return config, files, quantization


def build_model(config: Any, dtype: torch.dtype, device: str) -> torch.nn.Module:
    """With the head that the config names, and seeded weights."""
    transformers, config = _transformers(), copy.deepcopy(config)  # quantizing may untie the weights in the model's
    # A config may name a kernel on the Hub as either implementation, which transformers would download and run.
    options = {"dtype": dtype, "attn_implementation": None, "experts_implementation": None}
    torch.manual_seed(0)
    with quietly(), torch.device(device):
        if config.architectures:
            model = getattr(transformers, config.architectures[0])._from_config(config, **options)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False, **options)
    if model.main_input_name != "input_ids":
        raise CommandError(f"{type(model).__name__} takes {model.main_input_name}, not tokens: {_USE_THE_API}")
    return model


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
        problem = f"{name} needs code from its repository, which is never run here: {_USE_THE_API}"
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
    try:
        import transformers
    except ImportError as error:
        raise CommandError("reading a model needs transformers: pip install 'transformers>=5.17,<6'") from error
    return transformers
