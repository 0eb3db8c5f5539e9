"""The pass on the joint graph of a training step, which rewrites each norm's backward."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fused_norm import compat, config
from fused_norm.passes.snapshot import Snapshot
from fused_norm.patterns import editing
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.patterns.norm_backward import NormBackward
from fused_norm.patterns.rule import Context, Outcome, apply
from fused_norm.patterns.traffic import Traffic

log = logging.getLogger(__name__)

_OUTCOME = "fused_norm_backward"  # in the metadata of a norm's root, which partitioning keeps


@dataclass(frozen=True, eq=False)
class BackwardPass(compat.CustomGraphPass):
    context: Callable[[Norm, Traffic | None], Context | str]

    def uuid(self) -> Any:
        return type(self).__name__  # the forward pass's has all that this one depends on

    def __call__(self, graph: Graph) -> None:
        roots = [node for node in graph.nodes if root_power(node) and not is_backward(node)]
        if not roots or not any(map(is_backward, graph.nodes)):
            return
        snapshot = Snapshot(graph)
        try:
            self._rewrite(graph, roots)
        except Exception:
            log.warning("a bug in fused-norm leaves this backward graph to Inductor; please report it", exc_info=True)
            for root in roots:
                root.meta.pop(_OUTCOME, None)
            snapshot.restore()

    def _rewrite(self, graph: Graph, roots: list[Node]) -> None:
        traffic = None if config.force else Traffic(graph)
        editing.count_mutations(graph)
        # The last first: its gradient is what the norm before it adds to its own.
        for root in reversed(roots):
            if isinstance(norm := recognise(root), Norm) and isinstance(
                context := self.context(norm, traffic), Context
            ):
                root.meta[_OUTCOME] = tuple(apply([NormBackward], norm, context))
        compat.stable_topological_sort(graph)
        graph.lint()


def with_backward(forward: Outcome, root: Node) -> Outcome:
    if _OUTCOME not in root.meta:
        return forward
    backward = Outcome(*root.meta[_OUTCOME])
    reason = forward.reason or (backward.reason and f"in its backward, {backward.reason}")
    return forward._replace(absorbed=sorted({*forward.absorbed, *backward.absorbed}), reason=reason)
