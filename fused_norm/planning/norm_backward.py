"""A norm's backward as one op, put in before the graph is partitioned, so that only x and its statistics are saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm import compat
from fused_norm.kernels.rows.backward_config import MOST_COPIES, MOST_SUMMANDS, exceeded_backward_limit
from fused_norm.kernels.units import DTYPES
from fused_norm.ops.definition import from_nodes, without_defaults
from fused_norm.ops.norm_backward import DXS, NormBackwardCall, norm_backward
from fused_norm.ops.shapes import hint, is_row_major, same_shape, symbols
from fused_norm.patterns import nodes
from fused_norm.patterns.gradient import Gradients, is_backward, recognise_gradients
from fused_norm.patterns.moment import match_moment
from fused_norm.patterns.nodes import (
    aten,
    is_cast,
    is_op,
    is_tensor,
    is_view,
    is_widening,
    operand,
    readers,
    sole_reader,
    strip,
    value,
)
from fused_norm.patterns.norm import Norm, norms_among_factors
from fused_norm.planning import editing
from fused_norm.planning.rule import DYNAMIC_WIDTH, Context, Rule
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class NormBackward(Rule):
    switches: ClassVar[tuple[str, ...]] = ("backward",)

    context: Context
    norm: Norm
    gradients: Gradients

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        moment = match_moment(operand(norm.root))
        if moment is None or not norm.rstds or (norm.centered and not norm.means):
            return
        if gradients := recognise_gradients(norm, moment):
            yield cls(context, norm, _with_residual(gradients))

    def check(self) -> str | None:
        chip = self.context.target.chip
        return (
            self._check_operands()
            or self._check_cycle()
            or Cause.KERNEL_LIMIT.of(exceeded_backward_limit(self._call.plan().spec, chip))
            or editing.crossed_boundary(self._site)
        )

    def gain(self) -> float | str:
        return self._check_profit() or 0.0

    def rewrite(self) -> set[str]:
        for size in value(self.norm.input).shape[-self.norm.dims :]:
            guard_int(size)
        dx, site = self.gradients.dx, self._site
        options = self._options | without_defaults(NormBackwardCall, {"config": self._config})
        with dx.graph.inserting_before(dx):
            outputs = editing.call_ours(norm_backward, NormBackwardCall, self._operands, options, like=dx)
            for name, old_nodes in self._replaced.items():
                editing.substitute(old_nodes, outputs[name], reshapes=name not in DXS)
        editing.erase_unused(site)
        return {"backward"}

    @cached_property
    def _dys(self) -> list[Node]:
        """Its summands, which Inductor would otherwise add up in a kernel of its own."""
        summands = [self.gradients.dy]
        while len(summands) < MOST_SUMMANDS and (add := next(filter(self._is_own_sum, summands), None)):
            summands.remove(add)
            summands += (strip(arg, is_widening) for arg in add.args)
        return summands

    def _is_own_sum(self, node: Node) -> bool:
        if not _adds_alike(node):
            return False
        if node is not self.gradients.dy:
            return sole_reader(node) is not None
        computed = self._computed_from([node])
        return all(reader in computed for reader in readers(node))

    @cached_property
    def _replaced(self) -> dict[str, list[Node]]:
        """For each of the op's outputs, the nodes whose readers will read it instead."""
        by_dtype: dict[Any, list[Node]] = {}
        for node in _stored_forms(self.gradients.dx):
            by_dtype.setdefault(value(node).dtype, []).append(node)
        copies = list(by_dtype.values()) if len(by_dtype) <= MOST_COPIES else [[self.gradients.dx]]
        totals = {"dweight": self.gradients.dweights, "dbias": self.gradients.dbiases}
        return dict(zip(DXS, copies, strict=False)) | {
            name: [_finished(sums[0])] for name, sums in totals.items() if sums
        }

    def _computed_from(self, dys: list[Node]) -> dict[Node, None]:
        inputs = {*dys, self.gradients.dresidual}
        ends = (node for each in self._replaced.values() for node in each)
        return nodes.ancestors(ends, lambda node: node in inputs or not is_backward(node) or not nodes.holds_data(node))

    @cached_property
    def _site(self) -> dict[Node, None]:
        return self._computed_from(self._dys)

    @property
    def _operands(self) -> tuple[Any, ...]:
        norm, gradients = self.norm, self.gradients
        mean = norm.means[0] if norm.centered else None
        x, weight = (each and self._as_read(each) for each in (norm.input, gradients.weight))
        return x, norm.rstds[0], mean, weight, gradients.dresidual, self._dys

    def _as_read(self, node: Node) -> Node:
        """After the narrowing cast through which the norm reads it: that copy is what autograd saved."""
        forward = nodes.ancestors(self.norm.outputs, lambda each: each is self.norm.input or not nodes.holds_data(each))
        inside = [
            reader for reader in readers(node) if reader in forward or not self._site.keys().isdisjoint(reader.users)
        ]
        is_narrowed = len(inside) == 1 and is_cast(inside[0]) and value(inside[0]).itemsize < value(node).itemsize
        return inside[0] if is_narrowed else node

    @cached_property
    def _options(self) -> dict[str, Any]:
        target = self.context.target
        options = {"chip": target.chip.name, "multiprocessors": target.multiprocessors, "dims": self.norm.dims}
        options |= {f"{name}_dtype": value(old_nodes[0]).dtype for name, old_nodes in self._replaced.items()}
        return without_defaults(NormBackwardCall, options | {"weight_offset": self.gradients.weight_offset})

    @cached_property
    def _call(self) -> NormBackwardCall:
        return from_nodes(NormBackwardCall, self._operands, self._options)

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.context.launch_config(norm_backward, self._call, self._site)

    def build(self) -> str | None:
        if isinstance(self._config, str):
            return self._config
        return self.context.build_problem(self._call._replace(config=self._config).kernels(self.context.target.chip))

    def _check_cycle(self) -> str | None:
        found = self.gradients
        if found.dresidual and editing.depends_on([found.dresidual], [*found.dweights, *found.dbiases]):
            return Cause.DEPENDENCY("its weight or bias is computed from its input")
        return None

    def _check_operands(self) -> str | None:
        call = self._call
        tensors = [each for each in (*call[:5], *call.dys, value(self.gradients.dx)) if each is not None]
        if any(each.dtype not in DTYPES for each in tensors):
            return Cause.DTYPE("the kernels take float16, bfloat16 and float32")
        width = math.prod(call.x.shape[-call.dims :])
        if not hint(width) or symbols(width) & self.context.dynamic_symbols:
            return DYNAMIC_WIDTH
        sources = (strip(node, lambda each: is_cast(each) or is_view(each)) for node in self._operands[:4] if node)
        if any(compat.mutates(user.target) and operand(user) is source for source in sources for user in source.users):
            return Cause.BOUNDARY("its input or weight is overwritten after the norm")
        if not all(map(is_row_major, tensors)):
            return Cause.LAYOUT("its input or a gradient is not contiguous")
        return None

    def _check_profit(self) -> str | None:
        traffic = self.context.traffic
        rows = [node for node in (*self._dys, self.gradients.dresidual) if node]
        vectors = [self.gradients.weight] if self.gradients.weight else []
        dxs = [node for name in DXS for node in self._replaced.get(name, ())]
        totals = [node for node in self._site if not same_shape(value(node).shape, value(dxs[0]).shape)]
        following = self._branch_backward()
        reason = traffic.lost_fusion(self._site | following, rows, vectors, dxs, cheap={*totals, *following})
        return reason and f"not faster: {reason}"

    def _branch_backward(self) -> dict[Node, None]:
        """That of a norm whose result was added to our input. It reads dx, and will be a kernel of ours too."""
        summands = self.norm.input.all_input_nodes if _adds_alike(self.norm.input) else []
        norms = (norm for each in summands for norm in norms_among_factors(each) if norm.kind != "l2_norm")
        return {node: None for norm in norms for plan in self.plans(norm, self.context) for node in plan._site}


def _adds_alike(node: Any) -> bool:
    if not is_op(node, aten.add.Tensor) or node.kwargs or not all(map(is_tensor, node.args)):
        return False
    return all(same_shape(value(arg).shape, value(node).shape) for arg in node.all_input_nodes)


def _with_residual(gradients: Gradients) -> Gradients:
    """Takes in the add of the gradient that the norm's input gets from elsewhere."""
    node = gradients.dx
    while is_cast(following := sole_reader(node)):
        node = following
    if gradients.dresidual or following is None or not _adds_alike(following) or len(following.all_input_nodes) != 2:
        return gradients
    (other,) = (arg for arg in following.all_input_nodes if arg is not node)
    if editing.depends_on([other], [*gradients.dweights, *gradients.dbiases]):
        return gradients
    return replace(gradients, dx=following, dresidual=strip(other, is_widening))


def _stored_forms(node: Node) -> list[Node]:
    """The node and its casts, where more than a cast reads them."""
    casts = [reader for reader in readers(node) if is_cast(reader)]
    own = [node] if len(casts) < len(readers(node)) or not casts else []
    return [*own, *(each for cast in casts for each in _stored_forms(cast))]


def _finished(total: Node) -> Node:
    """After the reshapes and casts that make it a parameter's gradient."""
    reader = sole_reader(total)
    return _finished(reader) if is_cast(reader) or is_op(reader, *nodes.RESHAPE_LIKE) else total
