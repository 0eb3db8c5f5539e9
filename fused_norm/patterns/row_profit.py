"""Whether taking a site out of Inductor's hands would cost time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch.fx import Node

from fused_norm.kernels.row_config import choose_config
from fused_norm.ops.shapes import hint
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import is_cast, readers

if TYPE_CHECKING:
    from fused_norm.patterns.row_fusion import RowFusion

_SLOW_UNALIGNED_WIDTHS = range(9, 513)
_FEWEST_BANDWIDTH_BOUND = 2**20  # elements; with fewer, our quicker launch decides


def check_profit(
    fusion: "RowFusion", product_steps: Sequence[Node] = (), absorbed_readers: Sequence[Node] = ()
) -> str | None:
    """`product_steps` lead from a GEMM to the fusion's x, where they are absorbed too."""
    traffic, norm = fusion.context.traffic, fusion.norm
    if traffic is None:
        return None
    rows = [node for node in (next(iter(product_steps), fusion.x), fusion.residual) if node]
    rows = [node for node in rows if node not in fusion.worth_storing]
    stored = {node for replaced in fusion.replaced.values() for node in replaced}
    site = fusion.site | dict.fromkeys([*fusion.replaced["h"], *product_steps[1:], *absorbed_readers])
    reason = traffic.lost_fusion(site, rows, fusion.vectors, fusion.results, fusion.cheap_to_follow)
    if reason is None and norm.outputs and not any(map(traffic.must_be_stored, fusion.results)):
        reason = "Inductor never stores this norm's output"
    if reason is None and any(_is_recomputed(fusion, node, stored) for node in fusion.site):
        reason = "the graph also needs one of the norm's intermediate values"
    if reason is None and _is_too_few_wide_rows(fusion):
        reason = "Inductor spreads a few very wide rows over more of the GPU"
    if reason is None and _is_many_tiny_accesses(fusion):
        reason = "our kernel would move many narrow rows an element or two at a time"
    in_training = " (training graph)" if "partitioner_tag" in norm.root.meta else ""
    return reason and f"not faster: {reason}{in_training}"


def _is_too_few_wide_rows(fusion: "RowFusion") -> bool:
    config = choose_config(fusion.spec, fusion.context.target.chip)
    return config.row_in_shared and (hint(fusion.call.rows) or 0) < 64


def _is_many_tiny_accesses(fusion: "RowFusion") -> bool:
    spec = fusion.spec
    is_tiny = spec.width <= 2 or (spec.alignment == 1 and spec.width in _SLOW_UNALIGNED_WIDTHS)
    return is_tiny and (hint(fusion.call.rows) or 0) * spec.width >= _FEWEST_BANDWIDTH_BOUND


def _is_recomputed(fusion: "RowFusion", node: Node, stored: set[Node]) -> bool:
    """Whether Inductor would have to repeat part of the site for a reader outside it."""
    site = fusion.site
    if node in stored or all(reader in site or reader in stored for reader in readers(node)):
        return False
    source = nodes.strip(node, lambda each: each not in stored and (is_cast(each) or each is fusion.reshape))
    if source in stored or source not in site:
        return False
    row_readers = (reader for row in (fusion.x, fusion.residual) if row for reader in row.users)
    return not nodes.ancestors([source], lambda each: each not in site).keys().isdisjoint(row_readers)
