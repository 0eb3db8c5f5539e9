"""Which of a graph's nodes lie on a device that has kernels."""

from torch.fx import Node

from fused_norm import config
from fused_norm.compat.settings import wants_cpp
from fused_norm.ops.target import Target, find_target
from fused_norm.passes import findings
from fused_norm.patterns.nodes import first_tensor


def has_a_target(node: Node) -> bool:
    return isinstance(target_of(node), Target)


def has_a_measured_chip(node: Node) -> bool:
    """For a rewrite that only pays by our kernels, and that no first compile checks."""
    return isinstance(target := target_of(node), Target) and target.chip.is_measured


def target_of(node: Node) -> Target | str:
    """Or why it has none."""
    target = find_target(first_tensor(node).device, config.emulate)
    if isinstance(target, Target) and target.emulated and wants_cpp() and not findings.wanted.get():
        return "emulation runs in Python, which cpp_wrapper and AOTInductor cannot call"
    return target
