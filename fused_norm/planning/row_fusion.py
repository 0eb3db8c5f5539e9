"""The plan that gives a region to the row kernel: its guards, and the rewrite."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.rows.config import RowConfig, RowSpec, choose_config, exceeded_limit
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.building import Kernel
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.row_launcher import row_kernels
from fused_norm.ops.rows import SCALES, RowsCall, output_names, rows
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
from fused_norm.patterns.products import Products
from fused_norm.patterns.scalars import Scalar
from fused_norm.patterns.sums import Sum
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.joins import Join
from fused_norm.planning.region import Region
from fused_norm.planning.region_program import Input, RegionProgram, Unfit
from fused_norm.planning.row_profit import check_profit
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, NEEDS_PYTHON, Context, Rule, take_along
from fused_norm.program import parts
from fused_norm.program.ir import Program
from fused_norm.program.parts import Part
from fused_norm.program.pointwise import ACTIVATIONS, COMPARISONS
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class RowFusion(Rule):
    context: Context
    region: Region
    products: tuple[Node, ...] = ()  # which a GEMM hands to the program, where that runs as its epilogue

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
        return (
            Cause.DTYPE(f"one side of its add is {dtype_name(odd)}")
            if odd
            else Cause.NOTHING_TO_ADD("no residual add feeds it")
        )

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
            "activation": isinstance(region.anchor, Activated) or any(step.op in ACTIVATIONS for step in steps),
            "quant": region.quantizer,
        }
        return {name for name, is_found in found.items() if is_found}

    def gain(self) -> float | str:
        return check_profit(self) or 0.0

    def build(self) -> str | None:
        if isinstance(self._config, str):
            return self._config
        kernels = self.call._replace(config=self._config).kernels(self.context.target.chip)
        return self.context.build_problem(
            [*kernels, *self.kernels_to_recompute(self.region.site, self._launch_numbers)]
        )

    def kernels_to_recompute(self, steps: Collection[Node], config: tuple[int, ...] = ()) -> list[Kernel]:
        again = self._recomputed_part(steps)
        tuned = RowConfig.from_numbers(config) if config else None
        return row_kernels(replace(self.spec, program=again.program), self.context.target.chip, tuned) if again else []

    def check(self) -> str | None:
        region = self.region
        if any(hint(size) == 0 for size in region.shape):
            return Cause.KERNEL_LIMIT("its input is empty")
        if isinstance(self._source, str):
            return self._source
        if self.context.may_be_recomputed and any(step.op in COMPARISONS for step in self._source.program.steps):
            return Cause.RECOMPUTATION("the backward would compare rounded values, and could choose otherwise")
        recipe = self.context.is_for_cpp and self._source.program.recipe
        if recipe and (recipe.has_two_stages or any(leaf[0] == "host" for leaf in recipe.leaves())):
            return Cause.SETTING(f"a quantizer with one computed scale, or a dynamic float, {NEEDS_PYTHON}")
        return (
            self._check_invariance()
            or self._check_cycle()
            or self._check_symbols()
            or self._check_limits()
            or editing.crossed_boundary(region.site)
            or checkpoints.crossed(self._after_sum)
            or checkpoints.ends_at(self.source.stored_sum, self._after_sum)
        )

    def rewrite(self) -> set[str]:
        region, source = self.region, self.source
        self.specialize()
        self.credit_other_norms(self.absorbed)
        for join in self.joins.values():
            join.take()
        last = region.anchor.results[0]
        with last.graph.inserting_before(last):
            outputs = self._insert(source.program, source.inputs, self._config, region.site)  # type: ignore[arg-type]
            self.take_over(outputs, region.site, self._launch_numbers)
        editing.erase_unused(region.site)
        return self.absorbed

    def credit_other_norms(self, absorbed: set[str]) -> None:
        for norm in self.region.distinct_norms:
            if norm is not self.region.anchor:
                take_along(norm, absorbed - {"quant"})

    def take_over(self, outputs: dict[str, Node], steps: Collection[Node], config: tuple[int, ...] = ()) -> None:
        """Points the readers of its results at the outputs of an op that replaces `steps`."""
        outputs = outputs | self._recomputed(outputs, steps, config)
        for name, old_nodes in self.replaced.items():
            used = [node for node in old_nodes if node.users]
            editing.substitute(used, outputs[name], reshapes=not self.source.is_permuted)

    def specialize(self) -> None:
        for size in (*self._fixed_sizes, *self._group_sizes):
            guard_int(size)

    def views_of(self, inputs: list[Input]) -> list[Node]:
        return [node if sizes is None else editing.reshaped(node, sizes, self._shaper) for node, sizes in inputs]

    @property
    def other_inputs(self) -> list[Node]:
        """Besides the program's operands."""
        factors = (scalar.factor for scalar in self.source.scalars if scalar.factor)
        return [*factors, *(self.region.quantizer.inputs if self.region.quantizer else ())]

    @property
    def launch_values(self) -> dict[str, Any]:
        """As an op's arguments."""
        scalars, quantizer = self.source.scalars, self.region.quantizer
        factors = tuple(scalar.factor for scalar in scalars)
        return {
            "scalars": tuple(scalar.number for scalar in scalars),
            "factors": factors if any(factors) else (),
            "recipe_inputs": quantizer.inputs if quantizer else (),
        }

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
    def joins(self) -> dict[int, Join]:
        """By the numbers of the stores that it writes into a `cat`."""
        region, source = self.region, self.source
        if region.quantizer or region.dims > 1 or self.context.may_be_recomputed:
            return {}
        alone = {number: old[0] for number, old in enumerate(source.replaced) if len(old) == 1}
        shaped = {number: old for number, old in alone.items() if same_shape(value(old).shape, region.shape)}
        found = {number: Join.after(old, region.site) for number, old in shaped.items()}
        joins = {number: join for number, join in found.items() if join}
        if not self.products:
            return {number: join for number, join in joins.items() if self._dense_call.spacing(join.place) is not None}
        # An epilogue's stores have one fixed stride, and a dynamic row count could take cuBLAS.
        strides = {None if symbols(value(join.cat).numel()) else hint(join.row_stride or 0) for join in joins.values()}
        are_alike = len(joins) == len(source.program.stores) and len(strides) == 1 and all(strides)
        return joins if are_alike and not source.program.norms else {}

    @cached_property
    def call(self) -> RowsCall:
        return self._dense_call._replace(spaced=tuple(self.joins))

    @cached_property
    def _dense_call(self) -> RowsCall:
        inputs = self.source.inputs
        with value(inputs[0].node).fake_mode:
            options = editing.values_of(self.options(self.source.program, ()))
            return RowsCall([each.tensor for each in inputs], **options)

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
            rounds_sum = bool(context.may_be_recomputed or context.batch_invariant or reads_back)
            return RegionProgram(region, rounds_sum, self.products)
        except Unfit as reason:
            return str(reason)

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.context.launch_config(rows, self.call, self.region.site)

    @property
    def _launch_numbers(self) -> tuple[int, ...]:
        assert not isinstance(self._config, str)
        return self._config or choose_config(self.spec, self.context.target.chip).to_numbers()

    def options(self, program: Program, config: tuple[int, ...]) -> dict[str, Any]:
        source = self.source
        options = {
            "text": program.to_text(),
            **self.launch_values,
            "dims": self.region.dims,
            "order": tuple(source.order) if source.is_permuted else (),
            "realigns": self.context.batch_invariant,  # a single row shows no stride
            "config": config,
        }
        return without_defaults(RowsCall, options)

    def _insert(
        self, program: Program, inputs: list[Input], config: tuple[int, ...], steps: Collection[Node]
    ) -> dict[str, Node]:
        arguments, options = (self.views_of(inputs),), self.options(program, config)
        options |= without_defaults(RowsCall, {"spaced": tuple(self.joins)})
        return editing.call_ours(rows, RowsCall, arguments, options, self._origin, steps)

    @property
    def _origin(self) -> Node:
        return max(self.region.results) if isinstance(self.region.anchor, Products) else self.region.anchor.results[0]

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
        before = ancestors([total] if total else self.products, lambda node: node not in site)
        return [node for node in site if node not in before]

    def _recomputed_part(self, steps: Collection[Node]) -> Part | None:
        """Where a checkpoint starts within `steps`: at the stored sum, or else at the stored products."""
        if not (checkpoints.crossed(steps) and checkpoints.is_recomputed(self._after_sum)):
            return None
        program = self.source.program
        return parts.resumed(program) or parts.after(program, [*parts.copies_of(program, len(self.products)).values()])

    def _recomputed(
        self, outputs: dict[str, Node], steps: Collection[Node], config: tuple[int, ...]
    ) -> dict[str, Node]:
        """Such a checkpoint recomputes only a second op, which does the rest again from what is stored.

        With the same config it sums in the same order. The forward graph drops it after partitioning.
        """
        if (part := self._recomputed_part(steps)) is None:
            return {}
        names = output_names(self.source.program)
        inputs = [
            *(Input(outputs[names[each]]) for each in part.given),
            *map(self.source.inputs.__getitem__, part.operands),
        ]
        again = self._insert(part.program, inputs, config, self._after_sum)
        repeated = *map(names.__getitem__, part.stores), *names[len(self.source.replaced) :]
        return checkpoints.repeating(outputs, dict(zip(repeated, again.values(), strict=True)))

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

    def _check_limits(self) -> str | None:
        return Cause.KERNEL_LIMIT.of(exceeded_limit(self.spec, self.context.target.chip))

    def _check_invariance(self) -> str | None:
        """A batch of one hides that an operand is broadcast, so only what would be fused either way may be."""
        region = self.region
        if not self.context.batch_invariant or isinstance(region.anchor, Activated):
            return None
        total = None if isinstance(region.anchor, Products) else Sum.before(region.anchor)
        if total and total.add in region.members and not self.products:
            if total.is_broadcast:
                return Cause.BATCH_INVARIANT("one side of the add is broadcast")
            if total.scale != Scalar(1.0) or any(is_pointwise(strip(each, is_view)) for each in total[1:3]):
                return Cause.BATCH_INVARIANT(
                    "under batch_invariant an add of computed values stays apart, as one row would hide a broadcast"
                )
        own = *self.products, *(total[1:3] if total and total.add in region.members else [region.anchor.input])
        others = (node for node in region.operands if node not in (*own, region.anchor.weight, region.anchor.bias))
        if any(value(node).ndim > region.dims for node in others):
            return Cause.BATCH_INVARIANT(
                "under batch_invariant its neighbours stay apart, since a batch of one would hide a broadcast"
            )
        return None

    def _check_cycle(self) -> str | None:
        quantizer, replaced = self.region.quantizer, [node for each in self.replaced.values() for node in each]
        if quantizer and editing.depends_on(quantizer.inputs, replaced):
            return Cause.QUANTIZER("its quantizer's scale goes through a step that the kernel lacks")
        if quantizer and self.source.is_permuted:
            return Cause.LAYOUT("its input is permuted, and a quantizer stores rows in order")
        inputs = [
            *(each.node for each in self.source.inputs[len(self.products) :]),
            *(each.factor for each in self.source.scalars if each.factor),
        ]
        return (
            Cause.DEPENDENCY("its weight, bias or eps is computed from the sum or the statistics")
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
            return Cause.DYNAMIC_SIZE(
                "its groups vary between calls, and a kernel is built for one number and size of them"
            )
        if isinstance(region.anchor, Activated) and symbols(region.shape[-1]) & context.changing_symbols:
            return Cause.DYNAMIC_SIZE("its last dimension varies between calls, and a kernel has one width")
        if context.cuda_graphs and recipe and any(leaf[0] == "host" for leaf in recipe.leaves()):
            return Cause.DYNAMIC_FLOAT(f"its quantizer has {FROZEN_FLOAT}")
        if context.cuda_graphs and any(scalar.factor for scalar in self.source.scalars):
            return Cause.DYNAMIC_FLOAT(f"its eps or scale is {FROZEN_FLOAT}")
        return None
