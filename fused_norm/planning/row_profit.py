"""Whether taking a region out of Inductor's hands would cost time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch.fx import Node

from fused_norm.kernels.rows.config import choose_config, moved_item_sizes
from fused_norm.ops.rows import SCALES
from fused_norm.ops.shapes import hint
from fused_norm.patterns import nodes
from fused_norm.patterns.activated import Activated
from fused_norm.patterns.gradient import is_in_training
from fused_norm.patterns.nodes import RESHAPE, is_cast, is_op, readers, value
from fused_norm.planning.traffic import is_stored
from fused_norm.program.recipe import AMAX, TENSOR_AMAX
from fused_norm.reasons import Cause

if TYPE_CHECKING:
    from fused_norm.planning.row_fusion import RowFusion

_SLOW_UNALIGNED_WIDTHS = range(9, 513)
_FEWEST_BANDWIDTH_BOUND = 2**20  # elements; with fewer, our quicker launch decides
INSTRUCTIONS_PER_BYTE = 8  # that an H100 runs while it moves the byte


def check_profit(fusion: "RowFusion") -> str | None:
    reason = lost_fusion(fusion) or lost_time(fusion)
    in_training = " in training" if is_in_training(fusion.region.anchor.root) else ""
    return reason and Cause.NOT_FASTER(f"not faster{in_training}: {reason}")


def computed_apart(fusion: "RowFusion") -> list[Node]:
    """The broadcast operands that Inductor would have to store for us, each in a launch of its own."""
    floats = (node for node in fusion.region.operands if value(node).is_floating_point())
    return [node for node in floats if not fusion.region.is_whole(node) and not is_stored(node)]


def lost_fusion(fusion: "RowFusion", absorbed: Sequence[Node] = (), paid_for: Sequence[Node] = ()) -> str | None:
    """`absorbed` are replaced along with the region, as a GEMM before it is. The caller weighs what is `paid_for`."""
    region, traffic = fusion.region, fusion.context.traffic
    site = region.site | dict.fromkeys(absorbed)
    joined = dict.fromkeys(join.cat for join in fusion.joins.values())
    operands = [node for node in region.operands if node not in site and node not in paid_for]
    vectors = [node for norm in region.distinct_norms for node in (norm.weight, norm.bias) if node in operands]
    broadcast = [node for node in (*operands, *region.members) if not region.is_whole(node)]
    # Indices, and the weights of a short sum, are few.
    weights = [node for total in region.sums.values() for node in total.sources if nodes.is_small(node)]
    streamed = (node for node in operands if value(node).is_floating_point() or region.is_whole(node))
    rows = [node for node in streamed if node not in (*vectors, *weights)]
    cheap = [*paid_for, *broadcast, *_group_scales(fusion), *joined]
    return traffic.lost_fusion(site | joined, rows, vectors, _results(fusion), cheap)


def lost_time(fusion: "RowFusion") -> str | None:
    traffic = fusion.context.traffic
    if fusion.region.anchor.outputs and not (fusion.joins or any(map(traffic.must_be_stored, _results(fusion)))):
        return "Inductor never stores this norm's output"
    if _needs_an_intermediate(fusion):
        return "the graph also needs one of the norm's intermediate values"
    return _slower_kernel(fusion)


def _results(fusion: "RowFusion") -> list[Node]:
    """Those that come after the anchor."""
    region = fusion.region
    return [*fusion.replaced.get("codes", ()), *region.following_results] or list(region.anchor.results)


def _group_scales(fusion: "RowFusion") -> list[Node]:
    """Inductor needs a second pass over the rows for them, so what follows them is worth a launch of its own."""
    recipe = fusion.spec.recipe
    has_groups = recipe and recipe.group < fusion.spec.width
    return [node for name in SCALES for node in fusion.replaced.get(name, ())] if has_groups else []


def _needs_an_intermediate(fusion: "RowFusion") -> bool:
    """Whether Inductor would have to repeat part of the site for a reader outside it."""
    region, site = fusion.region, fusion.region.site
    stored = {node for replaced in fusion.replaced.values() for node in replaced}

    def is_repeated(node: Node) -> bool:
        if node in stored or all(reader in site or reader in stored for reader in readers(node)):
            return False
        source = nodes.strip(node, lambda each: each not in stored and (is_cast(each) or is_op(each, *RESHAPE)))
        if source in stored or source not in site:
            return False
        steps = nodes.ancestors([source], lambda each: each not in site)
        return any(region.is_whole(each) for step in steps for each in step.all_input_nodes)

    return any(map(is_repeated, site))


def _slower_kernel(fusion: "RowFusion") -> str | None:
    spec, program, rows = fusion.spec, fusion.spec.program, hint(fusion.call.rows) or 0
    if choose_config(spec, fusion.context.target.chip).row_in_shared and rows < 64:
        return "Inductor spreads a few very wide rows over more of the GPU"
    if isinstance(fusion.region.anchor, Activated) and len(program.operands) == len(fusion.replaced["codes"]) == 1:
        assert program.recipe is not None
        if not program.recipe.leaves() & {AMAX, TENSOR_AMAX}:
            return "with a static scale and no gate, Inductor needs only one pointwise kernel"
    if rows * spec.width < _FEWEST_BANDWIDTH_BOUND:
        return None
    if spec.width <= 2 or (spec.alignment == 1 and spec.width in _SLOW_UNALIGNED_WIDTHS):
        return "our kernel would move many narrow rows an element or two at a time"
    if program.norms and program.instructions > INSTRUCTIONS_PER_BYTE * sum(moved_item_sizes(program)):
        return "its pointwise steps take longer than its memory traffic"
    return None
