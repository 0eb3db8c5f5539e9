"""A user's Triton kernel. Only a machine with a GPU can import it."""

import triton
import triton.language as tl


@triton.jit
def copy(source, out):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + offsets, tl.load(source + offsets))
