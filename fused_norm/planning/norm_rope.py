"""RMSNorm of each head -> RoPE, for queries and keys in one launch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.heads.config import RopeSpec, exceeded_rope_limit
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.norm_rope import NormRopeCall, norm_rope
from fused_norm.ops.shapes import hint, same_shape, symbols
from fused_norm.patterns.nodes import aten, is_aside, is_cast, is_op, is_view, is_widening, strip, value
from fused_norm.patterns.norm import Norm, norm_ending_at
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.heads import Axes, Heads, is_in_vectors, same_table, table_as_read
from fused_norm.planning.joins import Join
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context, Rule, take_along
from fused_norm.reasons import Cause

_FARTHEST_PARTNER = 100  # nodes after the first rotation


@dataclass(frozen=True)
class NormRope(Rule):
    switches: ClassVar[tuple[str, ...]] = ("rope",)

    context: Context
    tensors: tuple[Heads, ...]

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        if not (heads := Heads.after(norm)):
            return
        plan = cls(context, (heads,))
        if (partner := _next_with_the_same_tables(heads)) and plan._form == cls(context, (partner,))._form:
            both = cls(context, (heads, partner))
            plan = plan if both.check() else both
        yield plan

    def gain(self) -> float | str:
        return self._check_profit() or 0.0

    def build(self) -> str | None:
        if isinstance(verdict := self.context.launch_config(norm_rope, self._call, self._site), str):
            return verdict
        return self.context.build_problem(self._call.kernels(self.context.target.chip))

    def rewrite(self) -> set[str]:
        first, axes = self.tensors[0], self._axes
        assert axes is not None
        for size in self._sizes:
            guard_int(size)
        for join in self._joins:
            join.take()
        with first.output.graph.inserting_before(first.output):
            xs = [heads.arranged_x(axes) for heads in self.tensors]
            tables = [first.arranged_table(table, axes) for table in (first.rotated.cos, first.rotated.sin)]
            options = self._options | {"orders": self._call.orders}
            operands = xs, self._weights, *tables
            outputs = editing.call_ours(norm_rope, NormRopeCall, operands, options, first.output, self._site)
            for index, heads in enumerate(self.tensors):
                heads.substitute(axes, outputs[f"y{index}"], outputs.get(f"rstd{index}"))
        for heads in self.tensors[1:]:
            take_along(heads.norm, {"rope"})
        editing.erase_unused(self._site)
        return {"rope"}

    @cached_property
    def _site(self) -> dict[Node, None]:
        return {node: None for heads in self.tensors for node in heads.site}

    @cached_property
    def _joins(self) -> list[Join]:
        """For all its results or none. A KV cache's `cat`, which only the keys have, is quicker left to Inductor."""
        joins = [join for heads in self.tensors if (join := Join.after(heads.output))]
        return joins if len(joins) == len(self.tensors) and not self.context.may_be_recomputed else []

    @cached_property
    def _axes(self) -> Axes | None:
        first, *others = self.tensors

        def suits(axes: Axes, other: Heads) -> bool:
            return axes in other.possible_axes() and same_shape(other.token_shape(axes), first.token_shape(axes))

        return next((axes for axes in first.possible_axes() if all(suits(axes, each) for each in others)), None)

    @property
    def _sizes(self) -> list[Any]:
        return [size for heads in self.tensors for size in heads.rotated.sizes]

    @property
    def _weights(self) -> list[Node]:
        return [heads.norm.weight for heads in self.tensors if heads.norm.weight]

    @cached_property
    def _options(self) -> dict[str, Any]:
        first = self.tensors[0]
        options = {
            "y_dtype": value(first.output).dtype,
            "eps": first.norm.eps.number,
            "copies": [heads.copies for heads in self.tensors],
            "rotated": first.rotated.rotation.columns,
            "interleaved": first.rotated.rotation.interleaved,
            "weight_offset": first.norm.weight_offset,
            "eps_is_floor": first.norm.eps_is_floor,
            "save_rstd": any(heads.rstds for heads in self.tensors),
            "eps_factor": first.norm.eps.factor,
        }
        return without_defaults(NormRopeCall, options)

    @cached_property
    def _spec(self) -> RopeSpec:
        rotated, xs = self.tensors[0].rotated, [heads.norm.input for heads in self.tensors]
        operands = xs, self._weights, rotated.cos, rotated.sin
        return from_nodes(NormRopeCall, operands, self._options | {"orders": ()}).spec()

    @cached_property
    def _call(self) -> NormRopeCall:
        first, axes = self.tensors[0], self._axes
        assert axes is not None
        xs = [heads.arranged_x(axes, fake=True) for heads in self.tensors]
        tables = [first.arranged_table(table, axes, fake=True) for table in (first.rotated.cos, first.rotated.sin)]
        orders = [dim for heads in self.tensors for dim in heads.order(axes) or ()]
        return from_nodes(NormRopeCall, (xs, self._weights, *tables), self._options | {"orders": orders})

    @property
    def _form(self) -> tuple[Any, ...]:
        """What tensors must have in common to share a launch, besides their tables."""
        (heads,) = self.tensors
        norm = heads.norm
        return replace(self._spec, save_rstd=False), norm.eps, norm.weight_offset, value(norm.input).ndim

    def check(self) -> str | None:
        context = self.context
        if reason := next(filter(None, map(_check_operands, self.tensors)), None) or exceeded_rope_limit(self._spec):
            return Cause.KERNEL_LIMIT(reason)
        if self._axes is None:
            return Cause.KERNEL_LIMIT("its heads have more than two dimensions of tokens")
        if any(symbols(size) & context.dynamic_symbols for size in self._sizes):
            return DYNAMIC_WIDTH
        if context.cuda_graphs and self.tensors[0].norm.eps.factor:
            return Cause.DYNAMIC_FLOAT(f"its eps is {FROZEN_FLOAT}")
        inputs = [node for heads in self.tensors for node in heads.inputs]
        if editing.depends_on(inputs, [node for heads in self.tensors for node in (heads.output, *heads.rstds)]):
            return Cause.DEPENDENCY("its weight or RoPE's tables are computed from its statistics")
        tables = {table for heads in self.tensors for table in (heads.rotated.cos, heads.rotated.sin)}
        tensors = (table_as_read(node) if node in tables else value(node) for node in inputs if value(node).ndim)
        if not all(is_in_vectors(tensor, self._spec.vector) for tensor in tensors):
            return Cause.LAYOUT("its heads, its weight or RoPE's tables are not contiguous and aligned")
        if any(heads.order(self._axes) is None for heads in self.tensors):
            return Cause.LAYOUT("RoPE's result is not dense")
        return editing.crossed_boundary(self._site) or checkpoints.crossed(self._site)

    def _check_profit(self) -> str | None:
        """Inductor takes two kernels for each tensor, so ours pays as soon as one result has to be stored."""
        traffic = self.context.traffic
        for heads in self.tensors:
            vectors = [heads.norm.weight] if heads.norm.weight else []
            if reason := traffic.computed_input([heads.norm.input], vectors):
                return f"not faster: {reason}"
            if heads.shares_a_step:
                return Cause.NOT_FASTER("not faster: the graph also needs one of the norm's intermediate values")
        if not (self._joins or any(traffic.must_be_stored(heads.output) for heads in self.tensors)):
            return Cause.NOT_FASTER("not faster: Inductor never stores RoPE's result")
        return None


def _check_operands(heads: Heads) -> str | None:
    norm, rotated = heads.norm, heads.rotated
    if norm.kind != "rms_norm" or norm.bias:
        return Cause.KERNEL_LIMIT("the RoPE kernel takes RMSNorm without a bias")
    if value(norm.input).dtype not in DTYPES or value(rotated.cos).dtype not in DTYPES:
        return Cause.DTYPE("the kernels take float16, bfloat16 and float32")
    if value(rotated.cos).dtype != value(rotated.sin).dtype:
        return Cause.DTYPE("RoPE's tables have different dtypes")
    if any(hint(size) == 0 for size in value(norm.input).shape):
        return Cause.KERNEL_LIMIT("its input is empty")
    return None


def _next_with_the_same_tables(heads: Heads) -> Heads | None:
    cos, sin = heads.rotated.cos, heads.rotated.sin

    def takes_cos(node: Node) -> bool:
        is_product = is_op(node, aten.mul.Tensor) and node not in heads.site and not is_aside(node)
        return is_product and any(same_table(strip(arg, is_widening), cos) for arg in node.all_input_nodes)

    if (product := next(filter(takes_cos, _nodes_near(heads)), None)) is None:
        return None
    factors = (strip(each, lambda node: is_cast(node) or is_view(node)) for each in product.all_input_nodes)
    norm = next(filter(None, map(norm_ending_at, factors)), None)
    partner = Heads.after(norm) if norm else None
    is_alike = partner and same_table(partner.rotated.cos, cos) and same_table(partner.rotated.sin, sin)
    return partner if is_alike else None


def _nodes_near(heads: Heads) -> Iterator[Node]:
    node, beyond = heads.norm.root, 0
    while (node := node.next).op != "output" and beyond < _FARTHEST_PARTNER:
        yield node
        beyond += node > heads.rotated.output
