"""The launches that a GEMM's plan is made of, besides the row kernel's."""

import functools
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fused_norm import compat
from fused_norm.kernels.chips import Chip
from fused_norm.kernels.gemm.config import GemmConfig
from fused_norm.kernels.gemm.quantization import Quantization
from fused_norm.kernels.gemm.spec import MOST_ROWS, GemmSpec, packed_sizes, vector_length
from fused_norm.ops.building import Kernel, is_for_cpp
from fused_norm.ops.direct import Launcher, NoLaunch, direct_launcher, realigned
from fused_norm.ops.gemm import reference
from fused_norm.ops.gemm.counters import NO_COUNTER, counter_picker
from fused_norm.ops.target import multiprocessors
from fused_norm.program.ir import Operand
from fused_norm.program.recipe import dtype_named


@dataclass(frozen=True)
class OurGemm:
    """Its inputs are `spec.inputs`. After the epilogue's scalars come alpha, beta, moment_scale and eps."""

    spec: GemmSpec
    config: GemmConfig
    weights_are_settled: bool = False  # the kernel before this one does not write them, so they may load while it runs

    def kernels(self, chip: Chip) -> list[Kernel]:
        if dequantize := self._dequantize:
            return [*dequantize.kernels(chip), *OurGemm(self.spec.dequantized(), self.config).kernels(chip)]
        name = "gemm.skinny.SkinnyGemm" if self.config.is_skinny else "gemm.persistent.Gemm"
        return [Kernel(name, (self.spec, self.config, chip), chip)]

    def launcher(self, chip: Chip | None) -> Launcher:
        spec, is_settled = self.spec, int(self.weights_are_settled)
        if dequantize := self._dequantize:
            return dequantize.before(OurGemm(spec.dequantized(), self.config).launcher(chip), spec.weight_ns, chip)
        if chip is None:
            return functools.partial(reference.gemm, spec, self.config)

        def retry(inputs: Any, outputs: Any, rows: int, period: int, scalars: Any, blocks: int, *more: int) -> None:
            copies = _realigned(spec.inputs, spec.input_sizes(rows), period, inputs)
            direct(copies, outputs, rows, period, scalars, blocks, 0, *more[1:])

        def launch_skinny(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            direct(inputs, outputs, rows, period, scalars, 0, is_settled, NO_COUNTER, 0)

        def launch_meeting(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            meeting = outputs[0].new_empty((meeting_bytes,), dtype=torch.uint8)
            direct(inputs, outputs, rows, period, scalars, 0, is_settled, NO_COUNTER, meeting.data_ptr())

        def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            device = outputs[0].get_device()
            blocks = max(multiprocessors(device) - compat.carved_out_multiprocessors(), self.config.cluster)
            direct(inputs, outputs, rows, period, scalars, blocks, is_settled, pick_counter(device), 0)

        (kernel,) = self.kernels(chip)
        direct = direct_launcher(kernel, spec.inputs, spec.output_count, _vectors(spec.inputs), retry)
        if not self.config.is_skinny:
            pick_counter = (lambda _: NO_COUNTER) if is_for_cpp() else counter_picker(kernel)
            return launch
        meeting_bytes = sum(self.config.column_tiles(spec)) * self.config.meeting_bytes
        return launch_meeting if self.config.meets_in_memory(chip) else launch_skinny

    @property
    def _dequantize(self) -> "Dequantize | None":
        """The large tiles do not decode."""
        spec = self.spec
        return None if self.config.is_skinny else Dequantize.of(spec.quantization, spec.k, spec.dtype)


def _vectors(operands: Sequence[Operand]) -> list[int]:
    return [vector_length(dtype_named(each.dtype)) for each in operands]


def _realigned(operands: Sequence[Operand], sizes: Sequence[tuple[int, int]], period: int, inputs: Any) -> list[Any]:
    each = zip(_vectors(operands), operands, sizes, inputs, strict=True)
    return [realigned(vector, operand, width, count, period, *old) for vector, operand, (count, width), old in each]


@dataclass(frozen=True)
class Dequantize:
    """Writes weights out in 16 bits, for one launch."""

    quantization: Quantization
    k: int
    dtype: torch.dtype

    @classmethod
    def of(cls, quantization: Quantization | None, k: int, dtype: torch.dtype) -> Self | None:
        """Where only the weights are quantized."""
        return cls(quantization, k, dtype) if quantization and not quantization.a else None

    def kernels(self, chip: Chip) -> list[Kernel]:
        return [Kernel("gemm.dequantize.Dequantize", (self.quantization, self.k, self.dtype), chip)]

    def before(self, gemm: Launcher, ns: Sequence[int], chip: Chip | None) -> Launcher:
        """The inputs start with `a`, the weights and their scales."""
        write, count = self.launcher(chip), len(ns)

        def launch(inputs: Any, outputs: Sequence[Tensor], *arguments: Any) -> None:
            a, weights = inputs[0], [outputs[0].new_empty((n, self.k), dtype=self.dtype) for n in ns]
            for number, weight in enumerate(weights):
                write([inputs[1 + number], inputs[1 + count + number]], [weight], len(weight), 1, ())
            gemm([a, *((weight.T, self.k) for weight in weights), *inputs[1 + 2 * count :]], outputs, *arguments)

        return launch

    def launcher(self, chip: Chip | None) -> Launcher:
        """Its inputs are a weight and its scales, and its rows are N."""
        if chip is None:
            return functools.partial(reference.dequantize, self.quantization, self.k)
        operands = self.quantization.weight_operands()

        def retry(inputs: Any, outputs: Any, n: int, period: int, scalars: Any) -> None:
            launch(_realigned(operands, packed_sizes(self.quantization, self.k, n), 1, inputs), outputs, n, 1, ())

        launch = direct_launcher(self.kernels(chip)[0], operands, 1, _vectors(operands), retry)
        return launch


@dataclass(frozen=True)
class LibraryGemm:
    """Its inputs are a, the weight, any scales of the weight and of a, and perhaps a bias. Its scalars are alpha and
    beta."""

    k: int
    n: int
    dtype: torch.dtype
    quantization: Quantization | None

    def kernels(self, chip: Chip) -> list[Kernel]:
        return self._dequantize.kernels(chip) if self._dequantize else []

    def launcher(self, chip: Chip | None) -> Launcher:
        if dequantize := self._dequantize:
            return dequantize.before(self._plain, [self.n], chip)
        return self._scaled if self.quantization else self._plain

    def _plain(self, inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        ((a, stride), (weight, _), *bias), (alpha, beta) = inputs, scalars
        a, out = a.as_strided((rows, self.k), (stride, 1)), outputs[0].as_strided((rows, self.n), (self.n, 1))
        if bias:
            torch.addmm(bias[0][0], a, weight, alpha=alpha, beta=beta, out=out)
        elif alpha != 1:
            torch.addmm(weight[0], a, weight, alpha=alpha, beta=0, out=out)  # reads nothing of its first operand
        else:
            torch.mm(a, weight, out=out)

    def _scaled(self, inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
        if not (self.quantization and self.quantization.has_library):
            raise NoLaunch(f"fused-norm takes this quantized product only with fewer than {MOST_ROWS} rows")
        (a, stride), (weight, _), (scales, *_), (a_scales, *_), *bias = inputs
        a, out = a.as_strided((rows, self.k), (stride, 1)), outputs[0].as_strided((rows, self.n), (self.n, 1))
        is_fast = not self.quantization.promotes
        options = {"bias": bias[0][0] if bias else None, "out_dtype": self.dtype, "use_fast_accum": is_fast}
        torch.ops.aten._scaled_mm.out(a, weight, a_scales, scales, **options, out=out)

    @property
    def _dequantize(self) -> Dequantize | None:
        return Dequantize.of(self.quantization, self.k, self.dtype)


@dataclass(frozen=True)
class LibraryAdapter:
    """Adds the product of its two inputs to its output."""

    rank: int
    n: int

    def kernels(self, chip: Chip) -> list[Kernel]:
        return []

    def launcher(self, chip: Chip | None) -> Launcher:
        def launch(inputs: Any, outputs: Sequence[Tensor], rows: int, period: int, scalars: Any) -> None:
            (a, stride), (weight, _) = inputs
            outputs[0].as_strided((rows, self.n), (self.n, 1)).addmm_(
                a.as_strided((rows, self.rank), (stride, 1)), weight
            )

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
