"""The passes for training.

Norms are fused in the joint graph, in both directions. So only what our ops read is saved, and whatever the partitioner
recomputes, it recomputes with the forward's own kernels.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.compat.settings import unsupported_setting
from fused_norm.compat.training import gradients, recomputes_unknown_ops, simplified
from fused_norm.ops.shapes import example_count
from fused_norm.passes import failed_builds
from fused_norm.passes.forward_view import forward_alone
from fused_norm.passes.fusion import Decided, FusionPass, anchors
from fused_norm.passes.preparation.patches import multiply_for_gradients
from fused_norm.passes.recomputation import drop_what_only_the_backward_needs, save_what_later_checkpoints_read
from fused_norm.passes.snapshot import undone_on_error
from fused_norm.passes.targets import has_a_target
from fused_norm.passes.weight_gradients import leave_products_in_fp32, scatter_into_tied_gradients
from fused_norm.patterns.attention import ATTENTION_BACKWARDS
from fused_norm.patterns.gradient import has_input_gradient, is_backward
from fused_norm.patterns.moment import match_moment
from fused_norm.patterns.nodes import RESHAPE, ancestors, aten, is_op, is_pointwise, operand, readers, value
from fused_norm.patterns.norm import Norm, recognise, root_power
from fused_norm.patterns.pointwise import is_nonlinear
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.attention.gradient import fuse_rope_gradient
from fused_norm.planning.choice import apply
from fused_norm.planning.gemm.activation import fuse_product
from fused_norm.planning.joins import join_in_place
from fused_norm.planning.layouts import can_change_layouts
from fused_norm.planning.norm_backward import NormBackward
from fused_norm.planning.rule import Context, Outcome, note_backward
from fused_norm.planning.traffic import Traffic
from fused_norm.reasons import Cause

log = logging.getLogger(__name__)

_FURTHEST = 10  # steps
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
        gemm_veto = _UNDER_A_BUDGET if recomputes_unknown_ops(graph) else None
        fusion = replace(self.fusion, may_be_recomputed=True, gemm_veto=gemm_veto, is_prepared=True)
        fusion.draw_masks(graph)
        if any(anchors(graph)) and not unsupported_setting():
            graph = simplified(graph)
            with _rewriting(graph):
                fusion.prepare(graph)
            self._fuse_gradients(graph)
        with forward_alone(graph):
            self.decided.append(fusion.decide(graph))
        save_what_later_checkpoints_read(graph)
        _spell_reshapes_as_views(graph)

    def _fuse_gradients(self, graph: Graph) -> None:
        roots = [node for node in graph.nodes if root_power(node) and not is_backward(node)]
        with _rewriting(graph) as traffic:
            self._fuse_rope_gradients(graph, traffic)
            # The last first: its gradient is what the norm before it adds to its own.
            for root in reversed(roots):
                norm, context = recognise(root), self.fusion.context(root, traffic)
                if isinstance(norm, Norm) and isinstance(context, Context):
                    note_backward(root, _fuse_gradient(norm, context))

    def _fuse_rope_gradients(self, graph: Graph, traffic: Traffic) -> None:
        backwards = [node for node in graph.nodes if is_op(node, *ATTENTION_BACKWARDS) and has_a_target(node)]
        results = [each for node in backwards for each in node.users if each.users]
        for heads in results if can_change_layouts(graph) else ():
            context = self.fusion.context(heads, traffic)
            if isinstance(context, Context) and (reason := fuse_rope_gradient(heads, context)):
                log.info("the RoPE after %s stays with Inductor: %s", heads.name, reason)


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
    """Gives a backward's products their epilogues, once it is known what is saved."""

    fusion: FusionPass

    def uuid(self) -> Any:
        if failed_builds.key():
            return None  # AOTAutograd would file this graph under a key that it made before the failure
        return (uuid := self.fusion.uuid()) and ("backward", uuid)

    def __call__(self, graph: Graph) -> None:
        products = [node for node in graph.nodes if is_op(node, aten.mm.default, aten.convolution_backward.default)]
        if unsupported_setting() or "backward" in self.fusion.settings_off or not any(map(has_a_target, products)):
            return
        with failed_builds.watching(graph), _rewriting(graph) as traffic:
            checkpoints.forget(graph)
            fusion = replace(self.fusion, may_be_recomputed=False)
            # Of two that lead to one activation, the deeper hides more of the epilogue.
            activated = sorted(filter(_leads_to_an_activation, gradients(graph)))
            for product in sorted(activated, key=lambda node: -example_count(value(operand(node)))):
                context = fusion.context(product, traffic)
                if readers(product) and isinstance(context, Context) and (outcome := fuse_product(product, context)):
                    log.info("the epilogue of %s is %s", product.name, "fused" if outcome.fused else outcome.reason)
            join_in_place(graph)
            multiply_for_gradients(graph)
            scatter_into_tied_gradients(graph)
            leave_products_in_fp32(graph)


def _leads_to_an_activation(node: Node) -> bool:
    """A quick look: whether it is a product, and the pointwise steps after it take in a nonlinear one."""
    reached = {node} if is_op(node, aten.mm.default) else set()
    for _ in range(_FURTHEST):
        reached |= {each for step in reached for each in readers(step) if is_pointwise(each) or is_op(each, *RESHAPE)}
    return any(map(is_nonlinear, ancestors(reached, lambda each: not (each in reached or is_pointwise(each)))))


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
