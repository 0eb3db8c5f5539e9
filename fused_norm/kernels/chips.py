"""The chips that have kernels, and their limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    arch: str  # what the DSL compiles for
    shared_memory: int  # bytes a block may ask for
    max_cluster: int
    multiprocessors: int  # of its largest part, which emulation stands for
    has_wgmma: bool = False
    converts_e2m1: bool = False


CHIPS = {
    chip.name: chip
    for chip in [
        Chip("sm_90", "sm_90a", shared_memory=227 * 1024, max_cluster=8, multiprocessors=132, has_wgmma=True),
        Chip("sm_100", "sm_100a", shared_memory=227 * 1024, max_cluster=8, multiprocessors=148, converts_e2m1=True),
    ]
}
