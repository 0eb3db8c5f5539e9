"""`fused_norm::_dropout_mask`: which elements a dropout keeps. It exists only between our pass and our lowering."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.ops.building import Kernel, usable_chip
from fused_norm.ops.definition import define
from fused_norm.ops.direct import Launcher
from fused_norm.ops.shapes import Size
from fused_norm.program import philox


class DropoutMaskCall(NamedTuple):
    """The mask follows from the seed alone, so it is the same wherever it is drawn again."""

    seeds: Tensor  # Inductor's, which it draws from PyTorch's generator on each call
    seed: int  # which of them
    shape: Sequence[Size]
    probability: float  # of dropping

    def empty_outputs(self) -> dict[str, Tensor]:
        return {"mask": self.seeds.new_empty(self.shape, dtype=torch.bool)}


def mask_kernels(chip: Chip) -> list[Kernel]:
    return [Kernel("dropout.DropoutMask", (), chip)]


def mask_launcher(probability: float, chip_name: str | None) -> Launcher:
    threshold, chip = round(probability * philox.LEVELS), usable_chip(chip_name, mask_kernels)

    def run_reference(seeds: Tensor, seed: int, mask: Tensor) -> None:
        torch.ge(philox.draws(seeds[seed], mask.numel()), threshold, out=mask.view(-1))

    if chip is None:
        return run_reference
    kernel, current_stream = mask_kernels(chip)[0].load(), compat.raw_stream_getter()

    def launch(seeds: Tensor, seed: int, mask: Tensor) -> None:
        if count := mask.numel():
            address = seeds.data_ptr() + seed * torch.int64.itemsize
            kernel(address, mask.data_ptr(), count, threshold, current_stream(mask.get_device()))

    return launch


def _interpret(call: DropoutMaskCall, outputs: dict[str, Tensor], chip: str | None) -> None:
    mask_launcher(call.probability, chip)(call.seeds, call.seed, outputs["mask"])


dropout_mask = define("_dropout_mask", DropoutMaskCall, _interpret)
