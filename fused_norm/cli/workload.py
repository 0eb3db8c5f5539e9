"""A model and the step that it runs."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

import fused_norm
from fused_norm.cli import decode, terminal
from fused_norm.cli.errors import failing_as
from fused_norm.cli.layers import keep_first_layers
from fused_norm.cli.models import add_adapters, build_model, inputs_for, load_config
from fused_norm.cli.quantization import Quantization
from fused_norm.cli.shapes import Inputs, Sizes
from fused_norm.compat import tree_map_only
from fused_norm.compat.torchao import as_on_a_gpu
from fused_norm.dry_run import dry_run
from fused_norm.kernels.chips import CHIPS
from fused_norm.passes.findings import Findings
from fused_norm.report import Report


@dataclass(frozen=True)
class Workload:
    name: str
    config: Any
    config_files: list[Path]
    sizes: Sizes
    dtype: str
    training: bool
    autocast: bool
    lora_rank: int | None
    layers: int | None
    quantization: Quantization | None  # the checkpoint's
    unquantized: bool

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        config, files, quantization = load_config(arguments.model)
        if arguments.layers:
            keep_first_layers(config, arguments.layers)
        sizes = Sizes(arguments.batch, arguments.tokens, arguments.size, arguments.cache)
        step = arguments.dtype, arguments.training, arguments.autocast, arguments.lora, arguments.layers
        return cls(arguments.model, config, files, sizes, *step, quantization, arguments.unquantized)

    @cached_property
    def inputs(self) -> Inputs:
        with failing_as(f"cannot make the inputs of {self.name}"):
            return inputs_for(self.config, self.sizes)

    def applied_quantization(self) -> Quantization | None:
        """Raises `CannotQuantize` for one that is wanted and is known not to build."""
        if self.quantization is None or self.unquantized:
            return None
        self.quantization.check()
        return self.quantization

    def describe_weights(self) -> str | None:
        """For a quantized checkpoint."""
        if self.quantization is None:
            return None
        if self.applied_quantization():
            return "quantized with torchao"
        return f"UNQUANTIZED (not the checkpoint's {self.quantization.method or 'quantized'} weights)"

    def describe(self, hardware: str) -> str:
        parts = [
            "training" if self.training else "inference",
            self.inputs.description,
            f"autocast to {self.dtype}" if self.autocast else self.dtype,
            f"LoRA of rank {self.lora_rank}" if self.lora_rank else None,
            f"at most {self.layers} layer{'s' * (self.layers != 1)} a stack" if self.layers else None,
            self.describe_weights(),
            hardware,
        ]
        return ", ".join(filter(None, parts))

    def announce(self, hardware: str) -> None:
        terminal.show(f"{self.name}: {self.describe(hardware)}")

    def build(self, device: str) -> tuple[torch.nn.Module, dict[str, Any]]:
        """The model and its keyword arguments."""
        quantization, make_inputs = self.applied_quantization(), self.inputs.make
        # Frozen weights need no master copy.
        dtype = torch.float32 if self.autocast and not self.lora_rank else getattr(torch, self.dtype)
        with failing_as(f"cannot build {self.name}"):
            model = build_model(self.config, dtype, device).train(self.training)
            with torch.device(device):
                inputs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, make_inputs())
                if self.sizes.cached:  # before quantizing, since not every recipe runs on the meta device
                    inputs |= decode.cache_arguments(model, inputs["input_ids"], self.sizes.cached)
            if quantization:
                quantization.apply(model)
            if self.lora_rank:
                model = add_adapters(model, self.lora_rank).train(self.training)
        return model, inputs

    def step(self, model: torch.nn.Module, forward: Callable[..., Any], inputs: dict[str, Any]) -> list[Any]:
        """Runs `forward`, a compiled `model`. Returns its first output, and in training the gradients after it."""
        with torch.set_grad_enabled(self.training), self._autocasting(next(model.parameters()).device.type):
            output = forward(**inputs)[0]
        if self.sizes.cached:
            decode.rewind(inputs)
        if not self.training:
            return [output]
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, trained, output.detach(), allow_unused=True)]

    def trace(self, chip: str, findings: Findings, dynamic: bool = False) -> Report:
        """With no weights and no GPU."""
        quantization = self.applied_quantization()
        with as_on_a_gpu(CHIPS[chip].converts_fp8) if quantization else contextlib.nullcontext():
            model, inputs = self.build("meta")
            with (
                quantization.failing_to("trace") if quantization else failing_as(f"cannot trace {self.name}"),
                fused_norm.config.patch(emulate=chip),
                torch.set_grad_enabled(self.training),
                self._autocasting("cpu"),  # where the dry run's tensors lie
            ):
                return dry_run(model, (), inputs, findings, dynamic)

    def _autocasting(self, device: str) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(device, getattr(torch, self.dtype)) if self.autocast else contextlib.nullcontext()
