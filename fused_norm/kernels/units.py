"""The sizes that all kernels count in."""

import torch

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WARP = 32
ACCESS_BYTES = 16
FULL_ALIGNMENT = 8  # elements of the narrowest dtype in an access


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
