"""Inductor's `fused_norm` flag, which leaves no trace while it is off.

Private names are looked up only when called, so that the flag is still accepted where other modules fail to import.
"""

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

FLAG = "fused_norm"


def is_on(options: Mapping[str, Any] | None = None) -> bool:
    return bool((options or {}).get(FLAG, getattr(torch._inductor.config, FLAG, False)))


def add_to_config(fingerprint: Callable[[], str]) -> None:
    """Gives `torch._inductor.config.fused_norm` and `options={"fused_norm": ...}`.

    Cache keys are made from the saved config, and repro scripts load it without this package. So it lacks the flag,
    except that a cache key gets `fingerprint()` while the flag is on. Inductor's own lists of what to leave out cannot
    be used for this: they are settings too, and part of the key.
    """
    module: Any = torch._inductor.config
    export, export_for_cache = torch._inductor.config._get_dict, torch._inductor.config.save_config_portable

    def export_without_flag(*filters: Any, **named_filters: Any) -> dict[str, Any]:
        settings = export(*filters, **named_filters)
        if filters or named_filters:  # `options` are checked against the unfiltered copy
            settings.pop(FLAG, None)
        return settings

    def export_with_fingerprint(**options: Any) -> dict[str, Any]:
        return export_for_cache(**options) | ({FLAG: fingerprint()} if is_on() else {})

    module._config[FLAG] = _entry(default=os.environ.get("TORCHINDUCTOR_FUSED_NORM") == "1")
    vars(module).update(_get_dict=export_without_flag, save_config_portable=export_with_fingerprint)


def route_compiles(ours: Callable[..., Any]) -> None:
    """While the flag is on, Inductor's entry point calls `ours(stock, **arguments)`.

    The arguments have the flag off, since `stock` applies its patches by calling the entry point again.
    """
    module: Any = importlib.import_module("torch._inductor.compile_fx")
    stock = module.compile_fx
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def compile_fx(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        patches = call.arguments.get("config_patches") or {}
        if not is_on(patches):
            return stock(*args, **kwargs)
        call.apply_defaults()
        return ours(stock, **call.arguments | {"config_patches": {**patches, FLAG: False}})

    module.compile_fx = compile_fx


def _entry(default: bool) -> Any:
    make: Any = torch.utils._config_module._ConfigEntry
    setting = torch.utils._config_module.Config(default=default, value_type=bool)
    return make(setting, FLAG) if "name" in inspect.signature(make).parameters else make(setting)  # from 2.13
