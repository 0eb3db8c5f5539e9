"""h = scale * (a @ weight + bias) + residual; then its norm, or only its statistic: the add joins the GEMM."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch.fx import Node

from fused_norm.kernels.gemm_config import VECTOR
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.gemm_norm import GemmNormCall, gemm_norm
from fused_norm.ops.gemm_routes import ANY_ROUTES, Routes, to_numbers
from fused_norm.patterns import checkpoints, editing
from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.costs import Choice, Stage, not_faster
from fused_norm.patterns.linear import Linear, leading_sizes
from fused_norm.patterns.nodes import aten, keeps_rows, operand, path, readers, strip, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.plain_norm import PlainNorm
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.row_profit import check_profit
from fused_norm.patterns.rule import Context, Rule
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class GemmNorm(Rule):
    has_gemm: ClassVar[bool] = True

    rows: RowFusion  # what runs after cuBLAS, where our GEMM would lose
    linear: Linear
    deferred: bool = False  # leaves rstd to the GEMMs that follow
    next_paddings: tuple[Node, ...] = ()  # of y, which those GEMMs absorb

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        if norm.dims != 1:
            return None
        candidates: list[RowFusion] = [PlainNorm.match(norm, context)]
        if (added := AddNorm.match(norm, context)) and added.residual:
            candidates.append(added)
            if added.x_scale == Scalar(1.0):
                candidates.append(replace(added, x=added.residual, residual=added.x))
        matches = [cls(rows, linear) for rows in candidates if (linear := Linear.ending_at(strip(rows.x, keeps_rows)))]
        return min(matches, key=lambda match: match._product_escapes(), default=None)

    @property
    def switches(self) -> tuple[str, ...]:
        return "gemm_norm", *self.rows.switches

    def check(self) -> str | None:
        if reason := self.check_site():
            return reason
        if self.context.traffic and self.choice.gain <= 0:
            return not_faster(self.row_count)
        return self.check_build(self.choice.routes[0])

    def rewrite(self) -> set[str]:
        self.insert(self.choice.routes[0])
        return self.absorbed

    @property
    def context(self) -> Context:
        return self.rows.context

    @property
    def absorbed(self) -> set[str]:
        return {"gemm", "add"} if self.rows.residual else {"gemm"}

    @property
    def row_count(self) -> Any:
        return value(self.linear.a).shape[0]

    @property
    def can_read_back(self) -> bool:
        """Whether h is stored as wide as the norm reads it."""
        return self.rows.call.h_dtype in (None, self._sum_dtype)

    def check_site(self) -> str | None:
        """All but the GEMM's own cost and its build."""
        return (
            self.linear.check(self.context)
            or self.rows.check_guards()
            or self._check_operands()
            or editing.crossed_boundary(self._nodes)
            or self._check_checkpoints()
            or check_profit(self.rows, self._steps, self.next_paddings)
        )

    def check_build(self, routes: Routes) -> str | None:
        return self.context.build_problem(self.call(routes).plan().kernels(self.context.target.chip))

    @cached_property
    def choice(self) -> Choice:
        return self.context.choose([self.stage], self.row_count)

    @cached_property
    def stage(self) -> Stage:
        call, row_spec = self.call(), self.rows.spec

        def row_bytes(*dtypes: Any) -> int:
            return call.width * sum(dtype.itemsize for dtype in dtypes if dtype)

        stock_pass = row_bytes(row_spec.x, row_spec.residual, row_spec.h, row_spec.y)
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
        rows = self.rows
        self.linear.specialize()
        rows.specialize()
        replaced = rows.replaced | {"h": self._stream}
        own_leading = leading_sizes(self._steps[-1])
        norm_leading = operand(rows.reshape, 1)[:-1] if rows.reshape else own_leading
        leading: dict[str, Any] = dict.fromkeys(replaced, norm_leading)
        leading["h"] = own_leading if rows.residual else leading_sizes(self.linear.result)
        last = rows.norm.results[0]
        with last.graph.inserting_before(last):
            options = self._options(routes)
            outputs = editing.call_ours(gemm_norm, GemmNormCall, self._operands, options, last, self._nodes)
            outputs = rows.recomputable(outputs, self._nodes)
            for name, old_nodes in replaced.items():
                if old_nodes:
                    editing.substitute(old_nodes, self._shaped(outputs[name], leading[name], like=old_nodes[0]))
        editing.erase_unused(self._nodes)
        return outputs

    def _shaped(self, matrix: Node, leading: list[Any] | None, like: Node) -> Node:
        shaped = editing.unflatten_rows(matrix, leading)
        return editing.call(aten.squeeze.dim, shaped, -1) if value(like).ndim < value(shaped).ndim else shaped

    @cached_property
    def _steps(self) -> list[Node]:
        """From the product to the row fusion's x."""
        return [*self.linear.steps, *path(self.linear.result, self.rows.x)]

    @cached_property
    def _nodes(self) -> list[Node]:
        return [*self.linear.nodes, *self._steps, *self.rows.site, *self._stream]

    def _product_escapes(self) -> bool:
        """With an add, the product itself is never stored."""
        rows = self.rows

        def only_feeds_sum(node: Node) -> bool:
            inside = node is not rows.residual and (node in rows.site or node in self._steps)
            return node in rows.sums or (inside and all(map(only_feeds_sum, readers(node))))

        return bool(rows.sums) and not only_feeds_sum(self.linear.result)

    @cached_property
    def _stream(self) -> list[Node]:
        """The nodes that h replaces."""
        if self.rows.residual:
            return self.rows.replaced["h"]
        views = self._steps[len(self.linear.steps) - 1 :]
        is_shared = any(len(readers(view)) > 1 for view in views[:-1])
        return [self.linear.result] if is_shared or self.rows.needed_sums(self.rows.x) else []

    @property
    def _sum_dtype(self) -> Any:
        return value(self.rows.sums[0] if self.rows.sums else self.rows.x).dtype

    def _check_operands(self) -> str | None:
        rows = self.rows
        if self._product_escapes():
            return "the graph also needs its GEMM's output from before the add"
        if self.context.batch_invariant and (self.deferred or not rows.norm.outputs):
            return "under batch_invariant, its squares are not summed in a GEMM, whose tiles depend on the row count"
        if rows.spec.alignment < VECTOR:
            return "its residual, weight or bias is not aligned to 16 bytes"
        if not self.deferred and rows.norm.outputs and not self.can_read_back:
            return "the sum is normalised in a wider dtype than it is stored in"
        if editing.depends_on(rows.late_inputs, self._steps):
            return "its weight, bias or eps is computed from its GEMM's output"
        return None

    def _check_checkpoints(self) -> str | None:
        """The stored sum can be saved in place of a value before it, as long as that takes no more memory."""
        is_no_wider = self._sum_dtype.itemsize <= value(self.linear.result).itemsize
        is_read_back = self.rows.norm.outputs and not self.deferred
        if is_read_back and (is_no_wider or checkpoints.crossed(self.rows.site)):
            return None
        return checkpoints.crossed(self._nodes)

    @property
    def _operands(self) -> tuple[Node | None, ...]:
        linear, rows = self.linear, self.rows
        return linear.a, linear.weight, linear.bias, rows.residual, rows.norm.weight, rows.norm.bias

    def _options(self, routes: Routes) -> dict[str, Any]:
        rows, (alpha, beta) = self.rows, self.linear.coefficients
        is_read_back = bool(rows.norm.outputs) and not self.deferred
        h_dtype = rows.call.h_dtype or (self._sum_dtype if self._stream or is_read_back else None)
        shared = {name: option for name, option in rows.options.items() if name in GemmNormCall._fields}
        options = shared | {
            "h_dtype": h_dtype,
            "routes": to_numbers(routes),
            "deferred": self.deferred,
            "alpha": alpha,
            "beta": beta,
        }
        return without_defaults(GemmNormCall, options)
