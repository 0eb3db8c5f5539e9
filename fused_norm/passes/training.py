"""The passes for training.

Norms are fused in the joint graph, in both directions. So only what our ops read is saved, and whatever the partitioner
recomputes, it recomputes with the forward's own kernels.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph

from fused_norm import compat
from fused_norm.compat.settings import unsupported_setting
from fused_norm.compat.training import gradients, recomputes_unknown_ops, simplified
from fused_norm.passes import failed_builds
from fused_norm.passes.forward_view import forward_alone
from fused_norm.passes.fusion import Decided, FusionPass, anchors
from fused_norm.passes.recomputation import drop_what_only_the_backward_needs, save_what_later_checkpoints_read
from fused_norm.passes.snapshot import undone_on_error
from fused_norm.patterns.activation import is_gate
from fused_norm.patterns.gradient import has_input_gradient, is_backward
from fused_norm.patterns.moment import match_moment
from fused_norm.patterns.nodes import aten, is_op, operand
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.planning import editing
from fused_norm.planning.choice import apply
from fused_norm.planning.gemm.activation_backward import ActivationBackward
from fused_norm.planning.norm_backward import NormBackward
from fused_norm.planning.rule import Context, Outcome, note_backward
from fused_norm.planning.traffic import Traffic
from fused_norm.reasons import Cause

log = logging.getLogger(__name__)

_UNDER_A_BUDGET = "under an activation memory budget, since the partitioner would recompute ours as if it were free"
_NOT_IN_A_JOINT_GRAPH = Cause.RECOMPUTATION(
    "its backward is traced apart, as for torch.cond, and would recompute it with other bits"
)


@dataclass(frozen=True, eq=False)
class JointPass(compat.CustomGraphPass):
    fusion: FusionPass
    decided: list[Decided] = field(default_factory=list)  # a nested compile region has a joint graph of its own

    def uuid(self) -> Any:
        return (uuid := self.fusion.uuid()) and ("joint", uuid)

    def __call__(self, graph: Graph) -> None:
        if gradients(graph):
            with failed_builds.watching(graph):
                self._fuse(graph)

    def _fuse(self, graph: Graph) -> None:
        if any(anchors(graph)) and not unsupported_setting():
            self._fuse_gradients(graph)
            graph = simplified(graph)
        gemm_veto = _UNDER_A_BUDGET if recomputes_unknown_ops(graph) else None
        with forward_alone(graph):
            self.decided.append(replace(self.fusion, may_be_recomputed=True, gemm_veto=gemm_veto).decide(graph))
        save_what_later_checkpoints_read(graph)
        _spell_reshapes_as_views(graph)

    def _fuse_gradients(self, graph: Graph) -> None:
        roots = [node for node in graph.nodes if root_power(node) and not is_backward(node)]
        with _rewriting(graph) as traffic:
            # The last first: its gradient is what the norm before it adds to its own.
            for root in reversed(roots):
                norm, context = recognise(root), self.fusion.context(root, traffic)
                if isinstance(norm, Norm) and isinstance(context, Context):
                    note_backward(root, _fuse_gradient(norm, context))


@dataclass(eq=False)
class ForwardPass(compat.CustomGraphPass):
    """Reports what the joint pass decided, since only notes on a partitioned graph are cached."""

    joint: JointPass
    announced: int = 0

    def uuid(self) -> Any:
        return (uuid := self.joint.uuid()) and ("forward", uuid, [each.note for each in self.joint.decided])

    def __call__(self, graph: Graph) -> None:
        drop_what_only_the_backward_needs(graph)
        for decided in self.joint.decided[self.announced :]:
            decided.announce()
        self.announced = len(self.joint.decided)
        if any(anchors(graph)):
            self.joint.fusion.decide(graph, veto=_NOT_IN_A_JOINT_GRAPH).announce()


@dataclass(frozen=True, eq=False)
class BackwardPass(compat.CustomGraphPass):
    """Fuses the gradients of activations, once it is known which of their inputs are saved."""

    fusion: FusionPass

    def uuid(self) -> Any:
        if failed_builds.key():
            return None  # AOTAutograd would file this graph under a key that it made before the failure
        return (uuid := self.fusion.uuid()) and ("backward", uuid)

    def __call__(self, graph: Graph) -> None:
        if unsupported_setting() or not any(map(is_gate, graph.nodes)):
            return
        with failed_builds.watching(graph), _rewriting(graph) as traffic:
            # A recomputed product could pass for one, since an activation's gradient is symmetric in them.
            for product in sorted(node for node in gradients(graph) if is_op(node, aten.mm.default)):
                context = self.fusion.context(product, traffic)
                if isinstance(context, Context) and (match := ActivationBackward.at(product, context)):
                    reason = context.problem_with(match)
                    outcome = f"is not fused: {reason}" if reason else "is fused"
                    log.info("the backward of %s after %s %s", match.gradient.name, product.name, outcome)
                    if reason is None:
                        match.rewrite()


def _spell_reshapes_as_views(graph: Graph) -> None:
    """The rules add some, and the partitioner would take them for copies."""
    for reshape in graph.find_nodes(op="call_function", target=aten.reshape.default):
        with graph.inserting_before(reshape):
            reshape.replace_all_uses_with(editing.call(aten.view.default, *reshape.args))
        graph.erase_node(reshape)


def _fuse_gradient(norm: Norm, context: Context) -> Outcome:
    outcome = apply([NormBackward.plans], norm, context)
    if outcome.fused or outcome.reason:
        return outcome
    is_missed = (moment := match_moment(operand(norm.root))) and has_input_gradient(norm, moment)
    return outcome._replace(
        reason=Cause.NOT_A_NORM("the gradient is not recognised as a norm's") if is_missed else None
    )


@contextlib.contextmanager
def _rewriting(graph: Graph) -> Iterator[Traffic]:
    with undone_on_error(graph, "a bug in fused-norm leaves this backward graph to Inductor; please report it"):
        editing.count_mutations(graph)
        yield Traffic(graph)
        graph.lint()
