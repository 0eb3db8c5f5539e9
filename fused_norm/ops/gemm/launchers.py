"""The launches that a GEMM's plan is made of, besides the row kernel's."""

import functools
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import VECTOR, GemmConfig, GemmSpec
from fused_norm.ops.building import Kernel
from fused_norm.ops.direct import Launcher, direct_launcher, realigned
from fused_norm.ops.gemm import reference
from fused_norm.ops.target import multiprocessors


@dataclass(frozen=True)
class OurGemm:
    """Its inputs are `spec.inputs`. After the epilogue's scalars come alpha, beta, moment_scale and eps."""

    spec: GemmSpec
    config: GemmConfig
    weights_are_settled: bool = False  # the kernel before this one does not write them, so they may load while it runs

    def kernels(self, chip: Chip) -> list[Kernel]:
        name = "gemm.skinny.SkinnyGemm" if self.config.is_skinny else "gemm.persistent.Gemm"
        return [Kernel(name, (self.spec, self.config, chip), chip)]

    def launcher(self, chip: Chip | None) -> Launcher:
        spec, is_settled = self.spec, int(self.weights_are_settled)
        if chip is None:
            return functools.partial(reference.gemm, spec, self.config)

        def retry(inputs: Any, outputs: Any, rows: int, period: int, scalars: Any, blocks: int, _: int) -> None:
            each = zip(spec.inputs, spec.input_sizes(rows), inputs, strict=True)
            copies = [realigned(VECTOR, operand, width, count, period, *old) for operand, (count, width), old in each]
            direct(copies, outputs, rows, period, scalars, blocks, 0)

        def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            direct(inputs, outputs, rows, period, scalars, multiprocessors(outputs[0].get_device()), is_settled)

        direct = direct_launcher(self.kernels(chip)[0], spec.inputs, spec.output_count, VECTOR, retry)
        return launch


@dataclass(frozen=True)
class LibraryGemm:
    """Its inputs are a, the weight and perhaps a bias. Its scalars are alpha and beta."""

    k: int
    n: int

    def kernels(self, chip: Chip) -> list[Kernel]:
        return []

    def launcher(self, chip: Chip | None) -> Launcher:
        k, n = self.k, self.n

        def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            ((a, stride), (weight, _), *bias), (alpha, beta) = inputs, scalars
            a, out = a.as_strided((rows, k), (stride, 1)), outputs[0].as_strided((rows, n), (n, 1))
            if bias:
                torch.addmm(bias[0][0], a, weight, alpha=alpha, beta=beta, out=out)
            elif alpha != 1:
                torch.addmm(weight[0], a, weight, alpha=alpha, beta=0, out=out)  # reads nothing of its first operand
            else:
                torch.mm(a, weight, out=out)

        return launch


@dataclass(frozen=True)
class FinalReduce:
    """From each row's partials to its rstd. Its scalars are the moment's scale and eps."""

    partials: int
    eps_is_floor: bool
    tile_widths: tuple[int, ...] = ()  # where the partials are moments. The mean is then stored beside rstd

    def kernels(self, chip: Chip) -> list[Kernel]:
        return [Kernel("gemm.final_reduce.FinalReduce", astuple(self), chip)]

    def launcher(self, chip: Chip | None) -> Launcher:
        if chip is None:
            return functools.partial(reference.final_reduce, *astuple(self))
        kernel, current_stream = self.kernels(chip)[0].load(), compat.raw_stream_getter()

        def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            ((partials,),), (rstd,) = inputs, outputs
            kernel(partials.data_ptr(), rstd.data_ptr(), rows, *scalars, current_stream(rstd.get_device()))

        return launch
