"""Per-head norms -> RoPE -> the write to the cache -> attention over it, in one launch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.attention import config as limits
from fused_norm.kernels.attention.config import AttentionSpec, exceeded_attention_limit
from fused_norm.kernels.heads.config import exceeded_rope_limit
from fused_norm.kernels.units import DTYPES, FULL_ALIGNMENT
from fused_norm.ops.attention import AttentionCall, attention
from fused_norm.ops.attention_launcher import attention_kernel
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.shapes import equal, hint, is_dense, is_row_major, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.attention import Attention, recognise_attention
from fused_norm.patterns.kv_cache import CacheWrite
from fused_norm.patterns.masks import Mask
from fused_norm.patterns.nodes import aten, is_contiguous_copy, is_op, op_name, operand, sole_reader, value
from fused_norm.patterns.norm import NearMiss
from fused_norm.planning import editing
from fused_norm.planning.attention_heads import PreparedHeads
from fused_norm.planning.heads import is_in_vectors, same_table, table_as_read, table_to_read
from fused_norm.planning.mask_spans import MaskSpan
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context, Outcome, Rule, take_along
from fused_norm.reasons import Cause

_TOKENS_FIRST = [0, 2, 1, 3]
_OTHER_WRITE = Cause.LAYOUT(
    "the kernel writes to a cache only by `cat`, or in place at positions that all sequences share"
)
_SHORT_CACHE = 4096  # positions, which one cluster reads in about the time of a launch


def fuse_attention(root: Node, context: Context, masks: dict[Mask, MaskSpan]) -> Outcome:
    """By the widest plan that passes. `masks` has those that earlier layers computed."""
    if isinstance(found := recognise_attention(root), NearMiss):
        return Outcome("attention", reason=Cause.KERNEL_LIMIT(found.difference))
    reasons = []
    for plan in FusedAttention.widest_first(found, context, masks):
        if not (reason := context.problem_with(plan)):
            return Outcome("attention", True, sorted(plan.rewrite()), next(iter(reasons), plan.remark))
        reasons.append(reason)
    return Outcome("attention", reason=reasons[-1])


@dataclass(frozen=True)
class FusedAttention(Rule):
    context: Context
    found: Attention
    masks: dict[Mask, MaskSpan]
    heads: tuple[PreparedHeads, ...]  # the queries, and with `writes` the new keys
    writes: tuple[CacheWrite, ...] = ()  # of the keys and of the values

    @classmethod
    def widest_first(cls, found: Attention, context: Context, masks: dict[Mask, MaskSpan]) -> Iterator[Self]:
        queries = PreparedHeads.ways_to(found.q)
        if writes := _writes_before(found):
            for heads in reversed(list(zip(queries, PreparedHeads.ways_to(writes[0].new), strict=False))):
                if _are_alike(*heads):
                    yield cls(context, found, masks, heads, writes)
        yield from (cls(context, found, masks, (each,)) for each in reversed(queries))

    @property
    def switches(self) -> tuple[str, ...]:
        return "attention", *["rope"] * bool(self.heads[0].rotated)

    @property
    def remark(self) -> str | None:
        is_written = op_name(nodes.strip(self.found.keys, nodes.is_view)).endswith(("_scatter", "index_put"))
        return _OTHER_WRITE if is_written and not self.writes else None

    def check(self) -> str | None:
        return self._check_use() or self._check_sizes() or self._check_operands() or self._check_site()

    def gain(self) -> float | str:
        """PyTorch reads the whole of a masked cache. One with no mask it splits over more SMs than a cluster has."""
        sequences, kv_heads, length, _ = value(self.found.keys).shape
        blocks = (hint(sequences) or 1) * hint(kv_heads) * self._spec.chunks * limits.MOST_SPLITS
        may_be_long = bool(symbols(length)) or hint(length) > _SHORT_CACHE
        if self.found.mask is None and may_be_long and 3 * blocks < self.context.target.multiprocessors:
            return Cause.NOT_FASTER("not faster: with so few heads, PyTorch spreads a long cache over more of the GPU")
        return 0.0

    def build(self) -> str | None:
        return self.context.build_problem([attention_kernel(self._spec, self.context.target.chip)])

    def rewrite(self) -> set[str]:
        output, site, first = self.found.output, self._site, self.heads[0]
        for size in self._sizes:
            guard_int(size)
        with output.graph.inserting_before(output):
            span = self._span()
            options = dict(self._options)
            if span and span.last_reader and editing.depends_on([first.x], [span.last_reader]):
                options["mask_is_settled"] = True
            mask = [span.bias, span.first, span.end] if span else []
            operands = self._operands(lambda node: node, partial(table_to_read, reader=output), mask)
            outputs = editing.call_ours(attention, AttentionCall, operands, options, output)
            self._take_over(outputs)
        if span:
            span.last_reader = outputs["out"]
        for norm in (each.norm for each in self.heads if each.norm):
            take_along(norm, {"rope", "attention"})
        editing.erase_unused(site)
        return {"attention", *["rope"] * bool(first.rotated), *["cache"] * bool(self.writes)}

    def _span(self) -> MaskSpan | None:
        if not (mask := self.found.mask):
            return None
        if mask not in self.masks or editing.crossed_boundary([self.masks[mask].bias, self.found.output]):
            self.masks[mask] = MaskSpan.add_nodes(mask, like=self.found.output)
        return self.masks[mask]

    def _take_over(self, outputs: dict[str, Node]) -> None:
        if self._copy_of_merge:
            editing.substitute([self._copy_of_merge], editing.call(aten.permute.default, outputs["out"], _TOKENS_FIRST))
        else:
            editing.substitute([self.found.output], outputs["out"])
        for name, write in zip(("keys", "values"), self.writes, strict=False):
            editing.substitute([write.updated], outputs[name])

    @cached_property
    def _copy_of_merge(self) -> Node | None:
        """That puts the result's tokens first in memory, as the kernel can."""
        merge = sole_reader(self.found.output)
        is_merge = is_op(merge, aten.permute.default) and list(operand(merge, 1)) == _TOKENS_FIRST
        return copy if merge and is_merge and is_contiguous_copy(copy := sole_reader(merge)) else None

    def _operands(self, read: Callable[[Node], Any], read_table: Callable[[Node], Any], mask: list[Any]) -> Any:
        """Nodes or their tensors, as `read` gives them."""
        q, *key = (editing.arranged(read(each.x), each.axes) for each in self.heads)
        new = [*key, *(read(write.new) for write in self.writes[1:])]
        tables = [editing.arranged(read_table(table), axes) for table, axes in self.heads[0].tables]
        positions = next((read(write.positions) for write in self.writes if write.positions), None)
        if positions is not None and not value(self.writes[0].positions).ndim:  # type: ignore[arg-type]
            positions = editing.arranged(positions, [None])
        return q, *map(read, self._caches), new, mask, tables, list(map(read, self._weights)), positions

    @cached_property
    def _spec(self) -> AttentionSpec:
        found = self.found
        with value(found.q).fake_mode:
            mask = [value(found.q).new_empty(0, dtype=found.mask.dtype)] if found.mask else []
            call = AttentionCall(*self._operands(value, table_as_read, mask), **editing.values_of(self._options))
        return call.spec(in_place=any(write.positions for write in self.writes))

    @property
    def _weights(self) -> list[Node]:
        weights = [each.norm.weight for each in self.heads if each.norm and each.norm.weight]
        return (weights * 2)[:2]

    @property
    def _streamed(self) -> list[Node]:
        return [*(each.x for each in self.heads), *(write.new for write in self.writes[1:]), *self._caches]

    @cached_property
    def _inputs(self) -> list[Node]:
        tables = (table for each in self.heads for table, _ in each.tables)
        mask, positions = self.found.mask and self.found.mask.source, (write.positions for write in self.writes)
        others = filter(None, (mask, *positions, self._options.get("eps_factor")))
        return [*self._streamed, *tables, *self._weights, *others]

    @cached_property
    def _site(self) -> dict[Node, None]:
        return nodes.between(self._inputs, [self._copy_of_merge or self.found.output])

    @property
    def _caches(self) -> list[Node]:
        return [write.cache for write in self.writes] or [self.found.keys, self.found.values]

    @property
    def _sizes(self) -> list[Any]:
        """That a kernel is built for."""
        rotations = (size for each in self.heads if each.rotated for size in each.rotated.sizes)
        q, keys = value(self.found.q), value(self.found.keys)
        return [q.shape[1], q.shape[3], keys.shape[1], *rotations]

    @cached_property
    def _options(self) -> dict[str, Any]:
        found, rotated, norm = self.found, self.heads[0].rotated, self.heads[0].norm
        options: dict[str, Any] = {"scale": float(found.scale), "cap": found.cap, "empty_is_nan": found.empty_is_nan}
        options["heads_first"] = not self._copy_of_merge and not is_dense(value(found.output), _TOKENS_FIRST)
        options["position_step"] = self.writes[0].position_step if self.writes else 0
        if rotated:
            options |= {"rotated": rotated.rotation.columns, "interleaved": rotated.rotation.interleaved}
        if norm:
            options |= {"normalises": True, "eps": norm.eps.number, "eps_factor": norm.eps.factor}
            options |= {"eps_is_floor": norm.eps_is_floor, "weight_offset": norm.weight_offset}
        return without_defaults(AttentionCall, options)

    def _check_use(self) -> str | None:
        context = self.context
        if context.may_be_recomputed:
            return Cause.RECOMPUTATION("a backward may need it, and the attention kernel has none")
        if context.batch_invariant:
            return Cause.BATCH_INVARIANT("under batch_invariant it stays with PyTorch, since ours splits by the batch")
        if not context.target.chip.is_measured:
            return Cause.DEVICE(f"it stays with PyTorch on {context.target.chip.name}, since ours is for Hopper")
        if context.cuda_graphs and self._options.get("eps_factor"):
            return Cause.DYNAMIC_FLOAT(f"its norms' eps is {FROZEN_FLOAT}")
        return None

    def _check_sizes(self) -> str | None:
        q, keys, values = (value(each).shape for each in (self.found.q, self.found.keys, self.found.values))
        if symbols(q[2]):
            return Cause.DYNAMIC_SIZE("its number of new tokens is dynamic, and a kernel is built for one")
        if any(hint(size) is None or symbols(size) & self.context.dynamic_symbols for size in self._sizes):
            return DYNAMIC_WIDTH
        if not all(map(hint, keys)) or hint(keys[1]) > limits.MOST_HEADS or hint(keys[2]) >= limits.MOST_POSITIONS:
            return Cause.KERNEL_LIMIT("its cache is empty, or too large, or has a size that depends on data")
        if not same_shape(keys, values) or not equal(q[0], keys[0]) or hint(q[1]) % hint(keys[1]):
            return Cause.KERNEL_LIMIT("its queries, keys and values differ in their widths or their sequences")
        mask = self.found.mask and value(self.found.mask.source)
        if mask is not None and not (0 < mask.ndim <= 4 and equal(mask.shape[-1], keys[2])):
            return Cause.LAYOUT("its mask has no entry for each position")
        return None

    def _check_operands(self) -> str | None:
        found, tables = self.found, [table for table, _ in self.heads[0].tables]
        dtypes = {value(each).dtype for each in (*self._streamed, found.q, found.output)}
        if len(dtypes) > 1 or not dtypes <= set(limits.ATTENTION_DTYPES):
            return Cause.DTYPE("the attention kernel takes queries, keys and values all in float16 or all in bfloat16")
        if (found.mask and found.mask.dtype not in DTYPES) or len({value(each).dtype for each in tables}) > 1:
            return Cause.DTYPE("its mask is not in floats, or RoPE's tables have different dtypes")
        if reason := exceeded_attention_limit(self._spec) or exceeded_rope_limit(self._spec.heads):
            return Cause.KERNEL_LIMIT(reason)
        vectors = [*map(table_as_read, tables), *map(value, self._weights)]
        is_aligned = all(is_in_vectors(value(each), FULL_ALIGNMENT) for each in self._streamed)
        if not is_aligned or not all(is_in_vectors(each, self._spec.heads.vector) for each in vectors):
            return Cause.LAYOUT("its heads, its norms' weights or RoPE's tables are not contiguous and aligned")
        output = value(found.output)
        if not (self._copy_of_merge or is_row_major(output) or is_dense(output, _TOKENS_FIRST)):
            return Cause.LAYOUT("its result is not dense")
        return None

    def _check_site(self) -> str | None:
        site, updated = self._site, [write.updated for write in self.writes]
        if editing.depends_on(self._inputs, updated):
            return Cause.DEPENDENCY("its queries, its values or its mask are computed from the updated cache")
        steps = set(self._streamed)
        for node in sorted(site):
            steps |= {node} if steps.intersection(node.all_input_nodes) else set()
        appended = (write.updated for write in self.writes if write.positions is None)
        steps -= {*self._streamed, *appended, self._copy_of_merge or self.found.output}
        others = (reader for step in steps for reader in nodes.readers(step) if reader not in site)
        if not all(is_op(reader, aten.copy_.default) and operand(reader, 1) in updated for reader in others):
            return Cause.DEPENDENCY("the graph also needs one of its intermediate values")
        return editing.crossed_boundary(site)


def _writes_before(found: Attention) -> tuple[CacheWrite, ...]:
    """Of the queries' own tokens, to the same positions of both caches."""
    keys, values = map(CacheWrite.ending_at, (found.keys, found.values))
    if not keys or not values or keys.updated is values.updated or keys.position_step != values.position_step:
        return ()
    are_own = all(equal(value(each.new).shape[2], value(found.q).shape[2]) for each in (keys, values))
    return (keys, values) if are_own and nodes.same_value(keys.positions, values.positions) else ()


def _are_alike(q: PreparedHeads, key: PreparedHeads) -> bool:
    return q.form == key.form and all(same_table(a, b) for (a, _), (b, _) in zip(q.tables, key.tables, strict=True))
