"""Holds some SMs from another stream, as a collective does."""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

_LONGEST = 20 * 10**9  # nanoseconds, after which it lets go by itself


@triton.jit
def _wait(flag, LONGEST: tl.constexpr):
    end = tl.extra.cuda.globaltimer() + LONGEST
    while (tl.load(flag, volatile=True) == 0) & (tl.extra.cuda.globaltimer() < end):
        tl.inline_asm_elementwise("nanosleep.u32 20000;", "=r", [], tl.int32, is_pure=False, pack=1)


@contextlib.contextmanager
def holding(multiprocessors: int) -> Iterator[None]:
    """Within it, nothing may wait for the whole device, nor load a kernel for the first time."""
    flag = torch.ones(1, dtype=torch.int32, device="cuda").fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        if multiprocessors:
            _wait[(multiprocessors,)](flag, _LONGEST, num_warps=16)
    try:
        yield
    finally:
        flag.fill_(1)
        torch.cuda.synchronize()
