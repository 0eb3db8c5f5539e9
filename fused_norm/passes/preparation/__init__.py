"""Rewrites of an inference graph that change no value, and let its norms and GEMMs be fused."""

from collections.abc import Callable, Collection

from torch.fx import Graph

from fused_norm.passes.preparation.attention_copies import ATTENTIONS, drop_copies_for
from fused_norm.passes.preparation.joined_heads import rotate_before_joining
from fused_norm.passes.preparation.late_views import take_views_first
from fused_norm.passes.preparation.no_ops import drop_no_ops
from fused_norm.passes.preparation.spellings import permute_last, rotate_in_real_numbers
from fused_norm.passes.preparation.streams import straighten_streams
from fused_norm.passes.preparation.transposed_inputs import store_transposed_inputs
from fused_norm.patterns.nodes import is_op
from fused_norm.patterns.norm import Norm


def prepare(
    graph: Graph, find_norms: Callable[[], list[Norm]], settings_off: Collection[str], dynamic_symbols: frozenset[str]
) -> None:
    if "add_norm" not in settings_off:
        drop_no_ops(graph)
    norms = find_norms()
    if "rope" not in settings_off:
        for norm in norms:
            rotate_in_real_numbers(norm)
        rotate_before_joining(norms, dynamic_symbols)
    if "add_norm" not in settings_off:
        take_views_first(norms)
        for norm in norms:
            permute_last(norm)
        straighten_streams(norms)
        store_transposed_inputs(graph, find_norms() if any(not norm.input.users for norm in norms) else norms)
    if "next_gemm" not in settings_off:
        for attention in [node for node in graph.nodes if is_op(node, *ATTENTIONS)]:
            drop_copies_for(attention)
