"""The head's epilogue gathers the softmax's statistics, so that no pass reads the logits before their gradient."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.fx import Node

from fused_norm.kernels.gemm.candidates import MOST_STACKED_ROWS
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.head import HeadCall, head
from fused_norm.ops.head_launcher import STATISTICS
from fused_norm.ops.shapes import hint
from fused_norm.patterns import nodes
from fused_norm.patterns.loss import LogSoftmax
from fused_norm.patterns.nodes import CAST, aten, is_cast, is_op, keeps_rows, operand, readers, value
from fused_norm.planning import checkpoints, cost_rule, editing
from fused_norm.planning.costs import Choice, Stage, tiled_for
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.loss.programs import LogitSteps
from fused_norm.planning.region_program import Unfit
from fused_norm.planning.rule import NEEDS_PYTHON, Context, Rule
from fused_norm.planning.saving import forget_saved, is_result
from fused_norm.reasons import Cause

_WIDE = 32768  # from here on, Inductor's pass over the logits runs at half the speed of memory


@dataclass(frozen=True)
class KeptLogits(Rule):
    """What picks from the log-softmax, and its gradient, stay as they are. So any loss is kept."""

    switches: ClassVar[tuple[str, ...]] = ("loss",)

    context: Context
    linear: Linear
    found: LogSoftmax

    def check(self) -> str | None:
        linear = self.linear
        if reason := linear.check(self.context, "its head"):
            return reason
        if not (chip := self.context.target.chip).has_wgmma:
            return Cause.DEVICE(f"its head stays with cuBLAS, since on {chip.name} our GEMM gathers no softmax")
        if self.context.is_for_cpp:
            return Cause.SETTING(f"our loss {NEEDS_PYTHON}")
        if self.context.batch_invariant:
            return Cause.BATCH_INVARIANT(
                "under batch_invariant a GEMM, whose tiles depend on the row count, sums no row"
            )
        if linear.coefficients != (1, 1) or linear.adapter or (linear.bias and value(linear.bias).ndim != 1):
            return Cause.KERNEL_LIMIT("its head has more than a weight and a bias")
        try:
            self._options  # noqa: B018
        except Unfit as reason:
            return str(reason)
        return editing.crossed_boundary(self._site) or checkpoints.crossed(self._site)

    def gain(self) -> float | str:
        if not cost_rule.is_fitted_to(self.context.target):
            return Cause.NOT_MEASURED(f"not known to be faster on {self.context.target.gpu}")
        spec = self._call.spec
        stock = spec.ns[0] * spec.dtype.itemsize * (1 + (spec.ns[0] >= _WIDE))
        stage = Stage(spec, spec.ns, stock, own_pass=4 * sum(self._call.plan().partials))
        return Choice((), self.context.costs.gain(stage, self._call.plan().gemm.config, tiled_for(self._rows))).gain_at(
            self._rows
        )

    def build(self) -> str | None:
        return self.context.build_problem(self._call.plan().kernels(self.context.target.chip))

    def rewrite(self) -> set[str]:
        site, first = self._site, self.linear.steps[0]
        with first.graph.inserting_before(first):
            outputs = self._add_op(None, [])
        self._take_statistics(outputs)
        for number, old in enumerate(self._stored):
            with first.graph.inserting_before(old):
                editing.substitute([old], outputs[f"out{number}"], reshapes=True)
        editing.erase_unused(site)
        return {"gemm", "loss"}

    @property
    def _rows(self) -> Any:
        return value(self.linear.a).shape[0]

    @cached_property
    def _site(self) -> dict[Node, None]:
        return nodes.between([self.linear.result], [self.found.root]) | dict.fromkeys(self.linear.nodes)

    @cached_property
    def _stored(self) -> list[Node]:
        """The product, and any capped or scaled logits that the user gets."""
        steps = sorted(nodes.between([self.linear.result], [self.found.scores]))
        computed = (node for node in steps if not keeps_rows(node) and not is_cast(node) and value(node).itemsize == 2)
        return [self.linear.result, *filter(is_result, computed)]

    @cached_property
    def _row_sums(self) -> list[Node]:
        """Of the log-softmax, as label smoothing takes them."""
        forms = self.found.result, *filter(is_cast, readers(self.found.result))
        last = value(self.found.result).ndim - 1
        sums = (each for form in forms for each in readers(form) if is_op(each, aten.sum.dim_IntList))
        return [each for each in sums if operand(each, 1) in ([-1], [last]) and value(each).is_floating_point()]

    @cached_property
    def _options(self) -> dict[str, Any]:
        """Raises `Unfit`."""
        return self._epilogue_options()

    def _epilogue_options(self) -> dict[str, Any]:
        steps = LogitSteps(self.linear.result, self.found)
        for node in self._stored:
            steps.builder.store(step := steps.step(node), value(node).dtype)
            steps.known[node] = step if node is self.linear.result else steps.builder.rounded(step, value(node).dtype)
        for op in ("powers", "sum")[: 1 + bool(self._row_sums)]:
            steps.builder.store(steps.builder.step(op, steps.scores()), torch.float32)
        options = {
            "text": steps.builder.finish().to_text(),
            "scalars": steps.scalars,
            "gradient_scalars": [],
            "config": (),
        }
        spec = from_nodes(HeadCall, self._operands(None, []), options).spec
        config = self.context.costs.fastest(spec, max(tiled_for(self._rows), MOST_STACKED_ROWS + 1))
        return options | {"config": config.to_numbers()}

    @cached_property
    def _call(self) -> HeadCall:
        return from_nodes(HeadCall, self._operands(None, []), self._options)

    def _operands(self, labels: Node | None, inputs: list[Node]) -> tuple[Any, ...]:
        return self.linear.a, self.linear.weight, self.linear.bias, labels, inputs

    def _add_op(self, labels: Node | None, inputs: list[Node]) -> dict[str, Node]:
        self.linear.specialize()
        options = without_defaults(HeadCall, self._options)
        return editing.call_ours(
            head, HeadCall, self._operands(labels, inputs), options, self.linear.steps[0], self._site
        )

    def _take_statistics(self, outputs: dict[str, Node]) -> None:
        found, graph, width = self.found, self.found.root.graph, hint(self.linear.n)
        with graph.inserting_before(found.shifted):
            maximum, log_total, *plain = (self._for_each_row(outputs[name]) for name in STATISTICS if name in outputs)
            scores = self._unrounded(found.scores)
            scores = scores if found.scale == 1 else editing.call(aten.mul.Tensor, scores, found.scale)
            editing.substitute([found.shifted], editing.call(aten.sub.Tensor, scores, maximum, like=found.result))
            editing.substitute([found.root], log_total)
            for old in self._row_sums:
                offset = editing.call(aten.mul.Tensor, editing.call(aten.add.Tensor, maximum, log_total), width)
                editing.substitute([old], editing.call(aten.sub.Tensor, *plain, offset), reshapes=True)
        forget_saved(graph, [node for node in self._site if nodes.is_small(node)])
        editing.erase_unused(self._row_sums)

    def _unrounded(self, step: Node) -> Node:
        """In fp32 from what is stored, as the statistics saw it. One rounding would swamp a small loss."""
        if step in self._stored:
            return editing.call(CAST, step, torch.float32)
        if step not in self._site:
            return step
        if is_cast(step):
            return self._unrounded(operand(step))
        return editing.call_like(step, torch.fx.map_arg(step.args, self._unrounded))

    def _for_each_row(self, output: Node) -> Node:
        return editing.reshaped(output, value(self.found.root).shape, self.found.scores)
