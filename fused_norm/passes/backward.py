"""The passes for training: norms in the joint graph, and activations in the backward graph."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.passes.snapshot import Snapshot
from fused_norm.patterns import editing
from fused_norm.patterns.activation import is_gate
from fused_norm.patterns.activation_backward import ActivationBackward
from fused_norm.patterns.gradient import has_input_gradient, is_backward
from fused_norm.patterns.moment import match_moment
from fused_norm.patterns.nodes import aten, operand
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.patterns.norm_backward import NormBackward
from fused_norm.patterns.rule import Context, Outcome, apply
from fused_norm.patterns.traffic import Traffic

log = logging.getLogger(__name__)

_OUTCOME = "fused_norm_backward"  # in the metadata of a norm's root, which partitioning keeps


@dataclass(frozen=True, eq=False)
class _TrainingPass(compat.CustomGraphPass):
    context: Callable[[Node, Traffic | None], Context | str]
    forward_uuid: Callable[[], Any]

    def uuid(self) -> Any:
        return (uuid := self.forward_uuid()) and (type(self).__name__, uuid)


class JointPass(_TrainingPass):
    """Before partitioning, so that only what the backward op reads is saved."""

    def __call__(self, graph: Graph) -> None:
        roots = [node for node in graph.nodes if root_power(node) and not is_backward(node)]
        if not roots or not any(map(is_backward, graph.nodes)):
            return
        with _rewriting(graph) as traffic:
            outcomes = {}
            # The last first: its gradient is what the norm before it adds to its own.
            for root in reversed(roots):
                if isinstance(norm := recognise(root), Norm) and isinstance(
                    context := self.context(root, traffic), Context
                ):
                    outcomes[root] = tuple(_fuse_backward(norm, context))
            compat.stable_topological_sort(graph)  # before the report can hear of them, since it may fail
            for root, outcome in outcomes.items():
                root.meta[_OUTCOME] = outcome


class BackwardPass(_TrainingPass):
    def __call__(self, graph: Graph) -> None:
        if not any(map(is_gate, graph.nodes)):
            return
        with _rewriting(graph) as traffic:
            for product in graph.find_nodes(op="call_function", target=aten.mm.default):
                context = self.context(product, traffic)
                if isinstance(context, Context) and (match := ActivationBackward.match(product, context)):
                    reason = match.check()
                    log.info(
                        "the backward of %s after %s %s",
                        match.gradient.name,
                        product.name,
                        f"is not fused: {reason}" if reason else "is fused",
                    )
                    if reason is None:
                        match.rewrite()


def _fuse_backward(norm: Norm, context: Context) -> Outcome:
    outcome = apply([NormBackward], norm, context)
    if outcome.fused or outcome.reason:
        return outcome
    is_missed = (moment := match_moment(operand(norm.root))) and has_input_gradient(norm, moment)
    return outcome._replace(reason="the gradient is not recognised as a norm's" if is_missed else None)


@contextlib.contextmanager
def _rewriting(graph: Graph) -> Iterator[Traffic | None]:
    snapshot = Snapshot(graph)
    editing.count_mutations(graph)
    try:
        yield Traffic.unless_skipped(graph)
        compat.stable_topological_sort(graph)
        graph.lint()
    except Exception:
        log.warning("a bug in fused-norm leaves this backward graph to Inductor; please report it", exc_info=True)
        snapshot.restore()


def with_backward(forward: Outcome, root: Node) -> Outcome:
    if _OUTCOME not in root.meta:
        return forward
    backward = Outcome(*root.meta[_OUTCOME])
    reasons = forward.reason, backward.reason and f"in its backward, {backward.reason}"
    reason = "; ".join(filter(None, reasons)) or None
    return forward._replace(absorbed=sorted({*forward.absorbed, *backward.absorbed}), reason=reason)
