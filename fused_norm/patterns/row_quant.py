"""[add ->] norm -> quantize, and activation -> quantize: the row kernel, ending in a quantizer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm.kernels.recipe import AMAX, TENSOR_AMAX
from fused_norm.ops.row_norm import OUTPUTS, SCALES, row_quant
from fused_norm.ops.shapes import row_order, symbols
from fused_norm.patterns import editing
from fused_norm.patterns.activation import Activation, activation_through
from fused_norm.patterns.add_norm import AddNorm
from fused_norm.patterns.nodes import readers_through_views, value
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.plain_norm import PlainNorm
from fused_norm.patterns.quantizer import Quantizer, find_quantizer
from fused_norm.patterns.row_fusion import RowFusion
from fused_norm.patterns.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, Context
from fused_norm.patterns.scalars import Scalar


@dataclass(frozen=True)
class RowQuant(RowFusion):
    """Adds a quantizer to the rule that follows it among a class's bases."""

    op: ClassVar[Any] = row_quant

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        match = super().match(norm, context)
        return match if match and match._found else None

    @cached_property
    def _found(self) -> Quantizer | str | None:
        return find_quantizer(self.norm.outputs, self.norm.dims)

    @property
    def quantizer(self) -> Quantizer:
        assert isinstance(self._found, Quantizer)
        return self._found

    def check(self) -> str | None:
        return self._found if isinstance(self._found, str) else super().check()

    def check_guards(self) -> str | None:
        quantizer = self.quantizer
        if editing.depends_on(quantizer.inputs, [node for each in self.replaced.values() for node in each]):
            return "its quantizer's scale goes through a step that the kernel lacks"
        if self.context.cuda_graphs and any(leaf[0] == "host" for leaf in quantizer.recipe.leaves()):
            return f"its quantizer has {FROZEN_FLOAT}"
        if any(symbols(size) & self.context.dynamic_symbols for size in quantizer.sizes):
            return DYNAMIC_WIDTH
        order = row_order(value(self.x), self.norm.dims)
        if order != sorted(order):
            return "its input is permuted, and a quantizer stores rows in order"
        return super().check_guards()

    def specialize(self) -> None:
        super().specialize()
        for size in self.quantizer.sizes:
            guard_int(size)

    @property
    def absorbed(self) -> set[str]:
        return super().absorbed | {"quant"}

    @property
    def results(self) -> tuple[Node, ...]:
        return *self.replaced["codes"], *self.replaced["y"]

    @property
    def cheap_to_follow(self) -> list[Node]:
        """The scales of groups, for which Inductor needs a second pass over the rows."""
        has_groups = self.quantizer.recipe.group < self.spec.width
        return [node for name in SCALES for node in self.replaced.get(name, ())] if has_groups else []

    @property
    def worth_storing(self) -> list[Node]:
        """The start of a residual stream is stored for the next site anyway, and Inductor would quantize it thrice."""
        traffic, codes = self.context.traffic, self.replaced["codes"]
        assert traffic is not None
        is_read_later = any(traffic.stage(each) > traffic.stage(codes[0]) for each in readers_through_views(self.x))
        return [self.x] if len(codes) > 1 and is_read_later and self.residual is None else []

    def absorbed_nodes(self) -> dict[Node, None]:
        return super().absorbed_nodes() | self.quantizer.nodes

    def stored_nodes(self) -> dict[str, list[Node]]:
        return super().stored_nodes() | self.quantizer.replaced

    def all_options(self) -> dict[str, Any]:
        inputs = dict(zip(("first_input", "second_input"), self.quantizer.inputs, strict=False))
        options, recipe = super().all_options(), self.quantizer.recipe
        is_stored_whole = bool(self.sums) and options["h_dtype"] == value(self.sums[0]).dtype
        rounds_sum = options.get("rounds_sum", recipe.has_two_stages and is_stored_whole)
        return options | inputs | {"recipe": recipe.to_text(), "rounds_sum": rounds_sum}

    def substitute(self, name: str, result: Node) -> None:
        if name in OUTPUTS:
            super().substitute(name, result)
        elif name in self.replaced:
            editing.substitute(self.replaced[name], result, reshapes=True)


@dataclass(frozen=True)
class AddNormQuant(RowQuant, AddNorm):
    switches: ClassVar[tuple[str, ...]] = ("norm_quant", "add_norm")


@dataclass(frozen=True)
class NormQuant(RowQuant, PlainNorm):  # type: ignore[misc]
    switches: ClassVar[tuple[str, ...]] = ("norm_quant",)


@dataclass(frozen=True)
class Activated(Norm):
    """An activation in a norm's place. It has no statistics, weight or bias."""

    activation: Activation = field(kw_only=True)

    @classmethod
    def at(cls, gate: Node) -> Self | None:
        """Only one that is quantized: any other is no site."""
        if not (found := activation_through(gate)):
            return None
        x, activation = found
        if not find_quantizer([activation.output], dims=1):
            return None
        return cls(gate, x, 1, False, Scalar(0.0), False, (activation.output,), (), (), activation=activation)

    @property
    def kind(self) -> str:
        return "activation"


@dataclass(frozen=True)
class ActivationQuant(RowQuant):
    switches: ClassVar[tuple[str, ...]] = ("activation_quant",)

    norm: Activated

    @classmethod
    def match(cls, norm: Norm, context: Context) -> Self | None:
        return cls(context, norm, norm.input, norm.activation.factor) if isinstance(norm, Activated) else None

    def check(self) -> str | None:
        if self.context.traffic and self.residual is None and isinstance(found := self._found, Quantizer):
            has_amax = found.recipe.leaves() & {AMAX, TENSOR_AMAX}
            if not has_amax and len(found.replaced["codes"]) == 1:
                return "not faster: with a static scale and no gate, Inductor needs only one pointwise kernel"
        return super().check()

    def check_guards(self) -> str | None:
        if symbols(value(self.x).shape[-1]) & self.context.changing_symbols:
            return "its last dimension varies between calls, and a kernel has one width"
        return super().check_guards()

    @property
    def absorbed(self) -> set[str]:
        return {"activation", "quant"}

    def all_options(self) -> dict[str, Any]:
        return super().all_options() | {"activation": self.norm.activation.name}
