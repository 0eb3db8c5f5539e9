"""Any norm -> RoPE, in the row kernel: where a row has several heads, or the RoPE kernel lacks the form."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.rows.config import exceeded_limit
from fused_norm.kernels.units import FULL_ALIGNMENT
from fused_norm.ops.addressing import Address, address_of
from fused_norm.ops.rows import RowsCall, rows
from fused_norm.ops.shapes import equal, hint, is_dense, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import RESHAPE, aten, is_cast, is_op, operand, sole_reader, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.pair_mix import PairMix, pair_mix_after
from fused_norm.planning import editing
from fused_norm.planning.rotary_tables import RotaryTables
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.row_plans import rows_up_to
from fused_norm.planning.row_profit import lost_fusion
from fused_norm.planning.rule import DYNAMIC_WIDTH, Context, Rule
from fused_norm.program import library
from fused_norm.program.ir import Operand
from fused_norm.program.recipe import name_of
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class RotatedRows(Rule):
    rows: RowFusion
    mix: PairMix
    permutation: tuple[int, ...]  # for each dimension of the heads, its place in memory

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        if norm.dims != 1 or len(norm.outputs) != 1 or context.may_be_recomputed or context.batch_invariant:
            return
        for head, permutation in reversed(list(_as_heads(norm.outputs[0]))):
            if mix := pair_mix_after(head):
                yield from (cls(each, mix, permutation) for each in rows_up_to(norm, context))
                return

    @property
    def switches(self) -> tuple[str, ...]:
        return "rope", *(each for each in self.rows.switches if each != "plain_norm")

    def check(self) -> str | None:
        context, source = self.rows.context, self.rows
        if reason := source.check() or self._check_heads():
            return reason
        if any(symbols(size) & (context.dynamic_symbols | context.changing_symbols) for size in self.mix.sizes):
            return DYNAMIC_WIDTH
        if editing.depends_on(self._sources, [*source.region.results, *source.region.statistics]):
            return Cause.DEPENDENCY("RoPE's tables are computed from its input or its statistics")
        own = (each for each in source.call.addresses() if each.rows not in ("none", "each"))
        periods = [each.period for each in (*own, *self._addresses) if each.period is not None]
        if not all(equal(each, periods[0]) for each in periods):
            return Cause.LAYOUT("its operands are broadcast over different dimensions")
        limit = exceeded_limit(self._call.spec(), context.target.chip)
        return Cause.KERNEL_LIMIT.of(limit) or editing.crossed_boundary([*source.region.site, *self._steps])

    def gain(self) -> float | str:
        """Inductor reads the rows once for the norm and again for RoPE."""
        if reason := lost_fusion(self.rows, self._steps, paid_for=self._steps):
            return Cause.NOT_FASTER(f"not faster: {reason}")
        if not self.rows.context.traffic.must_be_stored(self.mix.output):
            return Cause.NOT_FASTER("not faster: Inductor never stores RoPE's result")
        return 0.0

    def build(self) -> str | None:
        if isinstance(self._config, str):
            return self._config
        context = self.rows.context
        return context.build_problem(self._call._replace(config=self._config).kernels(context.target.chip))

    def rewrite(self) -> set[str]:
        source, output, absorbed = self.rows, self.mix.output, {"rope", *self.rows.absorbed}
        source.specialize()
        source.credit_other_norms(source.absorbed)
        for size in self.mix.sizes:
            guard_int(size)
        with output.graph.inserting_before(output):
            inputs = [*source.views_of(source.source.inputs), *self._tables.add_nodes()]
            options = source.options(self._call.program, self._config)  # type: ignore[arg-type]
            outputs = editing.call_ours(rows, RowsCall, (inputs,), options, self._y)
            for name, old_nodes in (source.replaced | {f"out{self._store}": [output]}).items():
                editing.substitute([node for node in old_nodes if node.users], outputs[name], reshapes=True)
        editing.erase_unused([*source.region.site, *self._steps])
        return absorbed

    @property
    def _y(self) -> Node:
        return self.rows.region.anchor.outputs[0]

    @property
    def _sources(self) -> list[Node]:
        return [each.table for each in self.mix.factors]

    @cached_property
    def _steps(self) -> list[Node]:
        return list(nodes.between([self._y, *self._sources], [self.mix.output]))

    @property
    def _store(self) -> int | None:
        """That of the norm's result."""
        return next((number for number, old in enumerate(self.rows.source.replaced) if old == [self._y]), None)

    @cached_property
    def _tables(self) -> RotaryTables:
        dims = tuple(map(self.permutation.index, range(value(self._y).ndim - 1)))
        return RotaryTables(self.mix, hint(value(self.mix.output).shape[-1]), dims, self._y)

    @cached_property
    def _fakes(self) -> list:
        return self._tables.fakes()

    @cached_property
    def _addresses(self) -> list[Address]:
        found = (address_of(each, self.rows.region.shape, self.rows.source.order) for each in self._fakes)
        return list(filter(None, found))

    @cached_property
    def _call(self) -> RowsCall:
        source, head = self.rows, self._tables.width
        period = head if head < source.spec.width else 0
        pairs = zip(self._fakes, self._addresses, strict=True)
        tables = [Operand(name_of(table.dtype), address.rows, column_period=period) for table, address in pairs]
        dtype = name_of(value(self.mix.output).dtype)
        program = library.with_rotation(source.source.program, self._store or 0, tables, self._distance, dtype)
        return source.call._replace(inputs=[*source.call.inputs, *self._fakes], text=program.to_text(), spaced=())

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.rows.context.launch_config(rows, self._call, [*self.rows.region.site, *self._steps])

    @property
    def _distance(self) -> int:
        return 1 if self.mix.interleaved else self.mix.columns // 2

    def _check_heads(self) -> str | None:
        head, distance = self._tables.width, self._distance
        if head % FULL_ALIGNMENT or head % (2 * distance) or distance.bit_count() > 1:
            return Cause.KERNEL_LIMIT(
                f"RoPE pairs columns {distance} apart in heads of {head}, and the row kernel needs a power of two that "
                f"tiles a multiple of {FULL_ALIGNMENT}"
            )
        if self._tables.vary_with_the_head:
            return Cause.KERNEL_LIMIT("RoPE's tables differ between the heads of a row")
        order = list(map(self.permutation.index, range(len(self.permutation))))
        is_in_order = not self.rows.source.is_permuted and same_shape(value(self._y).shape, self.rows.region.shape)
        if not (is_in_order and self._store is not None and is_dense(value(self.mix.output), order)):
            return Cause.LAYOUT("RoPE's result is laid out differently from its input")
        return None


def _as_heads(y: Node) -> Iterator[tuple[Node, tuple[int, ...]]]:
    """Its casts, its rows cut into heads, and those permuted. Each comes with the place of its dimensions in memory."""
    node, permutation = y, tuple(range(value(y).ndim))
    while True:
        yield node, permutation
        reader = sole_reader(node)
        if is_op(reader, aten.permute.default) and operand(reader, 1)[-1] % len(permutation) == len(permutation) - 1:
            permutation = tuple(permutation[dim] for dim in operand(reader, 1))
        elif is_op(reader, *RESHAPE) and nodes.strip(node) is nodes.strip(y) and _cuts_rows(reader):
            permutation = (*permutation, len(permutation))
        elif not is_cast(reader):
            return
        node = reader


def _cuts_rows(view: Node) -> bool:
    return same_shape(value(view).shape[:-2], value(operand(view)).shape[:-1]) and value(view).ndim > 1
