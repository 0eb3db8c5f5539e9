"""A norm's backward and the steps around it as one op. It goes in before the graph is partitioned, so that only what it
reads is saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_int

from fused_norm import compat
from fused_norm.kernels.rows.backward_config import exceeded_backward_limit
from fused_norm.kernels.rows.config import moved_item_sizes
from fused_norm.ops.definition import without_defaults
from fused_norm.ops.norm_backward import NormBackwardCall, norm_backward
from fused_norm.ops.shapes import hint, symbols
from fused_norm.patterns.gradient import Gradients, is_backward, recognise_gradients
from fused_norm.patterns.moment import match_moment
from fused_norm.patterns.nodes import ADD, is_cast, is_op, is_view, operand, strip, value
from fused_norm.patterns.norm import Norm, norms_among_factors
from fused_norm.planning import editing
from fused_norm.planning.gradient_region import GradientRegion
from fused_norm.planning.region_program import RegionProgram, Unfit
from fused_norm.planning.row_profit import INSTRUCTIONS_PER_BYTE
from fused_norm.planning.rule import DYNAMIC_WIDTH, FROZEN_FLOAT, NEEDS_PYTHON, Context, Rule
from fused_norm.reasons import Cause

_SHORTEST_PERIOD = 32  # rows. Each period has a worker, which starts cold and stores its own totals


@dataclass(frozen=True)
class NormBackward(Rule):
    switches: ClassVar[tuple[str, ...]] = ("backward",)

    context: Context
    region: GradientRegion
    spared: dict[Node, None]  # the backward of a norm that reads its results, and will be a kernel of ours too

    @classmethod
    def plans(cls, norm: Norm, context: Context) -> Iterator[Self]:
        if found := _gradients_of(norm):
            spared = _branch_backward(norm, context)
            for is_narrow in False, True:
                yield cls(context, GradientRegion(norm, found, context.traffic, is_narrow, spared), spared)

    def check(self) -> str | None:
        if isinstance(self._source, str):
            return self._source
        if not self.region.results:
            return Cause.DEPENDENCY("only sums read its input's gradient")
        if self.context.is_for_cpp and self._source.program.has_periods:
            return Cause.SETTING(f"a sum over each group of rows {NEEDS_PYTHON}")
        return (
            self._check_operands()
            or Cause.KERNEL_LIMIT.of(exceeded_backward_limit(self._call.plan().spec, self.context.target.chip))
            or editing.crossed_boundary(self._gradients)
        )

    def gain(self) -> float | str:
        return (
            Cause.NOT_FASTER(f"not faster: {reason}") if (reason := self._lost_fusion() or self._lost_time()) else 0.0
        )

    def build(self) -> str | None:
        if isinstance(self._config, str):
            return self._config
        return self.context.build_problem(self._call._replace(config=self._config).kernels(self.context.target.chip))

    def rewrite(self) -> set[str]:
        region, source, dx = self.region, self.source, self.region.found.dx
        for size in region.shape[-region.dims :]:
            guard_int(size)
        options = self._options | without_defaults(NormBackwardCall, {"config": self._config})
        with dx.graph.inserting_before(dx):
            inputs = [node if sizes is None else editing.reshaped(node, sizes, dx) for node, sizes in source.inputs]
            outputs = editing.call_ours(norm_backward, NormBackwardCall, (inputs,), options, like=dx)
            for old_nodes, output in zip(source.replaced, outputs.values(), strict=False):
                editing.substitute(old_nodes, output, reshapes=not source.is_permuted or old_nodes[0] in region.totals)
        editing.erase_unused(region.site)
        return {"backward"}

    @property
    def source(self) -> RegionProgram:
        assert isinstance(self._source, RegionProgram)
        return self._source

    @cached_property
    def _source(self) -> RegionProgram | str:
        try:
            return RegionProgram(self.region, rounds_sum=False)
        except Unfit as reason:
            return str(reason)

    @property
    def _gradients(self) -> list[Node]:
        return list(filter(is_backward, self.region.site))

    @cached_property
    def _options(self) -> dict[str, Any]:
        source, target = self.source, self.context.target
        factors = tuple(each.factor for each in source.scalars)
        options = {
            "text": source.program.to_text(),
            "scalars": tuple(each.number for each in source.scalars),
            "factors": factors if any(factors) else (),
            "chip": target.chip.name,
            "multiprocessors": target.multiprocessors,
            "dims": self.region.dims,
            "order": tuple(source.order) if source.is_permuted else (),
        }
        return without_defaults(NormBackwardCall, options)

    @cached_property
    def _call(self) -> NormBackwardCall:
        with value(self.region.anchor.input).fake_mode:
            return NormBackwardCall([each.tensor for each in self.source.inputs], **editing.values_of(self._options))

    @cached_property
    def _config(self) -> tuple[int, ...] | str:
        return self.context.launch_config(norm_backward, self._call, self._gradients)

    def _check_operands(self) -> str | None:
        region, context, source = self.region, self.context, self.source
        width = math.prod(region.shape[-region.dims :])
        if not hint(width) or symbols(width) & context.dynamic_symbols:
            return DYNAMIC_WIDTH
        if context.cuda_graphs and any(each.factor for each in source.scalars):
            return Cause.DYNAMIC_FLOAT(f"one of its scales is {FROZEN_FLOAT}")
        saved = (strip(node, lambda each: is_cast(each) or is_view(each)) for node in region.forward_operands)
        if any(compat.mutates(user.target) and operand(user) is each for each in saved for user in each.users):
            return Cause.BOUNDARY("its input or weight is overwritten after the norm")
        if editing.depends_on(region.operands, (node for each in source.replaced for node in each)):
            return Cause.DEPENDENCY("one of the gradients that it reads is computed from one of its results")
        return None

    def _lost_fusion(self) -> str | None:
        region = self.region
        rows = [node for node in region.operands if region.is_whole(node) and node not in region.saved]
        cheap = [node for node in region.site if not (is_backward(node) and region.is_whole(node))]
        cheap += (*self.spared, *region.forward_operands)
        vectors, results = filter(None, [region.found.weight]), region.results
        return self.context.traffic.lost_fusion(region.site | self.spared, rows, vectors, results, cheap)

    def _lost_time(self) -> str | None:
        program, call = self.source.program, self._call
        if program.has_periods and (hint(call.rows) or 0) < _SHORTEST_PERIOD * (hint(call.periods) or 0):
            return "its operands change every few rows"
        if program.instructions > INSTRUCTIONS_PER_BYTE * sum(moved_item_sizes(program)):
            return "its pointwise steps take longer than its memory traffic"
        return None


def _gradients_of(norm: Norm) -> Gradients | None:
    moment = match_moment(operand(norm.root))
    has_statistics = norm.rstds and (norm.means or not norm.centered)
    return recognise_gradients(norm, moment) if moment and has_statistics else None


def _branch_backward(norm: Norm, context: Context) -> dict[Node, None]:
    """That of each norm whose result was added to this one's input."""
    summands = norm.input.all_input_nodes if is_op(norm.input, *ADD) else []
    branches = (each for term in summands for each in norms_among_factors(term) if each.kind != "l2_norm")
    found = ((each, _gradients_of(each)) for each in branches)
    regions = (
        GradientRegion(each, gradients, context.traffic, is_narrow=True) for each, gradients in found if gradients
    )
    return {node: None for region in regions for node in region.site if is_backward(node)}
