"""A loss whose logits never exist whole. The forward computes the head's gradients too, as for a tangent of one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import Node

from fused_norm.ops.head_launcher import chunk_rows
from fused_norm.ops.shapes import hint, is_row_major, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.gradient import is_backward
from fused_norm.patterns.nodes import ASIDE, CAST, aten, is_op, is_pointwise, keeps_rows, operand, value
from fused_norm.planning import checkpoints, cost_rule, editing
from fused_norm.planning.costs import tiled_for
from fused_norm.planning.loss.gradient import HeadGradient
from fused_norm.planning.loss.head import KeptLogits
from fused_norm.planning.loss.programs import GradientSteps, LogitSteps
from fused_norm.planning.loss.room import make_room
from fused_norm.planning.region_program import Unfit
from fused_norm.planning.saving import forget_saved, is_result
from fused_norm.reasons import Cause

_LARGEST_VOCABULARY = 2**24  # labels are compared in fp32
_SHORTEST_CHUNK = 200.0  # microseconds of its product, beside which its further launches do not count
_DEEP = 4  # products before the head, whose roundings outweigh those of adding up its gradient in 16 bits


@dataclass(frozen=True)
class ChunkedLoss(KeptLogits):
    def gain(self) -> float | str:
        rows, spec, dtype = tiled_for(self._rows), self._call.spec, self._call.dweight_dtype
        chunk, (width,) = self._chunk_rows, spec.ns
        if (rows - chunk) * spec.dtype.itemsize <= (spec.k * dtype.itemsize if dtype else 0):
            return Cause.NOT_FASTER("whole logits take less memory than chunks would")
        if cost_rule.library_time(chunk, spec.k, width) < _SHORTEST_CHUNK:
            return Cause.NOT_FASTER("chunks would be too short")
        return super().gain()

    def rewrite(self) -> set[str]:
        site, first, gather = {**self._site, **self._wholes}, self.linear.steps[0], self._gather
        chunk_bytes = self._chunk_rows * self._call.spec.ns[0] * self.linear.dtype.itemsize
        with first.graph.inserting_before(first):
            labels = editing.call(aten.reshape.default, editing.contiguous(operand(gather, 2)), [-1, 1])
            outputs = self._add_op(labels, self._unit_inputs())
        self._take_statistics(outputs)
        with first.graph.inserting_before(gather):
            editing.substitute([gather], self._at_labels(operand(gather), self._for_each_row(outputs["picked"])))
        results = self._gradient.results if self._gradient else {}
        for name, old in results.items():
            self._scale(outputs[name], old)
        ends = gather, *results.values()
        forget_saved(first.graph, site)
        editing.erase_unused(nodes.ancestors([*ends, *site], lambda node: node < first or not nodes.holds_data(node)))
        make_room(first.graph, chunk_bytes)
        return {"gemm", "loss", *["backward"] * bool(results)}

    @cached_property
    def _chunk_rows(self) -> int:
        return chunk_rows(tiled_for(self._rows), self._call.dweight_dtype)

    @property
    def _stored(self) -> list[Node]:
        return [self.linear.result]

    @cached_property
    def _wholes(self) -> dict[Node, None]:
        """The product, and all that pointwise steps make of it in either direction."""
        found, pending = dict[Node, None](), [self.linear.result]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += (user for user in node.users if is_pointwise(user) or keeps_rows(user))
        return found

    @cached_property
    def _exits(self) -> list[tuple[Node, Node]]:
        """The other readers of those, each with what it reads."""
        pairs = ((node, user) for node in self._wholes for user in node.users if nodes.reads_data(user))
        known = {*self._wholes, *self._site, *self._row_sums}
        return [(node, user) for node, user in pairs if user not in known]

    @cached_property
    def _gather(self) -> Node:
        gather, *others = [user for _, user in self._exits if not is_backward(user)]
        if others or any(map(is_result, self._wholes)) or not is_op(gather, aten.gather.default):
            raise Unfit(Cause.DEPENDENCY("more than the loss reads the logits"))
        source, dim, labels = (operand(gather, index) for index in range(3))
        is_last = dim % value(gather).ndim == value(gather).ndim - 1
        is_one_each = same_shape(value(gather).shape, value(self.found.root).shape) and is_last
        if not is_one_each or editing.depends_on([labels], self._wholes) or hint(self.linear.n) > _LARGEST_VOCABULARY:
            raise Unfit(Cause.DEPENDENCY("no one given label picks from each row"))
        steps = LogitSteps(self.linear.result, self.found)
        steps.known |= dict.fromkeys((self.found.shifted, self.found.root), 0)
        steps.step(source)  # which `_at_labels` will repeat
        return gather

    @cached_property
    def _gradient(self) -> HeadGradient | None:
        matrices = {node for node, user in self._exits if is_backward(user)}
        if not matrices:
            return None
        matrix = matrices.pop()
        if matrices or not same_shape(value(matrix).shape, value(self.linear.steps[0]).shape):
            raise Unfit(Cause.DEPENDENCY("more than the head reads the logits' gradient"))
        if {value(matrix).dtype, self.linear.dtype} != {torch.bfloat16}:
            raise Unfit(Cause.NUMERICS("a gradient in float16 needs the loss's scale"))
        return HeadGradient.of(matrix, self.linear)

    @cached_property
    def _steps(self) -> GradientSteps:
        assert self._gradient is not None
        steps = GradientSteps(self.linear.result, self.found)
        steps.builder.store(steps.step(self._gradient.matrix), self.linear.dtype)
        return steps

    @cached_property
    def _factor(self) -> tuple[Node, list[Node]]:
        assert self._gradient is not None
        return self._gradient.factor(self._steps.inputs, self.linear.result)

    @cached_property
    def _options(self) -> dict[str, Any]:
        options, _ = self._epilogue_options(), self._gather
        if checkpoints.is_recomputed(self._site) or editing.crossed_boundary([*self._site, self._gather]):
            raise Unfit(Cause.RECOMPUTATION("a checkpoint or a boundary lies in its loss"))
        if not (self._gradient and self._factor):
            return options
        results = self._gradient.results
        is_deep = self.context.traffic.stage(self.linear.a) >= _DEEP
        return options | {
            "gradient": self._steps.builder.finish().to_text(),
            "gradient_scalars": self._steps.scalars,
            "has_da": "da" in results,
            "dweight_dtype": (self.linear.dtype if is_deep else torch.float32) if "dweight" in results else None,
            "has_dbias": "dbias" in results,
        }

    def _unit_inputs(self) -> list[Node]:
        """The gradient's operands for a factor of one, which the forward now computes."""
        if not self._gradient:
            return []
        (factor, steps), first = self._factor, self.linear.steps[0]
        copies = {factor: editing.filled(1.0, value(factor).dtype, first)}
        for step in steps:
            copies[step] = editing.call_like(step, torch.fx.map_arg(step.args, lambda node: copies.get(node, node)))
        rows, inputs = editing.size_argument(self._rows, self.linear.a), []
        for node in (copies.get(each, each) for each in self._steps.inputs):
            column = editing.call(
                aten.reshape.default, editing.contiguous(editing.call(CAST, node, torch.float32)), [-1, 1]
            )
            inputs.append(editing.contiguous(editing.call(aten.expand.default, column, [rows, 1])))
        for node in nodes.ancestors(inputs, lambda each: not is_backward(each)):
            node.meta.pop(ASIDE, None)
            node.meta["partitioner_tag"] = first.meta.get("partitioner_tag")
        return inputs

    def _at_labels(self, node: Node, picked: Node) -> Node:
        """Its pointwise steps again, on the one product of each row."""
        if node is self.linear.result:
            return picked
        if not nodes.is_tensor(node) or not same_shape(value(node).shape[-1:], [self.linear.n]):
            return node
        if keeps_rows(node):
            return self._at_labels(operand(node), picked)
        return editing.call_like(node, torch.fx.map_arg(node.args, lambda each: self._at_labels(each, picked)))

    def _scale(self, unit: Node, old: Node) -> None:
        """Zeros stay zeros, as where every label is ignored and the factor divides by their count."""
        with old.graph.inserting_before(old):
            unit = unit if is_row_major(value(unit)) else editing.arranged(unit, [1, 0])
            is_zero = editing.call(aten.eq.Scalar, unit, 0, like=old)
            product = editing.call(aten.mul.Tensor, unit, self._factor[0], like=old)
            editing.substitute([old], scaled := editing.call(aten.where.self, is_zero, unit, product), reshapes=True)
        for step in is_zero, product, scaled:
            step.meta[ASIDE] = True
