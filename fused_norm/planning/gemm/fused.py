"""One `_gemm` op in the place of some products and of the region that follows them: its guards, and the rewrite."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.gemm.spec import VECTOR
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.gemm.call import NO_VALUES, GemmCall, gemm
from fused_norm.ops.gemm.routes import GemmProblem
from fused_norm.ops.gemm.tilings import ANY_TILINGS, Tilings, to_numbers
from fused_norm.ops.shapes import equal, hint, k_major, row_stride, same_shape
from fused_norm.patterns.nodes import ancestors, aten, holds_data, is_view, keeps_rows, operand, strip, value
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.costs import Stage
from fused_norm.planning.gemm.adapter import Adapter
from fused_norm.planning.gemm.folding import Folding
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.joins import Join
from fused_norm.planning.region_program import Input
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.row_profit import computed_apart, lost_fusion, lost_time
from fused_norm.planning.rule import Context
from fused_norm.program import library, parts
from fused_norm.program.ir import Program
from fused_norm.program.pointwise import ARITHMETIC, POINTWISE
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class FusedGemm:
    context: Context
    linears: tuple[Linear, ...]  # of one `a`
    rows: RowFusion | None = None  # which reads their results. Without it, each is an output
    options: tuple[tuple[str, Any], ...] = ()  # of `GemmCall`, beyond those that the graph gives

    @cached_property
    def nodes(self) -> list[Node]:
        """All that it replaces."""
        steps = [node for linear in self.linears for node in linear.nodes]
        if not self.rows:
            return steps
        region, products = self.rows.region, self.rows.products
        views = (node for node in (*products, *region.operands) if strip(node, keeps_rows) in products)
        between = ancestors(views, lambda node: node in steps or not holds_data(node))
        return list(dict.fromkeys([*steps, *sorted(between), *region.site]))

    @property
    def parameters(self) -> list[Node]:
        """What it reads besides `a`."""
        return [*(node for linear in self.linears for node in linear.operands[1:]), *(node for node, _ in self._inputs)]

    @property
    def m(self) -> Any:
        return value(self.linears[0].a).shape[0]

    @property
    def program(self) -> Program:
        return self.rows.source.program if self.rows else library.copy(self.linears[0].dtype)

    @property
    def activates(self) -> bool:
        steps = (step for number, step in enumerate(self.program.steps) if self.program.has_columns(number))
        return any(step.op in POINTWISE and step.op not in ARITHMETIC for step in steps)

    def check_linears(self, called: str) -> str | None:
        return next(filter(None, (linear.check(self.context, called) for linear in self.linears)), None)

    def check_region(self) -> str | None:
        """That an epilogue can read and write what the region does."""
        assert self.rows is not None
        if reason := self.rows.check():
            return reason
        if any(each.rows == "indexed" or each.terms for each in self.program.operands):
            return Cause.NEIGHBOUR("our GEMM's epilogue looks up no rows, and sums none")
        if self.rows.spec.alignment < VECTOR:
            return Cause.LAYOUT("its residual, weight or bias is not aligned to 16 bytes")
        sources = *(node for node, _ in self._inputs), *self.rows.other_inputs
        if editing.depends_on(sources, (linear.steps[0] for linear in self.linears)):
            return Cause.DEPENDENCY("its residual, weight, bias or eps is computed from its GEMM's output")
        return editing.crossed_boundary(self.nodes) or self._check_checkpoints()

    def check_neighbours(self, absorbed_readers: Sequence[Node] = ()) -> str | None:
        assert self.rows is not None
        if lost_fusion(self.rows, [*self.nodes, *absorbed_readers], paid_for=self._computed_apart):
            return Cause.NEIGHBOUR("not faster: our GEMM's epilogue lacks a step that shares the norm's kernel")
        return (reason := lost_time(self.rows)) and Cause.NOT_FASTER(f"not faster: {reason}")

    def problem(self, tilings: Tilings = ANY_TILINGS) -> GemmProblem:
        return self._call._replace(tilings=to_numbers(tilings)).problem()

    def stage(self, partials: int = 0, **changes: Any) -> Stage:
        stage = Stage.of(replace(self.problem(), **changes), self.nodes, partials=partials)
        sizes = ((hint(value(node).numel()) or 1) * value(node).itemsize for node in self._computed_apart)
        with value(self.linears[0].a).fake_mode:
            return replace(stage, side_passes=tuple(2 * size for size in sizes), rest=self._call.rest_call())

    def build(self, tilings: Tilings, **changes: Any) -> str | None:
        return self.context.build_problem(self._kernels(replace(self.problem(tilings), **changes)))

    def _kernels(self, problem: GemmProblem) -> Iterator[Kernel]:
        chip = self.context.target.chip
        yield from problem.plan().kernels(chip)
        if self.rows and checkpoints.crossed(self.nodes):
            yield from self.rows.kernels_to_recompute(self.nodes)
        elif checkpoints.is_recomputed(self.nodes) and (lean := problem.without_products()):
            yield from lean.plan().kernels(chip)  # only the recomputation keeps them

    def add_op(self, tilings: Tilings, folding: Folding | None = None, **from_before: Any) -> dict[str, Node]:
        """Returns its outputs. The graph is whole again after `take_over`."""
        self._specialize()
        for join in self._joins:
            join.take()
        options = self._options | {"tilings": to_numbers(tilings)} | without_defaults(GemmCall, from_before)
        like = self.rows.region.anchor.results[0] if self.program.norms and self.rows else min(self._replaced)
        if not self.program.norms:  # together, so that they keep their order
            editing.delay(self._replaced, until=max(self.linears[0].a, *self.parameters))
        with like.graph.inserting_before(like):
            inputs = self.rows.views_of(self._inputs) if self.rows else []
            operands = folding.add_ops(self.linears) if folding else self._weights_and_biases
            options["adapters"] = tuple(node for adapter, each in self._adapters for node in adapter.add_nodes(*each))
            arguments = self._shaped_a(), *operands, inputs
            origin = like if self.program.norms else self.linears[0].steps[0]
            return editing.call_ours(gemm, GemmCall, arguments, options, origin, self.nodes)

    def take_over(self, outputs: dict[str, Node]) -> None:
        first = next(iter(outputs.values()))
        stood_for = [node for each in self.linears if each.quantization for node in each.steps[0].all_input_nodes]
        stood_for = [node for node in stood_for if is_view(node)]
        with first.graph.inserting_before(max(outputs.values()).next):
            if self.rows:
                self.rows.take_over(outputs, self.nodes)
            for linear, output in zip(() if self.rows else self.linears, outputs.values(), strict=False):
                editing.substitute([linear.result], output, reshapes=True)
        editing.erase_unused([*self.nodes, *(linear.a for linear in self.linears), *stood_for])

    @property
    def _computed_apart(self) -> list[Node]:
        """Only around a norm. An epilogue after one is taken whole or not at all, before it is weighed."""
        return computed_apart(self.rows) if self.rows and self.program.norms else []

    @property
    def _replaced(self) -> list[Node]:
        if not self.rows:
            return [linear.result for linear in self.linears]
        return [node for nodes in self.rows.replaced.values() for node in nodes]

    @property
    def _inputs(self) -> list[Input]:
        return self.rows.source.inputs[len(self.rows.products) :] if self.rows else []

    @property
    def _leading(self) -> Sequence[Any]:
        return (self.rows.region.shape if self.rows else value(self.linears[0].result).shape)[:-1]

    @property
    def _weights_and_biases(self) -> tuple[list[Node], list[Node]]:
        return [each.weight for each in self.linears], [each.bias for each in self.linears if each.bias]

    @cached_property
    def _options(self) -> dict[str, Any]:
        alpha, beta = (first := self.linears[0]).coefficients
        options = {"text": self.program.to_text(), "alpha": alpha, "beta": beta, **dict(self.options), **NO_VALUES}
        options |= self.rows.launch_values | {"products": len(self.rows.products)} if self.rows else {}
        if quantization := first.quantization:
            options["scales"] = (*(each.scales[0] for each in self.linears), *first.scales[1:])
            options["quantization"] = quantization.to_text()
            options["result_dtype"] = first.dtype if quantization.takes_codes else None
        options["output_stride"] = self._joins[0].row_stride if self._joins else 0
        return without_defaults(GemmCall, options)

    @property
    def _adapters(self) -> list[tuple[Adapter, tuple[Node, bool]]]:
        """Each with its product, and whether that has a K-major weight."""
        return [(each.adapter, (each.steps[0], k_major(value(each.weight)))) for each in self.linears if each.adapter]

    @property
    def _joins(self) -> list[Join]:
        return list(self.rows.joins.values()) if self.rows else []

    @cached_property
    def _call(self) -> GemmCall:
        a = value(self.linears[0].a)
        with a.fake_mode:
            shaped = Input(self.linears[0].a, (*self._leading, a.shape[1])).tensor
            inputs = [each.tensor for each in self._inputs]
            adapters = [fake for adapter, each in self._adapters for fake in adapter.fakes(*each)]
        (weights, biases), options = editing.values_of((self._weights_and_biases, self._options))
        return GemmCall(shaped, weights, biases, inputs, tilings=(), **options | {"adapters": adapters})

    def _shaped_a(self) -> Node:
        """With the program's leading dimensions, against which its operands broadcast."""
        a, leading = min(self.linears, key=lambda linear: linear.steps[0]).a, self._leading
        if same_shape(value(a).shape[:-1], leading):
            return a
        if keeps_rows(a) and same_shape((source := value(operand(a))).shape[:-1], leading):
            stride = row_stride(source, range(len(leading)))
            if stride is not None and equal(stride, row_stride(value(a), [0])):  # type: ignore[arg-type]
                return operand(a)
        k = hint(value(a).shape[1])
        spelled = (node for node in self.nodes if keeps_rows(node) and same_shape(value(node).shape[:-1], leading))
        if view := next(spelled, None):
            return editing.call(aten.reshape.default, a, [*operand(view, 1)[:-1], k])
        return editing.reshaped(a, [*leading, k], like=max(self._replaced))

    def _specialize(self) -> None:
        for linear in self.linears:
            linear.specialize()
        if self.rows:
            self.rows.specialize()
            for product in map(value, self.rows.products):
                guard_int(product.storage_offset())  # a width that is a sum leaves its terms free

    def _check_checkpoints(self) -> str | None:
        """An op that spans a checkpoint's start is not recomputed. What it stores must take no more memory than what
        the checkpoint would have saved, and `RowFusion` computes the rest again from that."""
        assert self.rows is not None
        rows, reason = self.rows, checkpoints.crossed(self.nodes)
        if not reason or dict(self.options).get("defers"):
            return reason
        kept = len(parts.copies_of(self.program, len(rows.products)))
        if total := rows.source.stored_sum:
            is_no_wider = value(total).itemsize <= value(rows.products[0]).itemsize
            return None if not kept and (is_no_wider or checkpoints.crossed(rows.region.site)) else reason
        are_saved = not checkpoints.is_recomputed(step for linear in self.linears for step in linear.steps)
        return None if kept == len(rows.products) and (are_saved or self.program.norms) else reason
