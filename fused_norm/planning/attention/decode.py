"""Per-head norms -> RoPE -> the write to the cache -> attention over it, in one launch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_bool

from fused_norm.kernels.attention import config as limits
from fused_norm.kernels.attention.config import exceeded_attention_limit
from fused_norm.kernels.units import DTYPES, FULL_ALIGNMENT
from fused_norm.ops.attention import AttentionCall, attention
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.shapes import hint, is_dense, is_row_major, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import Attention
from fused_norm.patterns.nodes import aten, is_contiguous_copy, is_op, op_name, operand, sole_reader, value
from fused_norm.planning import editing
from fused_norm.planning.attention.heads import TOKENS_FIRST, PreparedHeads
from fused_norm.planning.attention.mask_spans import MaskSpan, MaskSpans
from fused_norm.planning.attention.new_tokens import NewTokens, Read
from fused_norm.planning.heads import is_in_vectors, table_as_read, table_to_read
from fused_norm.planning.rule import Context, Rule
from fused_norm.reasons import Cause

_OTHER_WRITE = Cause.LAYOUT("the kernel writes to a cache only by cat, or in place at positions that sequences share")


@dataclass(frozen=True)
class FusedAttention(Rule):
    context: Context
    found: Attention
    masks: MaskSpans
    new: NewTokens

    @classmethod
    def widest_first(cls, found: Attention, context: Context, masks: MaskSpans) -> Iterator[Self]:
        if writes := NewTokens.writes_before(found.q, found.keys, found.values):
            yield from (
                cls(context, found, masks, each) for each in NewTokens.widest_first(found.q, found.keys, writes)
            )
        yield from (cls(context, found, masks, NewTokens((q,))) for q in reversed(PreparedHeads.ways_to(found.q)))

    @property
    def switches(self) -> tuple[str, ...]:
        return "attention", *self.new.absorbed & {"rope"}

    @property
    def remark(self) -> str | None:
        is_written = op_name(nodes.strip(self.found.keys, nodes.is_view)).endswith(("_scatter", "index_put"))
        return _OTHER_WRITE if is_written and not self.new.writes else None

    def check(self) -> str | None:
        appended = [write.updated for write in self.new.writes if write.positions is None]
        return (
            self._check_use()
            or self.new.check(self.context, self._head_counts)
            or self._check_sizes()
            or self._check_operands()
            or self.new.check_site(self._site, self._inputs, [self._result, *appended])
        )

    def build(self) -> str | None:
        overwritten = [write.updated for write in self.new.writes if write.positions]
        attending = [node for node in self._site if node not in overwritten]  # alone, stock would copy the cache
        return self.context.build_and_refute(attention, self._call, attending)

    def rewrite(self) -> set[str]:
        output, site, absorbed = self.found.output, self._site, {"attention", *self.new.absorbed}
        self.new.specialize(self._head_counts)
        for a, b in self._matching_sizes:
            guard_bool(a == b)
        with output.graph.inserting_before(output):
            span, options = self.found.mask and self.masks.of(self.found.mask, like=output), dict(self._options)
            if span and span.last_reader and editing.depends_on([self.new.heads[0].x], [span.last_reader]):
                options["mask_is_settled"] = True
            mask = [span.bias, span.first, span.end] if span else []
            operands = self._operands(lambda node: node, partial(table_to_read, reader=output), mask)
            outputs = editing.call_ours(attention, AttentionCall, operands, options, output)
            result = editing.arranged(outputs["out"], range(4) if self._result is output else TOKENS_FIRST)
            editing.substitute([self._result], result)
            self.new.take_over(outputs, absorbed - {"cache"})
        if span:
            span.last_reader = outputs["out"]
        editing.erase_unused(site)
        return absorbed

    @cached_property
    def _result(self) -> Node:
        """Attention's, or a copy that has its tokens first in memory, as the kernel can store them."""
        merge = sole_reader(self.found.output)
        is_merge = is_op(merge, aten.permute.default) and list(operand(merge, 1)) == TOKENS_FIRST
        return copy if merge and is_merge and is_contiguous_copy(copy := sole_reader(merge)) else self.found.output

    @property
    def _caches(self) -> list[Node]:
        return [write.cache for write in self.new.writes] or [self.found.keys, self.found.values]

    @cached_property
    def _inputs(self) -> list[Node]:
        return [*self.new.inputs, *self._caches, *([self.found.mask.source] if self.found.mask else [])]

    @cached_property
    def _site(self) -> dict[Node, None]:
        return nodes.between(self._inputs, [self._result])

    @property
    def _head_counts(self) -> list[Any]:
        return [value(each).shape[1] for each in (self.found.q, self.found.keys)]

    @property
    def _matching_sizes(self) -> list[tuple[Any, Any]]:
        """Each cache of a dynamic graph has symbols of its own, which PyTorch's attention does not always tie."""
        found = self.found
        q, keys, values = (value(each).shape for each in (found.q, found.keys, found.values))
        lengths = [(value(found.mask.source).shape[-1], keys[2])] if found.mask else []
        return [*zip(keys, values, strict=True), (q[0], keys[0]), (q[3], keys[3]), *lengths]

    def _operands(self, read: Read, read_table: Read, mask: list[Any]) -> Any:
        (q, *new), weights = self.new.arranged(read), list(map(read, self.new.weights * 2))[:2]
        return q, *map(read, self._caches), new, mask, self.new.tables(read_table), weights, self.new.positions(read)

    @cached_property
    def _options(self) -> dict[str, Any]:
        found = self.found
        options = {"scale": float(found.scale), "cap": found.cap, "empty_is_nan": found.empty_is_nan}
        options["heads_first"] = self._result is found.output and not is_dense(value(found.output), TOKENS_FIRST)
        return without_defaults(AttentionCall, options | self.new.options)

    @cached_property
    def _call(self) -> AttentionCall:
        q, mask = value(self.found.q), self.found.mask
        with q.fake_mode:
            operands = self._operands(value, table_as_read, MaskSpan.fakes(mask) if mask else [])
        return AttentionCall(*operands, **editing.values_of(self._options))

    def _check_use(self) -> str | None:
        context = self.context
        if context.may_be_recomputed:
            return Cause.RECOMPUTATION("a backward may need it, and the attention kernel has none")
        if context.batch_invariant:
            return Cause.BATCH_INVARIANT("under batch_invariant it stays with PyTorch, since ours splits by the batch")
        return None

    def _check_sizes(self) -> str | None:
        q, keys = (value(each).shape for each in (self.found.q, self.found.keys))
        mask = value(self.found.mask.source) if self.found.mask else None
        if symbols(q[2]):
            return Cause.DYNAMIC_SIZE("its number of new tokens is dynamic, and a kernel is built for one")
        if not all(map(hint, keys)) or hint(keys[1]) > limits.MOST_HEADS or hint(keys[2]) >= limits.MOST_POSITIONS:
            return Cause.KERNEL_LIMIT("its cache is empty, or too large, or has a size that depends on data")
        if mask is not None and not 0 < mask.ndim <= 4:
            return Cause.LAYOUT("its mask has no dimension of positions")
        if any(hint(a) != hint(b) for a, b in self._matching_sizes) or hint(q[1]) % hint(keys[1]):
            return Cause.KERNEL_LIMIT("its queries, keys, values and mask differ in their widths or their lengths")
        return None

    def _check_operands(self) -> str | None:
        found, output = self.found, value(self.found.output)
        dtypes = {value(each).dtype for each in (*self.new.streamed, *self._caches, found.output)}
        if len(dtypes) > 1 or not dtypes <= set(limits.ATTENTION_DTYPES):
            return Cause.DTYPE("the attention kernel takes queries, keys and values all in float16 or all in bfloat16")
        if found.mask and found.mask.dtype not in DTYPES:
            return Cause.DTYPE("its mask is not in float16, bfloat16 or float32")
        if reason := exceeded_attention_limit(spec := self._call.spec(), self.context.target.chip):
            return Cause.KERNEL_LIMIT(reason)
        if not all(is_in_vectors(value(each), FULL_ALIGNMENT) for each in self._caches):
            return Cause.LAYOUT("the heads in its cache are not contiguous and aligned")
        if self._result is found.output and not (is_row_major(output) or is_dense(output, TOKENS_FIRST)):
            return Cause.LAYOUT("its result is not dense")
        return self.new.check_layout(spec.heads)
