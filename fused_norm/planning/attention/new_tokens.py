"""What a kernel takes over between the projections and attention: norms, RoPE, and the write to the cache."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.heads.config import RopeSpec, exceeded_rope_limit
from fused_norm.kernels.units import DTYPES, FULL_ALIGNMENT
from fused_norm.ops.shapes import equal, hint, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.kv_cache import CacheWrite
from fused_norm.patterns.nodes import aten, is_op, operand, value
from fused_norm.planning import editing
from fused_norm.planning.attention.heads import PreparedHeads
from fused_norm.planning.heads import is_in_vectors, same_table, table_as_read
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context, take_along
from fused_norm.reasons import Cause

Read = Callable[[Node], Any]  # gives the node itself, or its fake tensor


@dataclass(frozen=True)
class NewTokens:
    heads: tuple[PreparedHeads, ...]  # the queries, and perhaps the keys
    writes: tuple[CacheWrite, ...] = ()  # of the keys and of the values

    @classmethod
    def widest_first(cls, q: Node, keys: Node, writes: tuple[CacheWrite, ...] = ()) -> Iterator[Self]:
        """The ways that treat queries and keys alike."""
        ways = zip(PreparedHeads.ways_to(q), PreparedHeads.ways_to(writes[0].new if writes else keys), strict=False)
        for query, key in reversed(list(ways)):
            tables = zip(query.tables, key.tables, strict=True)
            if query.form == key.form and all(same_table(a, b) for (a, _), (b, _) in tables):
                yield cls((query, key), writes)

    @staticmethod
    def writes_before(q: Node, keys: Node, values: Node) -> tuple[CacheWrite, ...]:
        """Of the queries' own tokens, to the same positions of both caches."""
        first, second = map(CacheWrite.ending_at, (keys, values))
        if not first or not second or keys is values or first.position_step != second.position_step:
            return ()
        are_own = all(equal(value(each.new).shape[2], value(q).shape[2]) for each in (first, second))
        return (first, second) if are_own and nodes.same_value(first.positions, second.positions) else ()

    @property
    def absorbed(self) -> set[str]:
        return {*["rope"] * bool(self.heads[0].rotated), *["cache"] * bool(self.writes)}

    @property
    def streamed(self) -> list[Node]:
        """The heads and the caches that it reads."""
        values = (write.new for write in self.writes[1:])
        return [*(each.x for each in self.heads), *values, *(write.cache for write in self.writes)]

    @property
    def weights(self) -> list[Node]:
        return [each.norm.weight for each in self.heads if each.norm and each.norm.weight]

    @property
    def inputs(self) -> list[Node]:
        tables = (table for each in self.heads for table, _ in each.tables)
        others = *(write.positions for write in self.writes), self.options.get("eps_factor")
        return [*self.streamed, *tables, *self.weights, *filter(None, others)]

    @property
    def options(self) -> dict[str, Any]:
        """Both ops have them by these names."""
        rotated, norm = self.heads[0].rotated, self.heads[0].norm
        options = {"normalises": bool(norm), "eps": 0.0, "position_step": sum(w.position_step for w in self.writes[:1])}
        if rotated:
            options |= {"rotated": rotated.rotation.columns, "interleaved": rotated.rotation.interleaved}
        if norm:
            options |= {"eps": norm.eps.number, "eps_factor": norm.eps.factor}  # type: ignore[dict-item]
            options |= {"eps_is_floor": norm.eps_is_floor, "weight_offset": norm.weight_offset}
        return options

    def arranged(self, read: Read, order: Sequence[int] = range(4)) -> list[Any]:
        """The queries, and any keys and values. `order` lists some of sequences, heads, tokens and columns."""
        sources = [*self.heads, *(PreparedHeads(write.new) for write in self.writes[1:])]
        return [editing.arranged(read(each.x), [each.axes[dim] for dim in order]) for each in sources]

    def tables(self, read: Read) -> list[Any]:
        return [editing.arranged(read(table), axes) for table, axes in self.heads[0].tables]

    def positions(self, read: Read) -> Any:
        positions = self.writes[0].positions if self.writes else None
        return positions and editing.arranged(read(positions), [0] if value(positions).ndim else [None])

    def check(self, context: Context, sizes: Sequence[Any]) -> str | None:
        """`sizes` are the others that the kernel is built for."""
        if any(hint(size) is None or symbols(size) & context.dynamic_symbols for size in (*sizes, *self._sizes)):
            return DYNAMIC_WIDTH
        if context.cuda_graphs and self.options.get("eps_factor"):
            return Cause.DYNAMIC_FLOAT(f"its norms' eps is {FROZEN_FLOAT}")
        if len({value(table).dtype for table, _ in self.heads[0].tables}) > 1:
            return Cause.DTYPE("RoPE's tables have different dtypes")
        if len(dtypes := {value(each).dtype for each in self.streamed}) > 1 or not dtypes <= set(DTYPES):
            return Cause.DTYPE("its queries, keys and values are not all in one of float16, bfloat16 and float32")
        return None

    def check_layout(self, spec: RopeSpec) -> str | None:
        if reason := exceeded_rope_limit(spec):
            return Cause.KERNEL_LIMIT(reason)
        vectors = [*(table_as_read(table) for table, _ in self.heads[0].tables), *map(value, self.weights)]
        is_aligned = all(is_in_vectors(value(each), FULL_ALIGNMENT) for each in self.streamed)
        if not is_aligned or not all(is_in_vectors(each, spec.vector) for each in vectors):
            return Cause.LAYOUT("its heads, its norms' weights or RoPE's tables are not contiguous and aligned")
        return None

    def check_site(self, site: Collection[Node], inputs: Sequence[Node], stored: Collection[Node]) -> str | None:
        """That nothing but what the kernel has `stored` is needed after it."""
        updated = [write.updated for write in self.writes]
        if editing.depends_on(inputs, [*updated, *stored]):
            return Cause.DEPENDENCY("one of its operands is computed from one of its results")
        steps = set(self.streamed)
        for node in sorted(site):
            if not steps.isdisjoint(node.all_input_nodes):
                steps.add(node)
        inner = steps - {*self.streamed, *stored}
        others = (reader for step in inner for reader in nodes.readers(step) if reader not in site)
        if not all(is_op(reader, aten.copy_.default) and operand(reader, 1) in updated for reader in others):
            return Cause.DEPENDENCY("the graph also needs one of its intermediate values")
        return editing.crossed_boundary(site)

    def specialize(self, sizes: Sequence[Any]) -> None:
        for size in (*sizes, *self._sizes):
            guard_int(size)

    def take_over(self, outputs: dict[str, Node], absorbed: set[str]) -> None:
        for name, write in zip(("keys", "values"), self.writes, strict=False):
            editing.substitute([write.updated], outputs[name])
        for norm in (each.norm for each in self.heads if each.norm):
            take_along(norm, absorbed)

    @property
    def _sizes(self) -> list[Any]:
        rotations = (size for each in self.heads if each.rotated for size in each.rotated.sizes)
        return [value(self.heads[0].x).shape[-1], *rotations]
