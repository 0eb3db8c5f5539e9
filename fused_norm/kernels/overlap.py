"""Programmatic dependent launch: a kernel starts while the one before it drains. Before Hopper these do nothing."""

import cutlass.cute as cute
from cutlass.cutlass_dsl import CuTeDSL


def can_overlap() -> bool:
    """On the chip that is being compiled for."""
    return CuTeDSL._get_dsl().get_arch_enum().major >= 9


def wait_for_previous() -> None:
    if can_overlap():
        cute.arch.griddepcontrol_wait()


def let_next_start() -> None:
    """Only after `wait_for_previous`: the skinny GEMM counts on that for its early loads."""
    if can_overlap():
        cute.arch.griddepcontrol_launch_dependents()
