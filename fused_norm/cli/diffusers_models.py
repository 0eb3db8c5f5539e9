"""A diffusers model from its config alone."""

import inspect
from types import SimpleNamespace
from typing import Any

import torch

from fused_norm.cli.errors import USE_THE_API, CommandError, optional_package


class DiffusersConfig(SimpleNamespace):
    """The fields of a config.json, over the defaults of the class that it names."""


def read_config(name: str, fields: dict[str, Any]) -> DiffusersConfig:
    diffusers = _diffusers()
    named: Any = getattr(diffusers, str(fields["_class_name"]), None)
    if not (isinstance(named, type) and issubclass(named, diffusers.ModelMixin)):
        lacks = f"diffusers {diffusers.__version__} has no model {fields['_class_name']!r}"
        raise CommandError(f"{lacks}: upgrade it, correct the config of {name}, or {USE_THE_API}")
    parameters = inspect.signature(named).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return DiffusersConfig(**defaults | fields)


def build(config: DiffusersConfig, dtype: torch.dtype) -> torch.nn.Module:
    """With the dtypes that `from_pretrained` gives, and never all of it in fp32."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        model = getattr(_diffusers(), config._class_name).from_config(dict(vars(config)))
    finally:
        torch.set_default_dtype(usual)
    in_float32 = set(model._keep_in_fp32_modules or ())
    floats = {name: each for name, each in model.state_dict().items() if each.is_floating_point()}
    cast = {
        name: each.to(torch.float32 if in_float32 & set(name.split(".")) else dtype) for name, each in floats.items()
    }
    model.load_state_dict(cast, strict=False, assign=True)
    return model


def _diffusers() -> Any:
    return optional_package("diffusers", "this model")
