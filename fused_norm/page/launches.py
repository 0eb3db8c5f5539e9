"""An estimate of the kernels that a graph runs.

A GEMM, or any other op that Inductor calls, is one launch. So is each connected group of the ops between them.
"""

from collections.abc import Callable, Sequence

from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.ops.shapes import example_count
from fused_norm.page import buffers
from fused_norm.page.figures import Launch
from fused_norm.page.our_launches import our_launches
from fused_norm.page.partition import Partition
from fused_norm.patterns.nodes import CAST, ancestors, holds_data, is_aside, is_ours, is_tensor, op_name, value
from fused_norm.planning.traffic import is_stored

_REDUCTIONS = "mean", "sum", "var", "var_mean", "amax", "amin", "max", "min", "prod", "any", "argmax", "cumsum"


def estimate_launches(graph: Graph, module_of: Callable[[Node], str]) -> list[Launch]:
    """In an order in which they could run."""
    ends = [node for node in graph.nodes if node.op == "output" or compat.mutates(node.target)]
    live = ancestors(ends, is_aside)
    work = [node for node in graph.nodes if node in live and holds_data(node) and not buffers.is_alias(node)]
    called = {node for node in work if is_stored(node) or op_name(node) == "convolution"}
    uses: dict[Node, list[tuple[Node, Node]]] = {node: [] for node in work}  # each reader, and the view that it reads
    for reader in (*work, graph.output_node()):
        for view in filter(is_tensor, reader.all_input_nodes):
            uses.get(buffers.producer(view), []).append((reader, view))
    readers = {node: [reader for reader, _ in pairs] for node, pairs in uses.items()}

    stages = _stages(readers, called)
    groups = Partition(work)
    for node in (each for each in work if each not in called):
        is_read_later = any(stages.get(reader, 0) > stages[node] for reader in readers[node] if reader not in called)
        for reader in readers[node]:
            # A table that every layer reads, such as RoPE's, is not part of the first layer's kernel.
            is_table = is_read_later and _is_broadcast(node, reader)
            if reader not in called and stages.get(reader) == stages[node] and not is_table:
                groups.join(node, reader)

    launches = []
    for group in sorted(groups.parts(), key=lambda group: (stages[group[0]], group[0] not in called, group[-1])):
        if group[0] in called:
            launches += _call(group[0], module_of(group[0]))
        else:
            members = set(group)
            stored = [view for node in group for reader, view in uses[node] if reader not in members]
            launches.append(_generated(group, stored + [node for node in group if compat.mutates(node.target)]))
    return launches


def _stages(readers: dict[Node, list[Node]], called: set[Node]) -> dict[Node, int]:
    """How many called ops lie on the longest path to each node."""
    stages = dict.fromkeys(readers, 0)
    for node in readers:
        stages[node] += node in called
        for reader in (each for each in readers[node] if each in stages):
            stages[reader] = max(stages[reader], stages[node])
    # Inductor inlines pointwise work, such as `1 + weight`, into the later kernel that reads it.
    for node in reversed(readers):
        is_pointwise = node not in called and op_name(node) not in _REDUCTIONS
        if is_pointwise and all(reader in stages and reader not in called for reader in readers[node]):
            later = {stages[reader] for reader in readers[node]}
            stages[node] = later.pop() if len(later) == 1 else stages[node]
    return stages


def _is_broadcast(node: Node, reader: Node) -> bool:
    return is_tensor(node) and is_tensor(reader) and example_count(value(node)) < example_count(value(reader))


def _call(node: Node, module: str) -> list[Launch]:
    name = op_name(node)
    title = "GEMM" if name.endswith("mm") or "_mm_" in name else name.lstrip("_")
    reads, writes = buffers.read_by([node]), tuple(buffers.results(node))
    launch = Launch("library", title, module.rpartition(".")[2] or name, reads, writes, frozenset([node.name]))
    return our_launches(node, launch) if is_ours(node) else [launch]


def _generated(group: Sequence[Node], stored: Sequence[Node]) -> Launch:
    names = dict.fromkeys(op_name(node) for node in group if node.target is not CAST) or ["cast"]
    title = "reduction" if any(name in _REDUCTIONS for name in names) else "pointwise"
    writes = tuple(dict.fromkeys(buffers.buffer_of(node) for node in stored if is_tensor(node)))
    nodes = frozenset(node.name for node in group)
    return Launch("inductor", title, ", ".join(names), buffers.read_by(group), writes, nodes)
