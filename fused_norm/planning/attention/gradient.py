"""RoPE's gradient is a rotation too, so its kernel runs after attention's backward, with tables of its own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.heads.config import exceeded_rope_limit
from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.norm_rope import LEADING, NormRopeCall, norm_rope
from fused_norm.ops.shapes import hint, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import aten, is_pointwise, readers_through_views, value
from fused_norm.patterns.pair_mix import PairMix, pair_mix_after
from fused_norm.planning import editing
from fused_norm.planning.attention.heads import TOKENS_FIRST
from fused_norm.planning.heads import is_in_vectors
from fused_norm.planning.layouts import substitute_in_any_layout
from fused_norm.planning.rotary_tables import RotaryTables
from fused_norm.planning.rule import DYNAMIC_WIDTH, Context, Rule
from fused_norm.planning.traffic import needs_memory
from fused_norm.reasons import Cause


def fuse_rope_gradient(heads: Node, context: Context) -> str | None:
    """Of a result of attention's backward. Returns why a rotation after it stays with Inductor."""
    if value(heads).ndim != 4 or not (mix := pair_mix_after(heads)):
        return None
    with heads.graph.inserting_after(heads):
        one_head = editing.call(aten.select.int, heads, 1, 0)
    plan = RopeGradient(context, heads, mix, RotaryTables(mix, mix.columns, (0, 2), one_head))
    if (reason := context.problem_with(plan)) is None:
        plan.rewrite()
    editing.erase_unused([one_head])
    return reason


@dataclass(frozen=True)
class RopeGradient(Rule):
    switches: ClassVar[tuple[str, ...]] = "rope", "backward"

    context: Context
    heads: Node
    mix: PairMix
    tables: RotaryTables

    def check(self) -> str | None:
        if any(symbols(size) & self.context.dynamic_symbols for size in self.mix.sizes):
            return DYNAMIC_WIDTH
        if self.tables.vary_with_the_head or not all(map(hint, value(self.heads).shape)):
            return Cause.KERNEL_LIMIT("its heads are empty, or each has angles of its own")
        if not is_in_vectors(value(self.heads), FULL_ALIGNMENT):
            return Cause.LAYOUT("its heads are not contiguous and aligned")
        return Cause.KERNEL_LIMIT.of(exceeded_rope_limit(self._call.spec())) or editing.crossed_boundary(self._site)

    def gain(self) -> float | str:
        if _is_stored_alone(self.mix.output):
            return 0.0
        return Cause.NEIGHBOUR("not faster: Inductor computes it where it joins the other gradients")

    def build(self) -> str | None:
        return self.context.build_and_refute(norm_rope, self._call, self._site)

    def rewrite(self) -> set[str]:
        output, site = self.mix.output, self._site
        for size in self.mix.sizes:
            guard_int(size)
        with output.graph.inserting_before(output):
            operands = [editing.arranged(self.heads, TOKENS_FIRST)], [], *self.tables.add_nodes()
            (turned,) = editing.call_ours(norm_rope, NormRopeCall, operands, self._options, output).values()
            substitute_in_any_layout(output, editing.arranged(turned, [0, 2, 1, LEADING]))
        editing.erase_unused(site)
        return {"rope"}

    @cached_property
    def _site(self) -> dict[Node, None]:
        return nodes.between([self.heads, *(each.table for each in self.mix.factors)], [self.mix.output])

    @property
    def _options(self) -> dict[str, Any]:
        layout = {"y_dtype": value(self.mix.output).dtype, "orders": list(range(LEADING)), "copies": [1]}
        return layout | {
            "eps": 0.0,
            "normalises": False,
            "rotated": self.mix.columns,
            "interleaved": self.mix.interleaved,
        }

    @cached_property
    def _call(self) -> NormRopeCall:
        with value(self.heads).fake_mode:
            heads = editing.arranged(value(self.heads), TOKENS_FIRST)
        cos, sin = self.tables.fakes()
        return NormRopeCall([heads], [], cos, sin, **self._options)


def _is_stored_alone(node: Node) -> bool:
    """For a product, or for the backward of a norm."""
    return all(
        _is_stored_alone(each) if nodes.is_contiguous_copy(each) else needs_memory(each) or is_pointwise(each)
        for each in readers_through_views(node)
    )
