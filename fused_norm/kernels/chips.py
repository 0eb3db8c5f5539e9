"""The chips that have kernels, and their limits."""

import contextvars
from dataclasses import dataclass, replace

_KIB = 1024


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str  # what the DSL compiles for
    shared_memory: int  # bytes a block may ask for
    max_cluster: int
    multiprocessors: int  # of its largest part, which emulation stands for
    bytes_in_flight: int  # from each SM, to keep memory busy; more only lengthens the queues
    is_measured: bool = False  # our kernels have run on it, and its heuristics come from that
    has_tma: bool = True
    has_wgmma: bool = False
    converts_fp8: bool = True
    converts_e2m1: bool = False

    @property
    def has_clusters(self) -> bool:
        """With them came dependent launch, and barriers that put a thread to sleep."""
        return self.max_cluster > 1


_AMPERE = Chip("sm_80", "sm_80", 163 * _KIB, 1, 108, bytes_in_flight=32 * _KIB, has_tma=False, converts_fp8=False)
_SMALL_AMPERE = replace(_AMPERE, shared_memory=99 * _KIB, bytes_in_flight=16 * _KIB)
CHIPS = {
    chip.name: chip
    for chip in [
        _AMPERE,
        replace(_SMALL_AMPERE, name="sm_86", arch="sm_86", multiprocessors=84),
        replace(_SMALL_AMPERE, name="sm_89", arch="sm_89", multiprocessors=142, converts_fp8=True),
        Chip("sm_90", "sm_90a", 227 * _KIB, 8, 132, bytes_in_flight=40 * _KIB, is_measured=True, has_wgmma=True),
        Chip("sm_100", "sm_100a", 227 * _KIB, 8, 148, bytes_in_flight=80 * _KIB, converts_e2m1=True),
        Chip("sm_120", "sm_120a", 99 * _KIB, 8, 188, bytes_in_flight=16 * _KIB, converts_e2m1=True),
    ]
}

being_built_for = contextvars.ContextVar("being_built_for", default=CHIPS["sm_90"])  # while a kernel is traced
