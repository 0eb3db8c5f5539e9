"""Each main loop for quantized operands, with no epilogue, beside PyTorch's op and QuACK."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks import card
from benchmarks.kernels.chains import let_quack_hash_the_dsl
from fused_norm.cli.timing import microseconds
from fused_norm.kernels.chips import CHIPS
from fused_norm.kernels.gemm.quantization import INT4, Quantization
from fused_norm.kernels.gemm.spec import GemmSpec, Inputs
from fused_norm.ops.gemm.launchers import OurGemm
from fused_norm.ops.gemm.samples import sample_arguments
from fused_norm.planning.costs import Costs
from fused_norm.program.library import copy
from fused_norm.program.recipe import E4M3

BF16, HOPPER = torch.bfloat16, CHIPS["sm_90"]
K, N = 4096, 14336
ROWS = 1, 16, 64, 128, 512, 8192
_FP8 = Quantization(E4M3, a=E4M3)
FORMATS = {
    "fp8": _FP8,
    "fp8, fp32 sums": replace(_FP8, promotes=True),
    "fp8 blocks": replace(_FP8, span=128, group=128, promotes=True),
    "int8": Quantization("int8", a="int8"),
    "fp8 weights": Quantization(E4M3),
    "int8 weights": Quantization("int8"),
    "int4 weights": Quantization(INT4, "bfloat16", group=128),
}
_SETS = 5  # of inputs, which together exceed L2


def beside_peers(name: str) -> dict:
    """For each row count: our microseconds, PyTorch's and QuACK's."""
    spec, results = GemmSpec(BF16, K, (N,), copy(BF16), quantization=FORMATS[name]), {}
    gemms = {rows: OurGemm(spec, Costs().fastest(spec, rows), weights_are_settled=True) for rows in ROWS}
    launchers = {rows: gemm.launcher(HOPPER) for rows, gemm in gemms.items()}
    for rows, launch in launchers.items():
        sets = [sample_arguments(spec, gemms[rows].config, rows, "cuda") for _ in range(_SETS)]
        operands = [spec.sorted_inputs(each.inputs) for each in sets]
        calls = {"ours": [lambda each=each, launch=launch: launch(*each) for each in sets]}
        for peer, prepare in ("pytorch", _pytorch), ("quack", _quack):
            try:
                calls[peer] = [prepare(FORMATS[name], each) for each in operands]
                calls[peer][0]()
            except (RuntimeError, NotImplementedError):  # it lacks this format or row count
                calls.pop(peer, None)
        contenders = {peer: lambda index, each=each: each[index]() for peer, each in calls.items()}
        with card.exclusive():
            times = microseconds(contenders, [(index,) for index in range(_SETS)], _SETS * (1 + (rows < 8192)), 5)
        results[f"{rows} rows"] = " / ".join(str(times.get(peer, "-")) for peer in ("ours", "pytorch", "quack"))
    return results


def _pytorch(quantization: Quantization, operands: Inputs) -> Callable[[], Any]:
    """`_int_mm` applies no scales. 8-bit weights are dequantized by a compiled kernel, as under stock Inductor."""
    a, weight, scales = operands.a[0], operands.weights[0][0], operands.scales[0][0]
    if quantization.is_int4:
        packed, pairs = weight.view(len(weight), -1, 32, 4), scales.view(len(scales), -1, 2)
        return lambda: torch.ops.aten._weight_int4pack_mm(a, packed, quantization.group, pairs)
    if not quantization.a:
        return lambda: a @ _dequantized(weight, scales).T
    if quantization.a == "int8":
        return lambda: torch._int_mm(a, weight.T)
    a_scales = operands.a_scales[0]
    if quantization.group:
        a_scales, scales = (each.T.contiguous().T for each in (a_scales, scales))
    is_fast = not quantization.promotes
    return lambda: torch._scaled_mm(a, weight.T, a_scales, scales, out_dtype=BF16, use_fast_accum=is_fast)


@torch.compile(dynamic=False)
def _dequantized(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weight.float() * scales.T).to(BF16)


def _quack(quantization: Quantization, operands: Inputs) -> Callable[[], Any]:
    """It repacks weights ahead of time, applies no scales for rows or columns, and its INT4 has no zeros."""
    let_quack_hash_the_dsl()
    from quack.gemm import gemm
    from quack.gemm_w4 import gemm_w4a16, prepare_w4_weight

    a, weight = operands.a[0], operands.weights[0][0]
    if quantization == FORMATS["fp8, fp32 sums"]:
        out = a.new_empty(len(a), N, dtype=BF16)
        return lambda: gemm(
            a, weight, out, None, None, tile_M=128, tile_N=128, cluster_M=1 + (len(a) > 128), cluster_N=1
        )
    if quantization.a:
        raise NotImplementedError
    name, scales = {E4M3: "fp8"}.get(quantization.weights, quantization.weights), None
    if quantization.is_int4:
        weight, scales = weight.view(torch.uint8).view(N, K // 2), operands.scales[0][0][:, ::2].T.contiguous()
    repacked = prepare_w4_weight(weight, scales, name)
    return lambda: gemm_w4a16(a, *repacked, wformat=name)
