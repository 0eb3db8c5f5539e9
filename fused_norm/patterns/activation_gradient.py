"""Reads what follows a gradient `dy`, as polynomials like those of `activation.py`:

dx      = dy * factor * (gate(x) + x * gate'(x))
dfactor = dy * x * gate(x)
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fused_norm.ops.shapes import same_shape
from fused_norm.patterns import gates
from fused_norm.patterns.gates import DENSITY, LOGITS, Polynomial
from fused_norm.patterns.nodes import ancestors, is_pointwise, is_tensor, keeps_rows, readers, strip, value
from fused_norm.patterns.pointwise import Apply, Formula
from fused_norm.patterns.scalars import constant

_MOST_NODES = 64


@dataclass(frozen=True)
class ActivationGradient:
    formulas: dict[Node, Formula]  # for the gradient of x, and of the factor where it is gated
    nodes: tuple[Node, ...]


def gradient_after(dy: Node) -> ActivationGradient | None:
    """Nothing but the results leaves the nodes that read `dy`."""
    if not is_tensor(dy):
        return None
    following: set[Node] = set()
    pending = [dy]
    while pending and len(following) <= _MOST_NODES:
        inside = {reader for reader in readers(pending.pop()) if is_pointwise(reader)} - following
        following |= inside
        pending += inside
    results = [node for node in (dy, *following) if not following.issuperset(readers(node))]
    if pending or dy in results or len(results) > 2:
        return None

    def is_leaf(node: Node) -> bool:
        return node is dy or not is_tensor(node) or not is_pointwise(node)

    nodes = sorted(ancestors(results, is_leaf))
    leaves = {each for node in nodes for each in node.all_input_nodes if is_leaf(each) and constant(each) is None}
    if len(nodes) > _MOST_NODES or not all(
        is_tensor(each) and same_shape(value(each).shape, value(dy).shape) for each in leaves
    ):
        return None
    sources = {leaf: strip(leaf, keeps_rows) for leaf in leaves - {dy}}
    if len(set(sources.values())) != len(results):
        return None
    for products in itertools.permutations(sorted(set(sources.values()))):
        symbols = dict(zip(products, ("x", "factor"), strict=False))
        known: dict[Node, Polynomial] = {leaf: {(symbols[source],): 1.0} for leaf, source in sources.items()}
        known[dy] = {("dy",): 1.0}
        if not _evaluate_all(nodes, known):
            continue
        for name, ordered in itertools.product(gates.NAMES, itertools.permutations(results)):
            expected = _gradients(name, gated=len(products) == 2)
            if all(gates.close(known[node], each) for node, each in zip(ordered, expected, strict=True)):
                leaf_of = {source: leaf for leaf, source in sorted(sources.items())}
                formulas = _formulas(name, dy, *map(leaf_of.__getitem__, products))
                return ActivationGradient(dict(zip(ordered, formulas, strict=True)), tuple(nodes))
    return None


def _formulas(name: str, dy: Node, x: Node, factor: Node | None = None) -> list[Formula]:
    dx = Apply(f"{name}_backward", (dy, x))
    return [Apply("mul", (dx, factor)), Apply("mul", (dy, Apply(name, (x,))))] if factor else [dx]


def _evaluate_all(nodes: list[Node], known: dict[Node, Polynomial]) -> bool:
    def operand(arg: Any) -> Polynomial | None:
        if isinstance(arg, Node) and arg in known:
            return known[arg]
        return {(): number} if (number := constant(arg)) else None

    for node in nodes:
        if not (polynomial := gates.evaluate(node, list(map(operand, node.args)))) or len(polynomial) > _MOST_NODES:
            return False
        known[node] = polynomial
    return True


def _gradients(name: str, gated: bool) -> list[Polynomial]:
    if name in LOGITS:
        x_times_slope = {monomial: number * len(monomial) for monomial, number in LOGITS[name].items()}
        change = gates.product(x_times_slope, {(name,): 1.0, (name, name): -1.0})
    else:
        change = {(DENSITY, "x"): 1 / math.sqrt(2 * math.pi)}
    slope = gates.collect([((name,), 1.0), *change.items()])
    dx = gates.product(slope, {("dy", "factor") if gated else ("dy",): 1.0})
    return [dx, gates.collect([(("dy", "x", name), 1.0)])][: 1 + gated]
