"""Whether a fused op would cost Inductor a fusion of its own.

Inductor folds pointwise work into a norm's kernel for free, and cannot fold anything into ours. So a fusion pays, or
ties, only where its inputs already lie in memory, its output has to, and nothing else would have shared the kernel.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator

from torch.fx import Graph, Node

from fused_norm import compat
from fused_norm.ops.dropout import dropout_mask
from fused_norm.ops.gemm.stand_in import quantized_mm
from fused_norm.ops.norm_backward import norm_backward
from fused_norm.ops.rows import rows as rows_op
from fused_norm.patterns.gradient import is_backward, is_total
from fused_norm.patterns.nodes import (
    CAST,
    aten,
    has_bytes,
    is_op,
    is_pointwise,
    is_tensor,
    is_view,
    op_name,
    operand,
    pads_rows,
    readers,
    readers_through_views,
    strip,
    value,
)
from fused_norm.reasons import Cause

_LIBRARY_CALLS = {
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "_int_mm",
    "_scaled_mm",
    "_scaled_mm_v2",
    "_grouped_mm",
    "convolution",
}
_WITHIN_A_STAGE = rows_op, norm_backward, dropout_mask  # they stand for work of Inductor's own kernels
_SCATTERS = "index_put", "scatter"  # these always write their result to memory


class Traffic:
    """A node's stage counts the opaque kernels on the longest path to it. Only nodes of one stage share a kernel."""

    def __init__(self, graph: Graph) -> None:
        self._stages: dict[Node, int] = {}
        for node in graph.nodes:
            self.stage(node)
        self.has_bytes = has_bytes(graph)
        self.has_quantized_products = bool(graph.find_nodes(op="call_function", target=quantized_mm))

    def stage(self, node: Node) -> int:
        if node not in self._stages:
            earlier = max(map(self.stage, node.all_input_nodes), default=0)
            self._stages[node] = earlier + (_is_opaque(node) and node.target not in _WITHIN_A_STAGE)
        return self._stages[node]

    def stage_of_norm(self, x: Node, outputs: Iterable[Node]) -> int:
        """Its kernel waits where all its readers do, as for a modulation that a GEMM has yet to compute."""
        following = [reader for y in outputs for reader in readers_through_views(y)]
        can_wait = following and all(map(is_pointwise, following))
        return min(map(self.stage, following)) if can_wait else self.stage(x)

    def lost_fusion(
        self,
        site: Collection[Node],
        rows: Iterable[Node],
        vectors: Iterable[Node],
        outputs: Collection[Node],
        cheap: Collection[Node],
    ) -> str | None:
        """What replacing `site`, which reads `rows` and `vectors` and computes `outputs`, would lose.

        What follows the nodes in `cheap` is worth a launch of its own.
        """
        stage = max(map(self.stage, outputs))
        rows = list(rows)
        needed = [node for node in rows if is_stored(node) or not self.is_read_earlier(node, stage, site)]
        if reason := self.computed_input(needed, vectors):
            return reason
        for node in (*outputs, *site, *rows):
            if node not in cheap and (neighbour := next(self.neighbours(node, site, stage), None)):
                return Cause.NEIGHBOUR(f"Inductor computes what follows ({op_name(neighbour)}) in the norm's kernel")
        return None

    def computed_input(self, rows: Iterable[Node], vectors: Iterable[Node]) -> str | None:
        for called, inputs in ("input", rows), ("weight or bias", vectors):
            if computed := next((node for node in inputs if not is_stored(node)), None):
                return Cause.NEIGHBOUR(
                    f"Inductor computes its {called} ({_producer_name(computed)}) in the norm's kernel"
                )
        return None

    def must_be_stored(self, node: Node) -> bool:
        following = readers_through_views(node)
        return any(self.must_be_stored(each) if pads_rows(each) else needs_memory(each) for each in following)

    def is_read_earlier(self, node: Node, stage: int, site: Collection[Node] = ()) -> bool:
        """The start of a residual stream, such as an embedding: the kernel that read it before can also store it."""
        node = strip(node, is_view)
        return self.stage(node) < stage and any(
            reader not in site and (needs_memory(reader) or self._is_computed_before(reader, stage))
            for reader in readers_through_views(node)
        )

    def neighbours(self, node: Node, site: Collection[Node], stage: int, fills_cats: bool = False) -> Iterator[Node]:
        """The readers outside the site that Inductor has to compute at this stage, not inline into a later one.

        With `fills_cats`, a `cat` of a later stage counts as memory, since its part can be written early.
        """

        def is_outside_at_stage(each: Node) -> bool:
            return each not in site and self.stage(each) == stage

        following = (
            reader for reader in readers_through_views(node) if not (needs_memory(reader) or _runs_apart(reader))
        )
        return (reader for reader in following if _cannot_wait(reader, is_outside_at_stage, fills_cats))

    def _is_computed_before(self, node: Node, stage: int) -> bool:
        return _cannot_wait(node, lambda each: self.stage(each) < stage)


def _runs_apart(node: Node) -> bool:
    """A backward's sum over rows, or its scatter into an embedding's gradient, is worth a kernel of its own."""
    if not is_backward(node):
        return False
    if is_op(node, CAST, aten.where.self):
        return all(
            each.op != "output" and not is_total(each) and _runs_apart(each) for each in readers_through_views(node)
        )
    return is_total(node) or "index_put" in op_name(node)


def _cannot_wait(node: Node, is_within: Callable[[Node], bool], fills_cats: bool = False) -> bool:
    """Whether it leads to a reduction or to memory, by way of pointwise nodes that are all within."""
    pending, seen = [node], set()
    while pending:
        if (current := pending.pop()) in seen or not is_within(current):
            continue
        seen.add(current)
        following = list(readers_through_views(current))
        is_joined = fills_cats and any(op_name(each) == "cat" for each in following)
        if not is_pointwise(current) or is_joined or any(map(needs_memory, following)):
            return True
        pending += following
    return False


def _is_opaque(node: Node) -> bool:
    """A kernel that Inductor launches but does not write."""
    op = node.target
    if not isinstance(op, compat.OpOverload):
        return isinstance(op, compat.HigherOrderOperator)
    is_complex = is_tensor(node) and value(node).is_complex()  # Inductor generates no code for these
    is_called = op.namespace not in ("aten", "prims") or op_name(node) in _LIBRARY_CALLS or compat.is_fallback(op)
    return (is_complex or is_called) and not op.is_view and bool(readers(node))


def is_stored(node: Node) -> bool:
    node = strip(node, is_view)
    producer = operand(node) if node.target is operator.getitem else node
    if producer.op in ("placeholder", "get_attr") or op_name(producer).startswith(_SCATTERS):
        return True
    # On a GPU, Inductor adds a convolution's bias in the kernel that reads it.
    return _is_opaque(producer) and not (op_name(producer) == "convolution" and operand(producer, 2) is not None)


def _producer_name(node: Node) -> str:
    source = strip(node, lambda each: is_view(each) or each.target is CAST)
    return op_name(strip(node, is_view) if is_stored(source) else source)


def needs_memory(reader: Node) -> bool:
    return reader.op == "output" or _is_opaque(reader)


def is_read_from_memory(node: Node) -> bool:
    return any(map(needs_memory, readers_through_views(node)))
