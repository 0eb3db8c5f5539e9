"""Specs that between them take every path through the row kernel."""

import math

import torch

from fused_norm.kernels.row_config import RowSpec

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
    "two-element vectors": spec(4096, HALF, alignment=2),
    "whole block": spec(4096),
    "several rows and warps": spec(320, residual=None, h=None, weight=None, eps_is_floor=True),
    "fp32": layer_spec(2880, FP32),
    "fp32 stream": spec(2048, residual=FP32, h=FP32, weight=FP32),
    "fp32 weight": spec(1152, h=None, weight=FP32),
    "cluster of 2": layer_spec(5120),
    "odd cluster": spec(12289, HALF),
    "cluster of 8": spec(65536),
    "large blocks": layer_spec(131072, FP32),
    "row in shared memory": layer_spec(458752),
}
