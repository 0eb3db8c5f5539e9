"""Activation checkpointing, as the joint graph shows it: tags on the forward nodes that the backward computes again.

Our ops take over those tags, so the backward runs the same kernels on the same inputs. The tags decide only what is
kept in memory.
"""

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fused_norm.patterns.nodes import is_cast, is_small, is_view, operand
from fused_norm.reasons import Cause

_POLICY, _REGION = "recompute", "ac_graph_id"
_RECOMPUTED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE

# On an op that normalises a saved sum once more: which outputs of the op that stored the sum equal its own.
REPEATS = "fused_norm_repeats"


def region(node: Node) -> int | None:
    """The number of the checkpoint that recomputes it, if one does."""
    return node.meta.get(_REGION, 0) if node.meta.get(_POLICY) in _RECOMPUTED else None


def is_recomputed(steps: Iterable[Node]) -> bool:
    return any(region(node) is not None for node in _activations(steps))


def crossed(steps: Iterable[Node]) -> str | None:
    """Why these steps cannot be one op, which is recomputed whole or not at all."""
    is_mixed = len(set(map(region, _activations(steps)))) > 1
    return Cause.RECOMPUTATION("checkpointing saves a value between its steps") if is_mixed else None


def ends_at(total: Node | None, later_steps: Iterable[Node]) -> str | None:
    """Why a sum and the steps after it cannot be one op, which would be saved where stock recomputes the sum."""
    is_last = total is not None and region(total) is not None and not is_recomputed(later_steps)
    return Cause.RECOMPUTATION("a checkpoint ends at its sum, which would have to be saved") if is_last else None


def tags_of(node: Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in (_POLICY, _REGION) if key in node.meta}


def shared_tags(steps: Iterable[Node]) -> dict[str, Any]:
    """None where the steps differ, so that what their op stores is saved."""
    activations = _activations(steps)
    return tags_of(activations[0]) if activations and not crossed(activations) else {}


def repeating(outputs: dict[str, Node], again: dict[str, Node]) -> dict[str, Node]:
    """Notes that all the outputs of a second op, `again`, equal their namesakes among the first's."""
    for output in list(again.values())[:1]:
        operand(output).meta[REPEATS] = [list(outputs).index(name) for name in again]
    return again


def forget(backward: Graph) -> None:
    """Once a graph is partitioned, they would only keep its steps apart."""
    for node in backward.nodes:
        node.meta = {key: each for key, each in node.meta.items() if key not in (_POLICY, _REGION)}


def save(node: Node) -> None:
    node.meta[_POLICY] = CheckpointPolicy.MUST_SAVE


def _activations(steps: Iterable[Node]) -> list[Node]:
    return [node for node in steps if not (is_cast(node) or is_view(node) or is_small(node))]
