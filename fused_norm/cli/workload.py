"""A model and the step that it runs."""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

import fused_norm
from fused_norm.cli import terminal
from fused_norm.cli.errors import CommandError, failing_as
from fused_norm.cli.models import build_model, load_config
from fused_norm.cli.parser import USUAL_TOKENS
from fused_norm.cli.quantization import Quantization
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
    batch: int
    tokens: int
    dtype: str
    training: bool
    quantization: Quantization | None  # the checkpoint's
    unquantized: bool

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        config, files, quantization = load_config(arguments.model)
        tokens = _tokens(arguments.tokens, getattr(config.get_text_config(), "max_position_embeddings", None))
        step = arguments.batch, tokens, arguments.dtype, arguments.training
        return cls(arguments.model, config, files, *step, quantization, arguments.unquantized)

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
        shape = f"{self.batch} x {self.tokens} token{'s' * (self.tokens != 1)}"
        parts = "training" if self.training else "inference", shape, self.dtype, self.describe_weights(), hardware
        return ", ".join(filter(None, parts))

    def announce(self, hardware: str) -> None:
        terminal.show(f"{self.name}: {self.describe(hardware)}")

    def build(self, device: str) -> tuple[torch.nn.Module, dict[str, Tensor]]:
        """The model and its keyword arguments."""
        quantization = self.applied_quantization()
        with failing_as(f"cannot build {self.name}"):
            model = build_model(self.config, getattr(torch, self.dtype), device).train(self.training)
            if quantization:
                quantization.apply(model)
            ids = torch.randint(self.config.get_text_config().vocab_size, (self.batch, self.tokens), device=device)
        return model, {"input_ids": ids} | (
            {"decoder_input_ids": ids.clone()} if self.config.is_encoder_decoder else {}
        )

    def step(self, model: torch.nn.Module, forward: Callable[..., Any], inputs: dict[str, Tensor]) -> list[Any]:
        """Runs `forward`, a compiled `model`. Returns its first output, and in training the gradients after it."""
        with torch.set_grad_enabled(self.training):
            output = forward(**inputs)[0]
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
            ):
                return dry_run(model, (), inputs, findings, dynamic)


def _tokens(asked: int | None, positions: object) -> int:
    """Too many would read past a table of positions, which a GPU reports only as a failed assertion."""
    if not isinstance(positions, int) or positions < 1:
        return asked or USUAL_TOKENS
    if asked and asked > positions:
        raise CommandError(f"--tokens {asked} is more than the model's {positions} positions")
    return asked or min(USUAL_TOKENS, 1 << positions.bit_length() - 1)  # some tables start with unused entries
