"""Reads what follows a tensor, walking towards the graph's outputs: `x * gate(x)`, perhaps times another tensor.

Each node becomes a polynomial in `x`, the gates and that factor, so the order of operands and products does not matter.
"""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_norm.kernels.units import DTYPES
from fused_norm.ops.shapes import same_shape
from fused_norm.patterns import gates
from fused_norm.patterns.gates import Polynomial
from fused_norm.patterns.nodes import (
    MUL,
    aten,
    inner_readers,
    is_op,
    is_pointwise,
    is_tensor,
    is_widening,
    readers,
    strip,
    value,
)
from fused_norm.patterns.scalars import constant

_HIGHEST_DEGREE = 3
_MOST_NODES = 32


@dataclass(frozen=True)
class Activation:
    """`output = name(x) * factor`. Nothing outside `nodes` reads any of them but `output`, or `x` but to return it."""

    name: str  # "silu", "gelu" or "gelu_tanh"
    output: Node
    factor: Node | None  # of x's shape, without its casts; it may stand after x in the graph
    nodes: frozenset[Node]


def activations_of(x: Node) -> list[Activation]:
    """The gated reading, then the ungated one, each where there is one."""
    if not is_tensor(x) or value(x).dtype not in DTYPES:
        return []
    known = {x: gates.X}
    pending = set(inner_readers(x))
    factor: Node | None = None
    longest: dict[Node | None, Activation] = {}
    while pending and len(known) <= _MOST_NODES:
        node = min(pending)  # in graph order, so an operand that is not known does not depend on x
        pending.remove(node)
        factor = factor or _factor_of(node, x, known)
        polynomial = gates.evaluate(node, [_operand(arg, known, factor) for arg in node.args])
        if not polynomial or max(map(len, polynomial)) > _HIGHEST_DEGREE:
            break
        known[node] = polynomial
        # With no reader pending, all that leaves x passes through this node.
        if not pending and (name := _name(polynomial, factor is not None)):
            longest[factor] = Activation(name, node, factor, frozenset(known) - {x})
        pending.update(readers(node))
    return list(reversed(longest.values()))


def is_gate(node: Node) -> bool:
    """Each activation has exactly one of these."""
    return is_op(node, aten.sigmoid.default, aten.silu.default, aten.exp.default, aten.tanh.default, aten.erf.default)


def activation_through(gate: Node) -> tuple[Node, Activation] | None:
    """The longest one that `gate` is part of, and its `x`."""
    x: Any = gate
    while is_pointwise(x) and (x := next((arg for arg in x.args if is_tensor(arg) and value(arg).ndim), None)):
        if found := next((each for each in activations_of(x) if gate in each.nodes), None):
            return strip(x, is_widening), found
    return None


def _factor_of(node: Node, x: Node, known: dict[Node, Polynomial]) -> Node | None:
    if is_op(node, *MUL):
        for arg in filter(is_tensor, node.args):
            if arg not in known and value(arg).dtype in DTYPES and same_shape(value(arg).shape, value(x).shape):
                return strip(arg)
    return None


def _operand(arg: Any, known: dict[Node, Polynomial], factor: Node | None) -> Polynomial | None:
    if isinstance(arg, Node) and arg in known:
        return known[arg]
    if factor is not None and strip(arg) is factor:
        return {("factor",): 1.0}
    number = constant(arg)
    return {(): number} if number else None


def _name(polynomial: Polynomial, gated: bool) -> str | None:
    others = ("x", "factor") if gated else ("x",)
    return next(
        (name for name in gates.NAMES if gates.close(polynomial, gates.collect([((name, *others), 1.0)]))), None
    )
