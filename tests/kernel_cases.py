"""Specs that between them take every path through the row kernel."""

import math

import torch

from fused_norm.kernels.backward_config import BackwardSpec
from fused_norm.kernels.rope_config import RopeSpec, Rotation
from fused_norm.kernels.row_config import BranchSpec, RowSpec

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def spec(width, dtype=BF16, **changes):
    operands = dict.fromkeys(("x", "y", "residual", "h", "weight"), dtype)
    return RowSpec(width, **operands | {"alignment": math.gcd(8, width)} | changes)


def layer_spec(width, dtype=BF16, **changes):
    return spec(width, dtype, bias=dtype, centered=True, save_rstd=True, save_mean=True, **changes)


SPECS = {
    "one column": spec(1),
    "part of a warp": spec(128),
    "ragged part of a warp": layer_spec(100, HALF),
    "ragged warps": spec(576, save_rstd=True),
    "odd width": layer_spec(1023),
    "narrow and odd": layer_spec(15),
    "two-element vectors": spec(4096, HALF, alignment=2),
    "whole block": spec(4096),
    "several rows and warps": spec(448, residual=None, h=None, weight=None, eps_is_floor=True),
    "fp32": layer_spec(2880, FP32),
    "fp32 stream": spec(2048, residual=FP32, h=FP32, weight=FP32),
    "fp32 weight": spec(1152, h=None, weight=FP32),
    "cluster of 2": layer_spec(5120),
    "odd cluster": spec(12289, HALF),
    "cluster of 8": spec(65536),
    "large blocks": layer_spec(131072, FP32),
    "row in shared memory": layer_spec(458752),
    "sandwich": spec(1152, branch=BranchSpec(BF16, save_rstd=True), save_rstd=True),
    "sandwich on a cluster": spec(5376, HALF, branch=BranchSpec(None)),
    "sandwich in shared memory": spec(147456, FP32, branch=BranchSpec(BF16)),
    "early weight": spec(1152, weight_is_early=True, save_rstd=True),
    "early weight on a cluster": layer_spec(5377, HALF, weight_is_early=True),
    "late add": layer_spec(2048, h=None, residual_is_late=True),
    "gate before, in groups": spec(520, h=None, gate="silu", groups=3, save_rstd=True),
    "gate after": spec(128, h=None, gate="gelu_tanh", residual=FP32, residual_is_late=True),
}


def activation_spec(width, activation="silu", **changes):
    return spec(width, h=None, weight=None, activation=activation, **changes)


# Each with the quantizers to run on it.
QUANT_SPECS = {
    "one block": (spec(16, h=None), ["nvfp4", "per token"]),
    "ragged part of a warp": (spec(96, h=None), ["nvfp4", "mxfp8 rceil, swizzled", "torchao per tensor"]),
    "odd width": (spec(1023, h=None), ["static", "torchao int8"]),
    "pairs": (spec(1040, h=None, alignment=2), ["nvfp4", "int8 per token"]),
    "ragged warps": (spec(2880, HALF, h=None), ["per 64, powers of two, transposed", "nvfp4, dynamic global scale"]),
    "fp32": (spec(1152, FP32, h=None), ["per 128", "nvfp4", "torchao training"]),
    "cluster of 2": (spec(7168, h=None, centered=True, bias=BF16), ["per token", "per 128", "torchao per tensor"]),
    "sum read back": (spec(5120, rounds_sum=True), ["torchao per tensor", "nvfp4, dynamic global scale"]),
    "cluster of 8": (spec(65536, h=None), ["torchao per row", "mxfp8 floor"]),
    "row in shared memory": (spec(147456, h=None), ["per token", "nvfp4"]),
    "gated": (activation_spec(14336), ["torchao per row", "per 128", "static", "nvfp4, dynamic global scale"]),
    "gated gelu": (activation_spec(6912, "gelu_tanh"), ["per token"]),
    "gated, in ragged blocks": (activation_spec(2880), ["nvfp4", "mxfp8 rceil, swizzled"]),
    "ungated, in blocks of two rows": (activation_spec(3072, "gelu", residual=None), ["per 128"]),
    "ungated": (activation_spec(320, "gelu", residual=None), ["mxfp4"]),
}


def backward_spec(width, dtype=BF16, **changes):
    operands = dict.fromkeys(("x", "dresidual", "weight", "dweight"), dtype) | dict(dys=(dtype,), dxs=(dtype,))
    return BackwardSpec(width, **operands | changes)


def layer_backward_spec(width, dtype=BF16, **changes):
    return backward_spec(width, dtype, dbias=dtype, centered=True, **changes)


BACKWARD_SPECS = {
    "two columns": backward_spec(2),
    "heads": backward_spec(128, dresidual=None),
    "ragged part of a warp": layer_backward_spec(100, HALF),
    "ragged warps": backward_spec(576, dys=(BF16,) * 3),
    "frozen weight": backward_spec(2048, dweight=None),
    "no weight": backward_spec(1152, weight=None, dweight=None, dresidual=None),
    "only a bias": layer_backward_spec(768, weight=None, dweight=None),
    "autocast": backward_spec(2880, FP32, dys=(BF16, BF16), dxs=(FP32, BF16)),
    "whole block": backward_spec(4096),
    "two vectors a thread": backward_spec(7168),
    "cluster of 2": layer_backward_spec(9216, FP32),
    "ragged cluster": backward_spec(20490, HALF),
    "cluster of 8": backward_spec(65536),
}
BY_TMA = {name: BACKWARD_SPECS[name] for name in ("heads", "only a bias", "two vectors a thread", "cluster of 8")} | {
    "autocast": backward_spec(2048, FP32, dys=(BF16, BF16), dxs=(FP32, BF16))
}


ROPE_SPECS = {
    "queries and keys": RopeSpec(128, Rotation(128), BF16, BF16, BF16, BF16, count=2),
    "training": RopeSpec(256, Rotation(256), BF16, FP32, FP32, FP32, count=2, save_rstd=True),
    "partial": RopeSpec(256, Rotation(64), HALF, HALF, HALF, HALF),
    "idle lanes": RopeSpec(96, Rotation(96, has_angle_per_pair=True), FP32, FP32, BF16, eps_is_floor=True),
    "interleaved": RopeSpec(512, Rotation(512, interleaved=True), BF16, BF16, FP32, BF16, count=2),
    "partial pairs": RopeSpec(80, Rotation(20, True, True), BF16, BF16, BF16, BF16, save_rstd=True),
    "wide pairs": RopeSpec(16, Rotation(16, True, True), HALF, HALF, FP32),
}
