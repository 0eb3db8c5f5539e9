"""h = scale * (a @ weight + bias) + residual; then its norm, or only its statistic: the add joins the GEMM."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch.fx import Node

from fused_norm.kernels.gemm.config import VECTOR
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.gemm_norm import GemmNormCall, gemm_norm
from fused_norm.ops.gemm_routes import ANY_ROUTES, Routes, to_numbers
from fused_norm.ops.shapes import row_stride
from fused_norm.patterns.nodes import (
    ADD,
    aten,
    is_cast,
    is_op,
    keeps_rows,
    operand,
    path,
    readers,
    readers_through_views,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.scalars import Scalar
from fused_norm.patterns.sums import Sum
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.costs import Choice, Stage, not_faster
from fused_norm.planning.linear import Linear, leading_sizes
from fused_norm.planning.region import Region
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.row_profit import lost_fusion, lost_time
from fused_norm.planning.rule import Context, Rule


@dataclass(frozen=True)
class GemmNorm(Rule):
    has_gemm: ClassVar[bool] = True

    context: Context
    norm: Norm
    total: Sum | None
    linear: Linear
    deferred: bool = False  # leaves rstd to the GEMMs that follow
    next_paddings: tuple[Node, ...] = ()  # of y, which those GEMMs absorb

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        if norm.dims != 1:
            return None
        totals: list[Sum | None] = [None]
        if total := Sum.before(norm):
            totals.append(total)
            if total.scale == Scalar(1.0):
                totals.append(total._replace(x=total.residual, residual=total.x))
        linears = (Linear.ending_at(strip(each.x if each else norm.input, keeps_rows)) for each in totals)
        matches = [cls(context, norm, each, linear) for each, linear in zip(totals, linears, strict=True) if linear]
        return min(matches, key=lambda match: match._product_escapes(), default=None)

    @property
    def switches(self) -> tuple[str, ...]:
        return "gemm_norm", "add_norm" if self.total else "plain_norm"

    def check(self) -> str | None:
        if reason := self.check_site():
            return reason
        if self.context.traffic and self.choice.gain <= 0:
            return not_faster(self.row_count)
        return self.check_build(self.choice.routes[0])

    def rewrite(self) -> set[str]:
        self.insert(self.choice.routes[0])
        return self.absorbed

    @cached_property
    def rows(self) -> RowFusion:
        """What runs after cuBLAS, where our GEMM would lose."""
        inputs = [self.total.x, self.total.residual] if self.total else [self.norm.input]
        return RowFusion(self.context, Region(self.norm, self.context.stages, inputs))

    @property
    def absorbed(self) -> set[str]:
        return {"gemm", "add"} if self.total else {"gemm"}

    @property
    def row_count(self) -> Any:
        return value(self.linear.a).shape[0]

    @property
    def can_read_back(self) -> bool:
        """Whether h is stored as wide as the norm reads it."""
        return self._stored_dtype in (None, self._sum_dtype)

    def check_site(self) -> str | None:
        """All but the GEMM's own cost and its build."""
        return (
            self.linear.check(self.context)
            or self.rows.check_guards()
            or self._check_operands()
            or editing.crossed_boundary(self._nodes)
            or self._check_checkpoints()
            or self._check_neighbours()
        )

    def check_build(self, routes: Routes) -> str | None:
        kernels = self.call(routes).plan().kernels(self.context.target.chip)
        return self.context.build_problem([*kernels, *self.rows.kernels_to_recompute(self._nodes)])

    @cached_property
    def choice(self) -> Choice:
        return self.context.choose([self.stage], self.row_count)

    @cached_property
    def stage(self) -> Stage:
        call = self.call()

        def row_bytes(*dtypes: Any) -> int:
            return call.width * sum(dtype.itemsize for dtype in dtypes if dtype)

        stock_pass = row_bytes(value(self._x).dtype, call.spec().residual, self._stored_dtype, call.y_dtype)
        own_pass = (
            4 * (call.partial_counts[0] + 1) * call.reduces
            if call.spec().sums_squares
            else row_bytes(call.h_dtype, call.y_dtype)
        )
        return Stage(call.spec(), (call.width,), stock_pass, own_pass, replaced=set(self._nodes))

    def call(self, routes: Routes = ANY_ROUTES) -> GemmNormCall:
        return from_nodes(GemmNormCall, self._operands, self._options(routes))

    def insert(self, routes: Routes) -> dict[str, Node]:
        """Rewrites the site, and returns the op's outputs."""
        self.linear.specialize()
        self.rows.specialize()
        norm, own_leading = self.norm, leading_sizes(self._steps[-1])
        is_reshaped = self.total and keeps_rows(norm.input)
        leading: dict[str, Any] = dict.fromkeys(
            self._replaced, operand(norm.input, 1)[:-1] if is_reshaped else own_leading
        )
        leading["h"] = own_leading if self.total else leading_sizes(self.linear.result)
        last = norm.results[0]
        with last.graph.inserting_before(last):
            outputs = editing.call_ours(
                gemm_norm, GemmNormCall, self._operands, self._options(routes), last, self._nodes
            )
            if again := self.rows.recomputed_from(outputs["h"], self._nodes) if self._is_read_back else ():
                names = (name for name in ("y", "rstd", "mean") if name in outputs)
                outputs |= checkpoints.repeating(outputs, dict(zip(names, again, strict=True)))
            for name, old_nodes in self._replaced.items():
                if old_nodes:
                    editing.substitute(old_nodes, self._shaped(outputs[name], leading[name], like=old_nodes[0]))
        editing.erase_unused(self._nodes)
        return outputs

    def _shaped(self, matrix: Node, leading: list[Any] | None, like: Node) -> Node:
        shaped = editing.unflatten_rows(matrix, leading)
        return editing.call(aten.squeeze.dim, shaped, -1) if value(like).ndim < value(shaped).ndim else shaped

    @property
    def _x(self) -> Node:
        return self.total.x if self.total else self.norm.input

    @cached_property
    def _steps(self) -> list[Node]:
        """From the product to x."""
        return [*self.linear.steps, *path(self.linear.result, self._x)]

    @cached_property
    def _nodes(self) -> list[Node]:
        return [*self.linear.nodes, *self._steps, *self.rows.region.site]

    def _product_escapes(self) -> bool:
        """With an add, the product itself is never stored."""
        if not (total := self.total):
            return False
        members = self.rows.region.members

        def only_feeds_sum(node: Node) -> bool:
            if is_op(node, total.add.target) and node in members:
                return True
            inside = node is not total.residual and (node in members or node in self._steps)
            return inside and all(map(only_feeds_sum, readers(node)))

        return not only_feeds_sum(self.linear.result)

    @cached_property
    def _replaced(self) -> dict[str, list[Node]]:
        """For each of the op's outputs, the nodes whose readers will read it instead."""
        region = self.rows.region
        statistics = {
            name: [node for node, (own, _) in region.statistics.items() if own == name] for name in ("rstd", "mean")
        }
        return {"y": list(self.norm.outputs), "h": self._stream, **statistics}

    @cached_property
    def _stream(self) -> list[Node]:
        region = self.rows.region
        if self.total:
            return [node for node in region.results if node in region.leading]

        def is_needed(node: Node) -> bool:
            return any(is_needed(each) if is_cast(each) else each not in region.site for each in readers(node))

        views = self._steps[len(self.linear.steps) - 1 :]
        is_shared = any(len(readers(view)) > 1 for view in views[:-1])
        return [self.linear.result] if is_shared or is_needed(self._x) else []

    @property
    def _sum_dtype(self) -> Any:
        return value(self.total.add if self.total else self._x).dtype

    @property
    def _stored_dtype(self) -> torch.dtype | None:
        """In which the row kernel would store the sum. For several, Inductor casts from the widest."""
        if self.rows.source.stored_sum:
            return self._sum_dtype
        dtypes = {value(node).dtype for node in self._stream if self.total}
        return torch.float32 if len(dtypes) > 1 else next(iter(dtypes), None)

    @property
    def _is_read_back(self) -> bool:
        return bool(self.norm.outputs) and not self.deferred

    @cached_property
    def _h_dtype(self) -> torch.dtype | None:
        if self._stored_dtype or self._stream:
            return self._stored_dtype or self._sum_dtype
        if not self._is_read_back:
            return None
        # A stream is at its largest where it ends. Inductor never rounds that sum, and the error would go straight out.
        following = (reader for y in self.norm.outputs for reader in readers_through_views(y))
        ends_the_stream = self.total and not any(is_op(reader, *ADD) for reader in following)
        return torch.float32 if ends_the_stream else self._sum_dtype

    def _check_operands(self) -> str | None:
        norm, total = self.norm, self.total
        if total and total.is_broadcast:
            return "our GEMM takes no add of which one side is broadcast"
        if self._product_escapes():
            return "the graph also needs its GEMM's output from before the add"
        if self.context.batch_invariant and (self.deferred or not norm.outputs):
            return "under batch_invariant, its squares are not summed in a GEMM, whose tiles depend on the row count"
        if total and row_stride(value(total.residual), range(value(total.residual).ndim - 1)) is None:
            return "the rows of its residual are not evenly spaced in memory"
        if self.rows.spec.alignment < VECTOR:
            return "its residual, weight or bias is not aligned to 16 bytes"
        if self._is_read_back and not self.can_read_back:
            return "the sum is normalised in a wider dtype than it is stored in"
        if editing.depends_on(filter(None, (norm.weight, norm.bias, norm.eps.factor)), self._steps):
            return "its weight, bias or eps is computed from its GEMM's output"
        return None

    def _check_neighbours(self) -> str | None:
        if lost_fusion(self.rows, self._steps, self.next_paddings):
            return "not faster: our GEMM's epilogue lacks a step that shares the norm's kernel"
        return (reason := lost_time(self.rows)) and f"not faster: {reason}"

    def _check_checkpoints(self) -> str | None:
        """The stored sum can be saved in place of a value before it, as long as that takes no more memory."""
        is_no_wider = self._sum_dtype.itemsize <= value(self.linear.result).itemsize
        if self._is_read_back and (is_no_wider or checkpoints.crossed(self.rows.region.site)):
            return None
        return checkpoints.crossed(self._nodes)

    @property
    def _operands(self) -> tuple[Node | None, ...]:
        linear, residual = self.linear, self.total and self.total.residual
        return linear.a, linear.weight, linear.bias, residual or None, self.norm.weight, self.norm.bias

    def _options(self, routes: Routes) -> dict[str, Any]:
        norm, (alpha, beta), scale = (
            self.norm,
            self.linear.coefficients,
            self.total.scale if self.total else Scalar(1.0),
        )
        options = {
            "y_dtype": value(norm.outputs[0]).dtype if norm.outputs else None,
            "eps": norm.eps.number,
            "h_dtype": self._h_dtype,
            "centered": norm.centered,
            "eps_is_floor": norm.eps_is_floor,
            "moment_scale": norm.moment_scale,
            "x_scale": scale.number,
            "weight_offset": norm.weight_offset,
            "save_rstd": bool(self._replaced["rstd"]),
            "save_mean": bool(self._replaced["mean"]),
            "eps_factor": norm.eps.factor,
            "x_scale_factor": scale.factor,
            "rounds_sum": self.rows.source.stored_sum is not None,
            "routes": to_numbers(routes),
            "deferred": self.deferred,
            "alpha": alpha,
            "beta": beta,
        }
        return without_defaults(GemmNormCall, options)
