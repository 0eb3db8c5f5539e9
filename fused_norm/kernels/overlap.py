"""Programmatic dependent launch: a kernel starts while the one before it drains. Before Hopper these do nothing."""

import cutlass.cute as cute

from fused_norm.kernels.chips import being_built_for


def can_overlap() -> bool:
    return being_built_for.get().has_clusters


def prefetch(source: cute.Tensor) -> None:
    """Into L2, which is safe even if the previous kernel still writes there."""
    if can_overlap():
        cute.arch.prefetch(source.iterator.llvm_ptr, cache_level="L2")


def wait_for_previous() -> None:
    if can_overlap():
        cute.arch.griddepcontrol_wait()


def let_next_start() -> None:
    """Only after `wait_for_previous`: the skinny GEMM counts on that for its early loads."""
    if can_overlap():
        cute.arch.griddepcontrol_launch_dependents()
