"""add + RMSNorm + quantize, and SiLU gate + quantize: beside stock Inductor, FlashInfer and the memory floor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from benchmarks import card
from benchmarks.kernels.rows import add_rms_norm, both_backends, input_sets
from fused_norm.cli.timing import Contenders, microseconds

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BYTES_A_MICROSECOND = 3e6  # what a copy reaches on an H100
SHAPES = (16384, 4096), (8192, 7168), (64, 4096)
ACTIVATION_SHAPES = (8192, 3072), (8192, 14336), (8, 3072), (8, 14336)


def encode(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return scaled.round().clamp(-127, 127).to(dtype)
    return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def static(y: Tensor, scale: Tensor, dtype: torch.dtype = E4M3) -> tuple[Tensor, ...]:
    return (encode(y.float() / scale, dtype),)


def dynamic(
    y: Tensor, _: Tensor, group: int = 0, dtype: torch.dtype = E4M3, for_gemm: bool = False
) -> tuple[Tensor, ...]:
    """`for_gemm` asks for powers of two in column-major order."""
    groups = y.unflatten(-1, (-1, group or y.shape[-1]))
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = groups.abs().amax(-1).float().clamp(min=1e-12) / largest
    scales = scales.log2().ceil().exp2() if for_gemm else scales
    codes = encode(groups.float() / scales.unsqueeze(-1), dtype).flatten(1)
    return codes, scales.T.contiguous().T if for_gemm else scales


def per_tensor(y: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    scale = y.abs().max().float().clamp(min=1e-12) / 448
    return encode(y.float() / scale, E4M3), scale


def mxfp8(y: Tensor, _: Tensor, mode: str, swizzled: bool) -> tuple[Tensor, ...]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    return to_mx(y, E4M3, 32, ScaleCalculationMode[mode], swizzled)


def nvfp4(y: Tensor, global_scale: Tensor, swizzled: bool) -> tuple[Tensor, ...]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    scales, codes = nvfp4_quantize(y, 16, global_scale)
    return codes, to_blocked(scales.view(len(y), -1)) if swizzled else scales


FORMATS: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "FP8 static": static,
    "FP8 per token": dynamic,
    "FP8 e5m2 per token": partial(dynamic, dtype=E5M2),
    "FP8 per 128": partial(dynamic, group=128),
    "FP8 per 64, powers of two, column-major": partial(dynamic, group=64, for_gemm=True),
    "FP8 per tensor": per_tensor,
    "INT8 static": partial(static, dtype=torch.int8),
    "INT8 per token": partial(dynamic, dtype=torch.int8),
    "MXFP8 FLOOR": partial(mxfp8, mode="FLOOR", swizzled=False),
    "MXFP8 RCEIL, swizzled": partial(mxfp8, mode="RCEIL", swizzled=True),
    "NVFP4": partial(nvfp4, swizzled=False),
    "NVFP4, swizzled": partial(nvfp4, swizzled=True),
}
AFTER_ACTIVATION = "FP8 static", "INT8 static", "FP8 per token", "FP8 per 128", "FP8 per tensor", "NVFP4, swizzled"


def beside_stock(name: str) -> dict:
    def fn(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        y, h = add_rms_norm(x, residual, weight)
        return *FORMATS[name](y, scale), h

    return _compare(name, fn, SHAPES, _flashinfer() if name == "FP8 static" else {})


def after_activation(name: str) -> dict:
    def fn(gate: Tensor, up: Tensor, _: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
        return FORMATS[name](F.silu(gate) * up, scale)

    return _compare(name, fn, ACTIVATION_SHAPES, {})


def _compare(name: str, fn: Callable[..., Any], shapes: tuple[tuple[int, int], ...], peers: Contenders) -> dict:
    """The floor is the time to read each row and write each output once."""
    FORMATS[name](torch.ones(1, 128), torch.tensor(1.0))  # imports torchao before the GPU is taken
    results = {}
    for rows, width in shapes:
        with card.exclusive(), fused_norm.record() as report:
            sets, calls = input_sets(rows, width)
            sets = [(*inputs, torch.tensor(0.02, device="cuda")) for inputs in sets]
            contenders = both_backends(fn)
            traffic = sum(tensor.nbytes for tensor in (*sets[0][:2], *contenders["ours"](*sets[0])))
            times = microseconds(contenders | peers, sets, calls, rounds=15)
        assert [site.fused and "quant" in site.absorbed for site in report.sites] == [True], report
        if rows >= 1024:
            times["ours/floor"] = round(times["ours"] * BYTES_A_MICROSECOND / traffic, 3)
        times["speed-up"] = round(times["inductor"] / times["ours"], 2)
        results |= {f"{rows}x{width} {column}": time for column, time in times.items()}
    return results


def _flashinfer() -> Contenders:
    from flashinfer.norm.kernels.fused_add_rmsnorm import fused_add_rmsnorm_quant_cute

    def run(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, **options: Any) -> Tensor:
        codes = torch.empty_like(x, dtype=E4M3)
        fused_add_rmsnorm_quant_cute(codes, x, residual, weight, scale.view(1), **options)
        return codes

    return {"flashinfer": run, "flashinfer_pdl": partial(run, enable_pdl=True)}
