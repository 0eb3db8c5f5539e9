"""A checkpoint's `quantization_config`. torchao's is applied by transformers' own quantizer; no other is."""

import contextlib
import copy
import importlib.util
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from fused_norm.cli.errors import CommandError
from fused_norm.cli.terminal import quietly
from fused_norm.ops.target import summarize

_KEY = "quantization_config"
_READ_BY_TRANSFORMERS = _KEY, f"text_config.{_KEY}"


class CannotQuantize(CommandError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; --unquantized takes the same architecture without quantization")
        self.problem = problem


@dataclass(frozen=True)
class Quantization:
    checkpoint: str
    place: str
    fields: Any
    is_for_diffusers: bool = False

    @property
    def method(self) -> str | None:
        if not isinstance(self.fields, dict):
            return None
        if self.fields.get("load_in_4bit") or self.fields.get("load_in_8bit"):  # older than quant_method
            return "bitsandbytes"
        method = self.fields.get("quant_method")
        return method[:40] if isinstance(method, str) and method else None

    def check(self) -> None:
        """All that can be known without the model."""
        if problem := self._problem():
            raise CannotQuantize(problem)
        with self.failing_to("build"), quietly():
            importlib.import_module("torchao.quantization")

    def apply(self, model: Any) -> None:
        """Weight by weight, as `from_pretrained` does while it loads them."""
        # Loading a quantized checkpoint leaves Inductor's settings alone, but quantizing turns on minutes of tuning.
        no_tuning = mock.patch("torchao.quantization.utils.recommended_inductor_config_setter")
        with self.failing_to("build"), quietly(), no_tuning:
            from transformers.quantizers import AutoHfQuantizer

            quantizer = AutoHfQuantizer.from_config(copy.deepcopy(self.fields), pre_quantized=False)
            quantizer.validate_environment()
            quantizer.preprocess_model(model)
            convert = quantizer.get_quantize_ops().convert
            for name in list(dict(model.named_parameters())):
                if quantizer.param_needs_quantization(model, name):
                    convert({name: model.get_parameter(name)}, model=model, full_layer_name=name, missing_keys=set())
            model.tie_weights()
        if all(type(weight) is torch.nn.Parameter for weight in model.parameters()):
            raise CannotQuantize(f"the torchao recipe of {self.checkpoint} quantizes none of its weights")

    @contextlib.contextmanager
    def failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = summarize(_beneath_dynamo(error))
            raise CannotQuantize(f"cannot {verb} {self.checkpoint} with its torchao recipe here ({cause})") from error

    def _problem(self) -> str | None:
        subject = f"the {self.place} of {self.checkpoint}"
        if not isinstance(self.fields, dict):
            return f"{subject} must be a JSON object, not {reprlib.repr(self.fields)}"
        if self.method is None:
            return f"{subject} names no quant_method"
        if self.method != "torchao":
            return f"{self.checkpoint} is quantized with {self.method}, and only torchao's recipes can be built"
        if self.is_for_diffusers:
            return f"{self.checkpoint} is a diffusers model, and only transformers' quantizer is applied"
        if self.place not in _READ_BY_TRANSFORMERS:
            return f"{subject} is for one part of the model, which cannot be quantized alone"
        recipe, skipped = self.fields.get("quant_type"), self.fields.get("modules_to_not_convert") or []
        if not (isinstance(recipe, dict) and list(recipe) == ["default"]):
            return f"{subject} has no torchao quant_type that transformers 5 reads: it is {reprlib.repr(recipe)}"
        if not (isinstance(skipped, list) and all(isinstance(each, str) for each in skipped)):
            return f"modules_to_not_convert in {subject} must be a list of names, not {reprlib.repr(skipped)}"
        if importlib.util.find_spec("torchao") is None:
            return f"{self.checkpoint} is quantized with torchao, which is not installed (pip install torchao)"
        return None


def take_quantization(checkpoint: str, fields: dict[str, Any]) -> Quantization | None:
    """Removes each from a config's fields, so that transformers builds the plain model. Returns the one that counts."""
    found = dict(_take_all(fields))
    place = next((each for each in (*_READ_BY_TRANSFORMERS, *found) if each in found), None)
    return Quantization(checkpoint, place, found[place]) if place else None


def _take_all(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    if (value := fields.pop(_KEY, None)) not in (None, {}):
        yield prefix + _KEY, value
    for key, inner in fields.items():
        if isinstance(inner, dict):
            yield from _take_all(inner, f"{prefix}{key}.")


def _beneath_dynamo(error: BaseException) -> BaseException:
    """torchao's own words."""
    inner = error.__cause__ or error.__context__
    return _beneath_dynamo(inner) if inner and type(error).__module__.startswith("torch._dynamo") else error
