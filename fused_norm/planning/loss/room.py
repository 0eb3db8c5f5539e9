"""Makes room for logits, which exist when everything that a step saves does."""

from collections.abc import Collection

from torch.fx import Graph, Node, map_arg

from fused_norm.ops.shapes import example_count
from fused_norm.patterns import nodes
from fused_norm.patterns.nodes import ASIDE, is_aside, is_pointwise, is_small, keeps_rows, value
from fused_norm.patterns.norm import root_power
from fused_norm.planning import checkpoints, editing
from fused_norm.planning.saving import forget_saved, is_result, saved_in


def make_room(graph: Graph, size: int) -> None:
    """The backward computes the last norms' outputs again, up to `size` bytes. Only weights' gradients read them."""
    saved = saved_in(graph)
    for output in sorted(saved, reverse=True):
        if size > 0 and (steps := _steps_of_a_norm(output, saved)) and (reads := _later_reads(output)):
            _compute_again(reads, {*steps, *(form for form, _ in reads)})
            forget_saved(graph, [output])
            size -= example_count(value(output)) * value(output).itemsize


def _steps_of_a_norm(output: Node, saved: Collection[Node]) -> Collection[Node]:
    """If they are pointwise, and read a saved rstd."""
    steps = nodes.ancestors([output], lambda node: node is not output and (node in saved or not nodes.holds_data(node)))
    is_cheap = all(is_pointwise(step) or keeps_rows(step) for step in steps) and not is_small(output)
    is_norm = any(root_power(source) for step in steps for source in step.all_input_nodes)
    return steps if is_cheap and is_norm and not (is_result(output) or checkpoints.is_recomputed(steps)) else ()


def _later_reads(output: Node) -> list[tuple[Node, Node]]:
    """The backward's readers, each after the form that it reads. There are none unless all lead to a product."""
    forms = output, *filter(keeps_rows, nodes.readers(output))
    reads = [(form, user) for form in forms for user in form.users if is_aside(user) and nodes.reads_data(user)]
    return reads if all(_only_multiplies(user) for _, user in reads) else []


def _only_multiplies(node: Node) -> bool:
    return all(map(_only_multiplies, node.users)) if nodes.is_view(node) else nodes.op_name(node) == "mm"


def _compute_again(reads: list[tuple[Node, Node]], steps: Collection[Node]) -> None:
    first, copies = min(reader for _, reader in reads), dict[Node, Node]()
    with first.graph.inserting_before(first):
        for step in sorted(steps):
            copies[step] = editing.call_like(step, map_arg(step.args, lambda node: copies.get(node, node)))
            copies[step].meta |= {ASIDE: True, "partitioner_tag": first.meta.get("partitioner_tag")}
    for form, reader in reads:
        reader.replace_input_with(form, copies[form])
    editing.delay([reader for _, reader in reads], until=max(copies.values()))
    editing.erase_unused([form for form, _ in reads])
