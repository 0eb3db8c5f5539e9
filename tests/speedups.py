"""Takes out costs that have no bearing on any result."""

import gc
import logging
import os
import shutil
from pathlib import Path

import torch._dynamo.guards
import torch._inductor.config


def with_a_deep_stack(function):
    """CPython maps a 16 KiB chunk for each call that crosses the end of the last one, and unmaps it on return.

    Tracing does so thousands of times a second. A frame of 1 MiB gets a chunk of 2, with room for all that it calls.
    """

    def call(*args, **kwargs):
        __tracebackhide__ = True
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=2**17)
    return call


def build_sooner():
    """Scalar, unoptimised C++. Also in the processes that this one starts, which share its precompiled header."""
    if "CXX" not in os.environ and shutil.which("g++"):
        os.environ.update(CXX=str(Path(__file__).with_name("quick-g++")), TORCHINDUCTOR_VEC_ISA_OK="0")
        torch._inductor.config.cpp.cxx = (None, os.environ["CXX"])
        torch._inductor.config.cpp.vec_isa_ok = False


def trace_sooner():
    """After the imports."""
    gc.freeze()  # or it searches PyTorch's own objects for garbage
    gc.set_threshold(50_000)
    trace_log = logging.getLogger("torch.__trace")  # prints every graph, once pytest gives it a handler
    trace_log.handlers, trace_log.propagate = [], True
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0  # flushes the CPU's caches, for a line in a log
