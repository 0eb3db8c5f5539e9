"""RoPE of queries and keys, and the write to a static cache, in one launch before PyTorch's attention.

With a norm and no cache, the norm's own plan does the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

from torch.fx import Node

from fused_norm.ops.definition import without_defaults
from fused_norm.ops.norm_rope import NormRopeCall, norm_rope
from fused_norm.ops.shapes import equal, hint, is_dense, row_order, same_shape
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import operand, value
from fused_norm.patterns.norm import Norm, norm_ending_at
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.attention.heads import TOKENS_FIRST
from fused_norm.planning.attention.new_tokens import NewTokens, Read
from fused_norm.planning.gemm.linear import Linear
from fused_norm.planning.heads import table_as_read, table_to_read
from fused_norm.planning.rule import Context, Rule, credit
from fused_norm.planning.traffic import is_stored
from fused_norm.reasons import Cause

_COPIES = 3  # the dimension of the op's results that attention's operands lack


@dataclass(frozen=True)
class RopeBeforeAttention(Rule):
    switches: ClassVar[tuple[str, ...]] = ("rope",)

    context: Context
    new: NewTokens
    rotated: tuple[Node, ...]  # the queries, and the keys unless they go to a cache

    @classmethod
    def widest_first(cls, attention: Node, context: Context) -> Iterator[Self]:
        q, keys, values = (operand(attention, index) for index in range(3))
        if value(q).ndim != 4 or q is keys:
            return
        writes = tuple(each for each in NewTokens.writes_before(q, keys, values) if each.positions)
        for new in () if writes and context.may_be_recomputed else NewTokens.widest_first(q, keys, writes):
            first, are_stored = new.heads[0], all(map(is_stored, new.streamed))
            if first.rotated and are_stored and (writes or not first.norm):
                yield cls(context, new, (q,) if writes else (q, keys))

    def check(self) -> str | None:
        if reason := self.new.check(self.context, ()):
            return reason
        xs, results = self.new.arranged(value, TOKENS_FIRST), list(map(value, self._results))
        if not all(same_shape(x.shape[:2], xs[0].shape[:2]) and all(map(hint, x.shape)) for x in xs):
            return Cause.KERNEL_LIMIT("its queries and keys are empty, or are not of the same tokens")
        if len({each.dtype for each in results}) > 1 or not all(equal(x.shape[3], xs[0].shape[3]) for x in xs):
            return Cause.KERNEL_LIMIT("its queries, keys and values differ in their widths or their dtypes")
        if not all(is_dense(value(each), [*row_order(value(each), 1), 3]) for each in self.rotated):
            return Cause.LAYOUT("RoPE's result is not dense")
        return (
            self.new.check_layout(self._call.spec())
            or self.new.check_site(self._site, self.new.inputs, self._results)
            or checkpoints.crossed(self._site)
        )

    def build(self) -> str | None:
        overwritten = [write.updated for write in self.new.writes]
        return self.context.build_and_refute(norm_rope, self._call, self._site.keys() - overwritten)

    def rewrite(self) -> set[str]:
        site, last = self._site, max(self._results)
        self.new.specialize(())
        if norm := self._norm_before_the_projection():
            credit(norm, self.new.absorbed)
        with last.graph.inserting_before(last):
            operands, options = self._arguments(lambda node: node, partial(table_to_read, reader=last))
            outputs = editing.call_ours(norm_rope, NormRopeCall, operands, options, self.rotated[0], site)
            for index, heads in enumerate(self.rotated):
                editing.substitute([heads], editing.arranged(outputs[f"y{index}"], [0, 2, 1, _COPIES + 1]))
            self.new.take_over(outputs, {"rope"})
        editing.erase_unused(site)
        return self.new.absorbed

    def _norm_before_the_projection(self) -> Norm | None:
        """The report lists this work there."""
        product = nodes.strip(self.new.heads[0].x, nodes.is_view)
        linear = Linear.ending_at(product)
        return norm_ending_at(nodes.strip(linear.a, nodes.keeps_rows)) if linear else None

    @property
    def _results(self) -> list[Node]:
        return [*self.rotated, *(write.updated for write in self.new.writes)]

    @cached_property
    def _site(self) -> dict[Node, None]:
        return nodes.between(self.new.inputs, self._results)

    @cached_property
    def _call(self) -> NormRopeCall:
        with value(self.rotated[0]).fake_mode:
            operands, options = self._arguments(value, table_as_read)
        return NormRopeCall(*operands, **editing.values_of(options))

    def _arguments(self, read: Read, read_table: Read) -> tuple[Any, dict[str, Any]]:
        new, orders = self.new, ([TOKENS_FIRST[dim] for dim in row_order(value(each), 1)] for each in self.rotated)
        options = new.options | {"y_dtype": value(self.rotated[0]).dtype, "copies": [1] * len(self.rotated)}
        options |= {"orders": [dim for order in orders for dim in (*order, _COPIES)], "positions": new.positions(read)}
        options |= {name: read(write.cache) for name, write in zip(("keys", "values"), new.writes, strict=False)}
        operands = new.arranged(read, TOKENS_FIRST), list(map(read, new.weights)), *new.tables(read_table)
        return operands, without_defaults(NormRopeCall, options)
