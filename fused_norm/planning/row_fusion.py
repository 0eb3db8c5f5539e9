"""The plan that gives a region to the row kernel: its guards, and the rewrite."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.rows.config import RowSpec, choose_config, exceeded_limit
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.rows import SCALES, RowsCall, rows
from fused_norm.ops.shapes import hint, same_shape, symbols
from fused_norm.patterns.activated import Activated
from fused_norm.patterns.nodes import (
    ADD,
    RESHAPE,
    SUB,
    ancestors,
    dtype_name,
    is_op,
    is_pointwise,
    is_view,
    operand,
    strip,
    value,
)
from fused_norm.patterns.scalars import Scalar
from fused_norm.patterns.sums import Sum
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.region import Region
from fused_norm.planning.region_program import Input, RegionProgram, Unfit
from fused_norm.planning.row_profit import check_profit
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context, Rule, take_along
from fused_norm.program.ir import Program
from fused_norm.program.pointwise import ACTIVATIONS


@dataclass(frozen=True)
class RowFusion(Rule):
    context: Context
    region: Region

    @property
    def switches(self) -> tuple[str, ...]:
        region = self.region
        if isinstance(region.anchor, Activated):
            return ("activation_quant",)
        wanted = {
            "norm_quant": region.quantizer,
            "add_norm": "add" in self.absorbed,
            "gated_norm": "activation" in self.absorbed or self._group_sizes,
        }
        return tuple(name for name, is_wanted in wanted.items() if is_wanted) or ("plain_norm",)

    @property
    def remark(self) -> str | None:
        if self.absorbed or self.region.members:
            return None
        total = Sum.before(self.region.anchor)
        odd = next((side for side in total[1:3] if value(side).dtype not in DTYPES), None) if total else None
        return f"one side of its add is {dtype_name(odd)}" if odd else "no residual add feeds it"

    @cached_property
    def absorbed(self) -> set[str]:
        region = self.region

        def is_residual_add(node: Node) -> bool:
            terms = node.all_input_nodes if is_op(node, *ADD, *SUB) and region.is_whole(node) else []
            are_tensors = len(terms) == 2 or (terms and operand(node) is operand(node, 1))
            return bool(are_tensors) and (node in region.leading or all(map(region.is_whole, terms)))

        steps = () if isinstance(self._source, str) else self._source.program.steps
        in_activations = () if isinstance(self._source, str) else self._source.activation_nodes
        found = {
            "add": any(is_residual_add(node) for node in region.members if node not in in_activations),
            "activation": any(step.op in ACTIVATIONS for step in steps),
            "quant": region.quantizer,
        }
        return {name for name, is_found in found.items() if is_found}

    @property
    def absorbs_a_follower(self) -> bool:
        """That reads a second whole tensor."""
        region = self.region
        following = (node for node in region.members if node not in region.leading)
        return any(
            each in region.operands and region.is_whole(each) for node in following for each in node.all_input_nodes
        )

    def check(self) -> str | None:
        if reason := self.check_guards() or check_profit(self):
            return reason
        if isinstance(self._config, str):
            return self._config
        kernels = self.call._replace(config=self._config).kernels(self.context.target.chip)
        return self.context.build_problem(
            [*kernels, *self.kernels_to_recompute(self.region.site, self._launch_numbers)]
        )

    def kernels_to_recompute(self, steps: Collection[Node], config: tuple[int, ...] = ()) -> list[Kernel]:
        if not self._recomputes_from_sum(steps):
            return []
        return self._call_of(*self._resumed(Input(self.region.anchor.input)), config).kernels(self.context.target.chip)

    def check_guards(self) -> str | None:
        region = self.region
        if any(hint(size) == 0 for size in region.shape):
            return "its input is empty"
        if isinstance(self._source, str):
            return self._source
        return (
            self._check_invariance()
            or self._check_cycle()
            or self._check_symbols()
            or exceeded_limit(self.spec, self.context.target.chip)
            or editing.crossed_boundary(region.site)
            or checkpoints.crossed(self._after_sum)
        )

    def rewrite(self) -> set[str]:
        region, source = self.region, self.source
        self.specialize()
        for norm in region.distinct_norms:
            if norm is not region.anchor:
                take_along(norm, self.absorbed - {"quant"})
        last = region.anchor.results[0]
        with last.graph.inserting_before(last):
            outputs = self._insert(source.program, source.inputs, self._config, region.site)  # type: ignore[arg-type]
            outputs |= self._recomputed(outputs)
            for name, old_nodes in self.replaced.items():
                editing.substitute(old_nodes, outputs[name], reshapes=not source.is_permuted)
        editing.erase_unused(region.site)
        return self.absorbed

    def specialize(self) -> None:
        for size in (*self._fixed_sizes, *self._group_sizes):
            guard_int(size)

    def recomputed_from(self, h: Node, steps: Collection[Node]) -> list[Node]:
        """The stores after the sum, from a second op that reads `h`, where a checkpoint starts within `steps`."""
        if not self._recomputes_from_sum(steps):
            return []
        return list(self._insert(*self._resumed(Input(h)), (), self._after_sum).values())

    @property
    def source(self) -> RegionProgram:
        assert isinstance(self._source, RegionProgram)
        return self._source

    @cached_property
    def replaced(self) -> dict[str, list[Node]]:
        """For each of the op's outputs, the nodes whose readers will read it instead."""
        stores = {f"out{number}": old_nodes for number, old_nodes in enumerate(self.source.replaced)}
        quantized = self.region.quantizer.replaced if self.region.quantizer else {}
        return stores | {name: quantized[name] for name in ("codes", *SCALES) if name in quantized}

    @cached_property
    def call(self) -> RowsCall:
        return self._call_of(self.source.program, self.source.inputs, ())

    @cached_property
    def spec(self) -> RowSpec:
        return self.call.spec()

    @cached_property
    def _source(self) -> RegionProgram | str:
        region, context = self.region, self.context
        # A backward knows only the stored sum. So does a norm after a broadcast add, which a batch of one hides, and
        # so does the second stage of a quantizer.
        has_two_stages = region.quantizer and region.quantizer.recipe.has_two_stages
        reads_back = has_two_stages and any(node in region.leading for node in region.results)
        try:
            return RegionProgram(region, bool(context.may_be_recomputed or context.batch_invariant or reads_back))
        except Unfit as reason:
            return str(reason)

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.context.launch_config(rows, self.call, self.region.site)

    @property
    def _launch_numbers(self) -> tuple[int, ...]:
        assert not isinstance(self._config, str)
        return self._config or choose_config(self.spec, self.context.target.chip).to_numbers()

    def _options(self, program: Program, config: tuple[int, ...]) -> dict[str, Any]:
        source, quantizer = self.source, self.region.quantizer
        factors = tuple(scalar.factor for scalar in source.scalars)
        options = {
            "text": program.to_text(),
            "scalars": tuple(scalar.number for scalar in source.scalars),
            "factors": factors if any(factors) else (),
            "recipe_inputs": quantizer.inputs if quantizer else (),
            "dims": self.region.dims,
            "order": tuple(source.order) if source.is_permuted else (),
            "realigns": self.context.batch_invariant,  # a single row shows no stride
            "config": config,
        }
        return without_defaults(RowsCall, options)

    def _call_of(self, program: Program, inputs: list[Input], config: tuple[int, ...]) -> RowsCall:
        with value(inputs[0].node).fake_mode:
            return RowsCall([each.tensor for each in inputs], **editing.values_of(self._options(program, config)))

    def _insert(
        self, program: Program, inputs: list[Input], config: tuple[int, ...], steps: Collection[Node]
    ) -> dict[str, Node]:
        anchor = self.region.anchor
        views = [node if sizes is None else editing.reshaped(node, sizes, self._shaper) for node, sizes in inputs]
        return editing.call_ours(rows, RowsCall, (views,), self._options(program, config), anchor.results[0], steps)

    @property
    def _shaper(self) -> Node:
        """A node of the region's shape, if possible one that spells it out."""
        region = self.region
        views = (node for node in region.members if is_op(node, *RESHAPE))
        return next((node for node in views if same_shape(value(node).shape, region.shape)), region.anchor.input)

    @cached_property
    def _after_sum(self) -> list[Node]:
        """What a checkpoint has to recompute as one op."""
        site, total = self.region.site, self.source.stored_sum
        before = ancestors([total] if total else [], lambda node: node not in site)
        return [node for node in site if node not in before]

    def _recomputes_from_sum(self, steps: Collection[Node]) -> bool:
        return bool(checkpoints.crossed(steps)) and checkpoints.is_recomputed(self._after_sum)

    def _resumed(self, h: Input) -> tuple[Program, list[Input]]:
        if (resumption := self.source.program.resumed()) is None:  # the sum is its first operand
            return self.source.program, [h, *self.source.inputs[1:]]
        return resumption.program, [h, *(self.source.inputs[number] for number in resumption.operands)]

    def _recomputed(self, outputs: dict[str, Node]) -> dict[str, Node]:
        """A checkpoint that starts at the sum recomputes only a second op, which normalises the stored sum again.

        With the same config it sums in the same order. The forward graph drops it after partitioning.
        """
        if not self._recomputes_from_sum(self.region.site):
            return {}
        resumption, stored = self.source.program.resumed(), list(outputs)
        assert resumption is not None
        h = Input(outputs[stored[resumption.source]])
        again = self._insert(*self._resumed(h), self._launch_numbers, self._after_sum)
        names = [*(stored[number] for number in resumption.stores), *stored[len(self.source.replaced) :]]
        return checkpoints.repeating(outputs, dict(zip(names, again.values(), strict=True)))

    @property
    def _fixed_sizes(self) -> list[Any]:
        region = self.region
        return [*region.shape[-region.dims :], *(region.quantizer.sizes if region.quantizer else ())]

    @property
    def _group_sizes(self) -> list[Any]:
        """Where the norm is of each group of a row, and an operand is of whole rows."""
        dims, inputs = self.region.dims, () if isinstance(self._source, str) else self._source.inputs
        split = (each for each in inputs if each.sizes and not same_shape(each.sizes[-1:], value(each.node).shape[-1:]))
        return [each.sizes[-dims - 1] for each in split if each.sizes and len(each.sizes) > dims]

    def _check_invariance(self) -> str | None:
        """A batch of one hides that an operand is broadcast, so only what would be fused either way may be."""
        region = self.region
        if not self.context.batch_invariant or isinstance(region.anchor, Activated):
            return None
        total = Sum.before(region.anchor)
        if total and total.add in region.members:
            if total.is_broadcast:
                return "one side of the add is broadcast"
            if total.scale != Scalar(1.0) or any(is_pointwise(strip(each, is_view)) for each in total[1:3]):
                return "under batch_invariant an add of computed values stays apart, as one row would hide a broadcast"
        own = total[1:3] if total and total.add in region.members else [region.anchor.input]
        others = (node for node in region.operands if node not in (*own, region.anchor.weight, region.anchor.bias))
        if any(value(node).ndim > region.dims for node in others):
            return "under batch_invariant its neighbours stay apart, since a batch of one would hide a broadcast"
        return None

    def _check_cycle(self) -> str | None:
        quantizer, replaced = self.region.quantizer, [node for each in self.replaced.values() for node in each]
        if quantizer and editing.depends_on(quantizer.inputs, replaced):
            return "its quantizer's scale goes through a step that the kernel lacks"
        if quantizer and self.source.is_permuted:
            return "its input is permuted, and a quantizer stores rows in order"
        inputs = [
            *(each.node for each in self.source.inputs),
            *(each.factor for each in self.source.scalars if each.factor),
        ]
        return (
            "its weight, bias or eps is computed from the sum or the statistics"
            if editing.depends_on(inputs, replaced)
            else None
        )

    def _check_symbols(self) -> str | None:
        context, region, recipe = self.context, self.region, self.source.program.recipe
        if symbols(math.prod(self._fixed_sizes)) & context.dynamic_symbols:
            return DYNAMIC_WIDTH
        if any(
            hint(size) is None or symbols(size) & (context.dynamic_symbols | context.changing_symbols)
            for size in self._group_sizes
        ):
            return "its groups vary between calls, and a kernel is built for one number and size of them"
        if isinstance(region.anchor, Activated) and symbols(region.shape[-1]) & context.changing_symbols:
            return "its last dimension varies between calls, and a kernel has one width"
        if context.cuda_graphs and recipe and any(leaf[0] == "host" for leaf in recipe.leaves()):
            return f"its quantizer has {FROZEN_FLOAT}"
        if context.cuda_graphs and any(scalar.factor for scalar in self.source.scalars):
            return f"its eps or scale is {FROZEN_FLOAT}"
        return None
