"""Rewrites that leave a graph's meaning as it is, and let its norms and GEMMs be fused."""

from collections.abc import Callable, Collection

from torch.fx import Graph, Node

from fused_norm.passes.preparation.attention_copies import drop_attention_copies
from fused_norm.passes.preparation.causal_masks import flag_causal_masks
from fused_norm.passes.preparation.joined_tokens import rotate_after_norms
from fused_norm.passes.preparation.late_views import take_views_first
from fused_norm.passes.preparation.no_ops import drop_no_ops
from fused_norm.passes.preparation.patches import embed_patches
from fused_norm.passes.preparation.repeated_heads import drop_repeated_heads
from fused_norm.passes.preparation.scaled_gradients import scale_after_products
from fused_norm.passes.preparation.shared_masks import share_masks
from fused_norm.passes.preparation.spellings import copy_last, permute_last, rotate_in_real_numbers
from fused_norm.passes.preparation.streams import straighten_streams
from fused_norm.passes.preparation.summed_products import spell_sums_as_gemms
from fused_norm.passes.preparation.transposed_inputs import store_transposed_inputs
from fused_norm.passes.targets import has_a_measured_chip
from fused_norm.patterns.norm import Norm
from fused_norm.planning import editing

Step = Callable[[list[Norm]], None]


def prepare(
    graph: Graph, find_norms: Callable[[], list[Norm]], settings_off: Collection[str], dynamic_symbols: frozenset[str]
) -> None:
    steps: list[tuple[str, Step]] = [
        ("next_gemm", lambda _: spell_sums_as_gemms(graph)),
        ("add_norm", lambda _: drop_no_ops(graph)),
        ("rope", lambda norms: rotate_in_real_numbers(graph, norms)),
        ("rope", lambda norms: rotate_after_norms(norms, dynamic_symbols)),
        ("add_norm", take_views_first),
        ("add_norm", _for_each(permute_last)),
        ("plain_norm", _for_each(copy_last)),
        ("add_norm", straighten_streams),
        ("gemm_norm", lambda _: embed_patches(graph)),
        (
            "add_norm",
            lambda norms: store_transposed_inputs(graph, [each for each in norms if has_a_measured_chip(each.root)]),
        ),
        ("attention", lambda _: flag_causal_masks(graph)),
        ("attention", lambda _: drop_repeated_heads(graph)),
        ("attention", lambda _: share_masks(graph)),
        ("next_gemm", lambda _: drop_attention_copies(graph)),
    ]
    known_nodes, norms = list[Node](), list[Norm]()
    for step in (step for setting, step in steps if setting not in settings_off):
        if known_nodes != (current := list(graph.nodes)):
            known_nodes, norms = current, find_norms()
            editing.count_mutations(graph)
        step(norms)


def prepare_for_training(graph: Graph, settings_off: Collection[str]) -> None:
    """The others change layouts for which a backward was traced."""
    steps = [
        ("gemm_norm", embed_patches),
        ("attention", flag_causal_masks),
        ("attention", drop_repeated_heads),
        ("backward", scale_after_products),
    ]
    for step in (step for setting, step in steps if setting not in settings_off):
        step(graph)


def _for_each(rewrite: Callable[[Norm], None]) -> Step:
    def step(norms: list[Norm]) -> None:
        for norm in norms:
            rewrite(norm)

    return step
