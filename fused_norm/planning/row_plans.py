"""Lists the regions around an anchor that the row kernel could take, from the widest to the narrowest."""

from collections.abc import Iterator
from dataclasses import dataclass

from fused_norm.patterns.activated import Activated
from fused_norm.patterns.nodes import readers_through_views
from fused_norm.patterns.norm import Norm
from fused_norm.patterns.sums import Sum
from fused_norm.planning.region import Region
from fused_norm.planning.row_fusion import RowFusion
from fused_norm.planning.rule import Context, Rule
from fused_norm.planning.traffic import needs_memory
from fused_norm.reasons import Cause


@dataclass(frozen=True)
class UnreadQuantizer(Rule):
    """No plan, but a reason for the report."""

    reason: str
    switch: str

    @property
    def switches(self) -> tuple[str, ...]:
        return (self.switch,)

    def check(self) -> str:
        return Cause.QUANTIZER(self.reason)


def regions_up_to(norm: Norm, context: Context) -> Iterator[Region]:
    """From the one that reaches furthest back to the anchor alone, so that a site falls back a step at a time."""
    if isinstance(norm, Activated):
        yield Region(norm, context.traffic, norm.inputs)
        return
    total, seen = Sum.before(norm), []
    cuts = [*([] if context.batch_invariant else [None]), *([total[1:3]] if total else []), [norm.input]]
    for region in (Region(norm, context.traffic, inputs) for inputs in cuts):
        if (extent := (region.members.keys(), region.norms.keys())) not in seen:
            seen.append((set(extent[0]), set(extent[1])))
            yield region


def quantized_rows(norm: Norm, context: Context) -> Iterator[Rule]:
    for region in regions_up_to(norm, context) if context.traffic.has_bytes else ():
        if region.grow_forward(to_quantizer=True):
            yield RowFusion(context, region)
        elif region.quantizer_problem:
            yield UnreadQuantizer(
                region.quantizer_problem, "activation_quant" if isinstance(norm, Activated) else "norm_quant"
            )
            return


def rows_with_followers(norm: Norm, context: Context, is_quick: bool = False) -> Iterator[RowFusion]:
    """`is_quick` looks only for what follows the norm's output, and not for what follows its input."""
    if is_quick and all(map(needs_memory, (each for y in norm.outputs for each in readers_through_views(y)))):
        return
    for region in regions_up_to(norm, context):
        extent = len(region.members), len(region.norms)
        if region.grow_forward() and (len(region.members), len(region.norms)) != extent:
            yield RowFusion(context, region)


def rows_up_to(norm: Norm, context: Context) -> Iterator[RowFusion]:
    return (RowFusion(context, region) for region in regions_up_to(norm, context))
