"""norm(x * gate(z)) and norm(x) * gate(z), over a whole row or over each of its groups, as in Mamba2 and Qwen3-Next."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.ops.shapes import equal, hint, same_shape, symbols
from fused_norm.patterns import editing
from fused_norm.patterns.activation import Activation, activation_through, is_gate
from fused_norm.patterns.moment import Moment
from fused_norm.patterns.nodes import MUL, RESHAPE, aten, is_op, is_pointwise, operand, sole_reader, strip, value
from fused_norm.patterns.norm import Norm, with_affine
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import Context

_FURTHEST_GATE = 8  # nodes from the product


@dataclass(frozen=True)
class GatedNorm(RowFusion):
    switches: ClassVar[tuple[str, ...]] = ("gated_norm",)

    gate: str | None = None  # the activation of the residual
    gate_is_late: bool = False
    grouped: Node | None = None  # the view of the input as groups

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        if norm.dims != 1 or len(norm.outputs) != 1:
            return None
        whole = _over_whole_rows(norm)
        match = cls(context, whole, whole.input, grouped=norm.input) if whole else cls(context, norm, norm.input)
        # One group is an ordinary norm, which may take in an add.
        ungated = match if whole and not equal(value(norm.input).shape[-2], 1) else None
        norm = match.norm
        if context.batch_invariant:  # a batch of one would hide that a gate is broadcast
            return ungated
        if before := _gating(norm.input):
            z, activation = before
            return replace(match, x=activation.factor, residual=z, gate=activation.name)  # type: ignore[arg-type]
        if len(norm.outputs) == 1 and (after := _gating(sole_reader(norm.outputs[0]))):
            z, activation = after
            if activation.factor is strip(norm.outputs[0]):
                gated = replace(norm, outputs=(activation.output,))
                return replace(match, norm=gated, residual=z, gate=activation.name, gate_is_late=True)
        return ungated

    def check_guards(self) -> str | None:
        varying = self.context.dynamic_symbols | self.context.changing_symbols
        if any(hint(size) is None or symbols(size) & varying for size in self._group_sizes):
            return "its groups vary between calls, and a kernel is built for one number and size of them"
        return super().check_guards()

    def specialize(self) -> None:
        super().specialize()
        for size in self._group_sizes:
            guard_int(size)

    def substitute(self, name: str, result: Node) -> None:
        is_per_group = self.grouped and name != "y"
        super().substitute(name, editing.call(aten.unsqueeze.default, result, -1) if is_per_group else result)

    @property
    def absorbed(self) -> set[str]:
        return {"activation"} if self.gate else set()

    @property
    def late_inputs(self) -> list[Node]:
        return [node for node in (*super().late_inputs, self.residual) if node]

    def all_options(self) -> dict[str, Any]:
        groups = hint(self._group_sizes[0]) if self.grouped else 1
        return super().all_options() | {"gate": self.gate, "residual_is_late": self.gate_is_late, "groups": groups}

    @property
    def _group_sizes(self) -> tuple[Any, ...]:
        return value(self.grouped).shape[-2:] if self.grouped else ()


def _over_whole_rows(norm: Norm) -> Norm | None:
    """For a norm of each group of a row: from before the row is split until after it is joined, with its weight."""
    grouped = norm.input
    if not is_op(grouped, *RESHAPE) or value(grouped).ndim != value(row := operand(grouped)).ndim + 1:
        return None
    shape, rank = value(row).shape, value(row).ndim
    if not rank or not same_shape(value(grouped).shape[:-2], shape[:-1]):
        return None
    if (norm.weight or norm.bias) and not equal(value(grouped).shape[-2], 1):
        return None  # the groups share them, like heads
    norm = with_affine(norm, Moment(grouped, (rank - 1, rank), 1.0))
    joined = sole_reader(norm.outputs[0]) if len(norm.outputs) == 1 else None
    if not is_op(joined, *RESHAPE) or not same_shape(value(joined).shape, shape):
        return None
    return with_affine(replace(norm, input=strip(row), outputs=(joined,)), Moment(row, (rank - 1,), 1.0))


def _gating(product: Node | None) -> tuple[Node, Activation] | None:
    """`z` and the activation, where `product` is `activation(z) * factor`."""
    if not is_op(product, *MUL):
        return None
    pending = [product]
    for _ in range(_FURTHEST_GATE):
        pending = list(dict.fromkeys(each for node in pending if is_pointwise(node) for each in node.all_input_nodes))
        for gate in filter(is_gate, pending):
            found = activation_through(gate)
            if found and found[1].factor and strip(found[1].output) is product:
                return found
    return None
