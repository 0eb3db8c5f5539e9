"""Picks the counter from which a launch claims its tiles. Two launches that may run at once never share one."""

import functools
import itertools
from collections.abc import Callable

from fused_norm import compat
from fused_norm.kernels.gemm.config import COUNTERS
from fused_norm.ops.building import Kernel

NO_COUNTER = -1


@functools.cache
def counter_picker(kernel: Kernel) -> Callable[[int], int]:
    """For the current stream of a device. Each has one. A captured launch, which may replay on any, has its own.

    Once they run out, tiles are dealt in advance.
    """
    numbers, of_streams = itertools.count(), dict[int, int]()
    current_stream, is_capturing = compat.raw_stream_getter(), compat.capture_getter()

    def pick(device: int) -> int:
        if is_capturing():
            number = next(numbers)
        elif (number := of_streams.get(stream := current_stream(device), -1)) < 0:
            number = of_streams.setdefault(stream, next(numbers))
        return number if number < COUNTERS else NO_COUNTER

    return pick
